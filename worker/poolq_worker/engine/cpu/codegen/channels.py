"""`channels`: any window. A vector runs along the channels of one pixel.

At stride 1, a row's whole windows are all alike, so there it runs on from one pixel into the next.
"""

from poolq_worker.engine.cpu.codegen.kernel import Kernel, OutputRow
from poolq_worker.engine.cpu.flow import Variable


def emit(kernel: Kernel, row: OutputRow) -> None:
    code, w, axis = kernel.code, kernel.w, kernel.spec.axes[2]
    # A looped fold waits for its own last step, unless several vectors are in flight.
    vectors = 4 if axis.kernel is None else 2 * code.per_line
    lanes = min(kernel.spec.lanes or 1, vectors * kernel.lanes)
    counter = Variable(row.begin)
    with code.as_long_as(lambda: counter.get()[0] < row.end):
        (i,) = counter.get()
        window, stop = w.window(i, kernel.inner, kernel.reducer.inclusive), i + 1
        if axis.stride == 1:
            last = w.size + w.before - (w.kernel - 1) * w.dilation
            stop = window.taps.count.equals(w.kernel).where(last.minimum(row.end), stop)
        count = row.divisor * window.divisor
        with code.loop(0, (stop - i) * kernel.inner, lanes) as at:
            state = kernel.fold(row, window.offset + at, lanes, window.taps)
            kernel.finish(row, i * kernel.inner + at, state, count, lanes)
        counter.set(stop)
