"""`strips`: long windows over many channels, such as tokens by features.

Following one vector of channels down the whole window would miss the cache at every tap. So a few
taps at a time are folded across all the channels, into totals in scratch memory.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace

from poolq_worker.engine.cpu.codegen.axes import Taps
from poolq_worker.engine.cpu.codegen.kernel import Kernel, OutputRow
from poolq_worker.engine.cpu.flow import Variable
from poolq_worker.engine.cpu.spec import STRIP_TAPS, Omit
from poolq_worker.engine.cpu.values import State, Value


def emit(kernel: Kernel, row: OutputRow) -> None:
    code, reducer, inner, lanes = kernel.code, kernel.reducer, kernel.inner, 4 * kernel.lanes
    totals = kernel.scratch_arrays(len(reducer.start()))

    def add(state_at: Callable[[Value], State]) -> None:
        with code.loop(0, inner, lanes) as channel:
            so_far = tuple(total.load(channel, lanes) for total in totals)
            for total, value in zip(totals, reducer.step(so_far, state_at(channel)), strict=True):
                total.store(channel, value)

    with code.loop(row.begin, row.end) as i:
        window = kernel.w.window(i, inner, reducer.inclusive)
        with code.loop(0, inner, lanes) as channel:
            for total, value in zip(totals, kernel.start(lanes), strict=True):
                total.store(channel, value)
        taps = window.taps
        with code.loop(0, taps.count, STRIP_TAPS) as tap:
            strip = Taps((taps.count - tap).minimum(STRIP_TAPS), taps.step)
            _fold_strip(kernel, row, window.offset + tap * taps.step, strip, lanes, add)
        with code.loop(0, inner, lanes) as channel:
            state = tuple(total.load(channel, lanes) for total in totals)
            kernel.finish(row, i * inner + channel, state, row.divisor * window.divisor, lanes)


def _fold_strip(
    kernel: Kernel,
    row: OutputRow,
    first: Value,
    strip: Taps,
    lanes: int,
    add: Callable[[Callable[[Value], State]], None],
) -> None:
    """Under a mask of pixels, most strips are kept whole or are all padding, which is not read."""
    code, spec = kernel.code, kernel.spec
    is_line = all(axis.unit for axis in spec.axes[:2]) and spec.axes[2].dilation == 1
    if is_line:
        kernel = copy(kernel)
        kernel.x = replace(kernel.x, ahead=None)

    def fold(own: Kernel) -> None:
        def state_at(channel: Value) -> State:
            # Meanwhile the next strip of a line is fetched, in the order of memory.
            ahead = row.source + first + (strip.step + channel) * strip.count if is_line else None
            return own.fold(row, first + channel, lanes, replace(strip, ahead=ahead))

        add(state_at)

    if not is_line or spec.omit != Omit(False, None, "pixel") or kernel.reducer.inclusive:
        fold(kernel)
        return
    kept, pixel = Variable(code.constant(0)), (row.source + first).quotient(kernel.inner)
    with code.loop(0, strip.count) as tap:
        flag = kernel.arrays["mask"].load(pixel + tap)
        kept.set(kept.get()[0] + flag.minimum(1).to("int64"))
    unmasked = copy(kernel)
    unmasked.spec = replace(spec, omit=None)
    with code.either(kept.get()[0].equals(strip.count)) as (whole, otherwise):
        with whole:
            fold(unmasked)
        with otherwise, code.when(kept.get()[0] > 0):
            fold(kernel)
