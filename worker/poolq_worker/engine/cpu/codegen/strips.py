"""`strips`: long windows over many channels, such as tokens by features.

Following one vector of channels down the whole window would miss the cache at every tap. So a few
taps at a time are folded across all the channels, into totals in scratch memory.
"""

from poolq_worker.engine.cpu.codegen.axes import Taps
from poolq_worker.engine.cpu.codegen.kernel import Kernel, OutputRow
from poolq_worker.engine.cpu.spec import STRIP_TAPS


def emit(kernel: Kernel, row: OutputRow) -> None:
    code, reducer, inner, lanes = kernel.code, kernel.reducer, kernel.inner, 4 * kernel.lanes
    totals = kernel.scratch_arrays(len(reducer.start()))
    with code.loop(row.begin, row.end) as i:
        window = kernel.w.window(i, inner, reducer.inclusive)
        with code.loop(0, inner, lanes) as channel:
            for total, value in zip(totals, kernel.start(lanes), strict=True):
                total.store(channel, value)
        taps = window.taps
        with code.loop(0, taps.count, STRIP_TAPS) as tap:
            strip = Taps((taps.count - tap).minimum(STRIP_TAPS), taps.step)
            first = window.offset + tap * taps.step
            kernel.prefetch(row.source + first, row.taps, taps.step, strip.count)
            with code.loop(0, inner, lanes) as channel:
                so_far = tuple(total.load(channel, lanes) for total in totals)
                folded = reducer.step(so_far, kernel.fold(row, first + channel, lanes, strip))
                for total, value in zip(totals, folded, strict=True):
                    total.store(channel, value)
        with code.loop(0, inner, lanes) as channel:
            state = tuple(total.load(channel, lanes) for total in totals)
            kernel.finish(row, i * inner + channel, state, row.divisor * window.divisor, lanes)
