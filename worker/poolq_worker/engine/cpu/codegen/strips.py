"""`strips`: long windows over many channels, such as tokens by features.

Following one vector of channels down the whole window would miss the cache at every tap. So a few
taps at a time are folded across all the channels, into totals in scratch memory. Those taps lie
far apart, and the next strip has the neighbour of each: a core then follows several long streams,
which is a third faster than one.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace

from poolq_worker.engine.cpu.codegen.axes import Taps
from poolq_worker.engine.cpu.codegen.kernel import Kernel, OutputRow
from poolq_worker.engine.cpu.flow import Variable
from poolq_worker.engine.cpu.spec import STRIP_TAPS, Omit
from poolq_worker.engine.cpu.values import Value


def emit(kernel: Kernel, row: OutputRow) -> None:
    code, reducer, inner, lanes = kernel.code, kernel.reducer, kernel.inner, 4 * kernel.lanes
    spec, totals = kernel.spec, kernel.scratch_arrays(len(reducer.start()))
    is_line = all(axis.unit for axis in spec.axes[:2]) and spec.axes[2].dilation == 1
    is_padded = is_line and spec.omit == Omit(False, None, "pixel") and not reducer.inclusive
    kernel = copy(kernel)
    kernel.x = replace(kernel.x, ahead=None)

    def fold(own: Kernel, first: Value, strip: Taps) -> None:
        with code.loop(0, inner, lanes) as channel:
            so_far = tuple(total.load(channel, lanes) for total in totals)
            state = reducer.step(so_far, own.fold(row, first + channel, lanes, strip))
            for total, value in zip(totals, state, strict=True):
                total.store(channel, value)

    with code.loop(row.begin, row.end) as i:
        window = kernel.w.window(i, inner, reducer.inclusive)
        with code.loop(0, inner, lanes) as channel:
            for total, value in zip(totals, kernel.start(lanes), strict=True):
                total.store(channel, value)
        offset, count, step = window.offset, window.taps.count, window.taps.step
        if is_padded:
            skipped, count = _kept_span(kernel, (row.source + offset).quotient(inner), count)
            offset += skipped * step
        gap = (count + (STRIP_TAPS - 1)) // STRIP_TAPS
        with code.loop(0, gap) as tap:
            first, strip = offset + tap * step, Taps((count - tap + gap - 1) // gap, gap * step)
            if is_padded:
                _fold_kept(kernel, row, first, strip, gap, fold)
            else:
                fold(kernel, first, strip)
        with code.loop(0, inner, lanes) as channel:
            state = tuple(total.load(channel, lanes) for total in totals)
            kernel.finish(row, i * inner + channel, state, row.divisor * window.divisor, lanes)


def _kept_span(kernel: Kernel, pixel: Value, count: Value) -> tuple[Value, Value]:
    """The pixels before the first that is kept, and from there to the last. Padding is not read."""
    code, mask = kernel.code, kernel.arrays["mask"]
    span = Variable(count, count.like(0))
    with code.loop(0, count) as tap, code.when(mask.load(pixel + tap) > 0):
        span.set(span.get()[0].minimum(tap), tap + 1)
    start, stop = span.get()
    return start, (stop - start).maximum(0)


def _fold_kept(
    kernel: Kernel,
    row: OutputRow,
    first: Value,
    strip: Taps,
    gap: Value,
    fold: Callable[[Kernel, Value, Taps], None],
) -> None:
    """Most strips are kept whole, and need no look at the mask for each vector."""
    code = kernel.code
    kept, pixel = Variable(code.constant(0)), (row.source + first).quotient(kernel.inner)
    with code.loop(0, strip.count) as tap:
        flag = kernel.arrays["mask"].load(pixel + tap * gap)
        kept.set(kept.get()[0] + flag.minimum(1).to("int64"))
    unmasked = copy(kernel)
    unmasked.spec = replace(kernel.spec, omit=None)
    with code.either(kept.get()[0].equals(strip.count)) as (whole, otherwise):
        with whole:
            fold(unmasked, first, strip)
        with otherwise, code.when(kept.get()[0] > 0):
            fold(kernel, first, strip)
