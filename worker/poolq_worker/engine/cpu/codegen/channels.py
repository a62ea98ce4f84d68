"""`channels`: any window. A vector runs along the channels of one pixel."""

from poolq_worker.engine.cpu.codegen.kernel import Kernel, OutputRow


def emit(kernel: Kernel, row: OutputRow) -> None:
    code = kernel.code
    # A looped fold waits for its own last step, unless several vectors are in flight.
    vectors = 4 if kernel.spec.axes[2].kernel is None else 2
    lanes = min(kernel.spec.lanes or 1, vectors * kernel.lanes)
    with code.loop(row.begin, row.end) as i:
        window = kernel.w.window(i, kernel.inner, kernel.reducer.inclusive)
        count = row.divisor * window.divisor
        with code.loop(0, kernel.inner, lanes) as channel:
            state = kernel.fold(row, window.offset + channel, lanes, window.taps)
            kernel.finish(row, i * kernel.inner + channel, state, count, lanes)
