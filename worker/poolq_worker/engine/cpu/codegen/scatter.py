"""`scatter`: the backward of max and min. It adds each gradient to the element its index names.

A unit of work is one whole item, so the order of its additions does not depend on the threads.
"""

from collections.abc import Sequence

from poolq_worker.engine.cpu.codegen.axes import Window
from poolq_worker.engine.cpu.codegen.kernel import Kernel
from poolq_worker.engine.cpu.codegen.memory import Memory, stack_array
from poolq_worker.engine.cpu.spec import STRAYED
from poolq_worker.engine.cpu.values import Value

# Indices are 64 bits wide once decoded.
_LANES = 8


def emit(kernel: Kernel, begin: Value, end: Value) -> None:
    code, d, h, w, inner = kernel.code, kernel.d, kernel.h, kernel.w, kernel.inner
    reducer, lanes, row_pitch = kernel.reducer, kernel.lanes, w.size * inner
    item_pitch = d.size * h.size * row_pitch
    with code.loop(begin, end) as item:
        y = kernel.y.part(item * item_pitch, item_pitch)
        sums = y if y.dtype == reducer.accumulator else kernel.arrays["scratch"]
        sums.clear(lanes)
        with code.loop(0, d.out) as i, code.loop(0, h.out) as j:
            deep, tall = d.window(i, h.size * row_pitch, False), h.window(j, row_pitch, False)
            row = ((item * d.out + i) * h.out + j) * w.out
            if kernel.spec.inner == 1:
                with code.loop(0, w.out, _LANES) as k:
                    columns = code.vector(range(_LANES), "int64") + k
                    windows = deep, tall, w.window(columns, inner, False)
                    _add(kernel, sums, windows, row + k, w.out - k, columns.like(0))
            else:
                width = min(_LANES, kernel.spec.lanes or 1)
                with code.loop(0, w.out) as k, code.loop(0, inner, width) as channel:
                    windows = deep, tall, w.window(k, inner, False)
                    channels = code.vector(range(width), "int64") + channel
                    _add(
                        kernel,
                        sums,
                        windows,
                        (row + k) * inner + channel,
                        inner - channel,
                        channels,
                    )
        with code.loop(0, item_pitch, lanes) as at:
            total = sums.read(at, lanes)
            kernel.watch((total,), kernel.between(0, item_pitch - at, lanes))
            if sums is not y:
                y.write(at, reducer.stored(total))


def _add(
    kernel: Kernel, sums: Memory, windows: Sequence[Window], at: Value, left: Value, channels: Value
) -> None:
    """Checks a vector of indices at once, of which `left` exist, and adds their gradients."""
    code, lanes = kernel.code, channels.lanes or 1
    offsets, inside = _locate(kernel, windows, kernel.arrays["indices"].read(at, lanes))
    strayed = (kernel.between(0, left, lanes) & ~inside).any()
    kernel.report(STRAYED, strayed)
    targets = stack_array(code, "int64", lanes)
    targets.store(0, channels + offsets)

    def add(lane: Value | int) -> None:
        target, (gradient,) = targets.load(lane), kernel.reducer.load(kernel.x.load(at + lane))
        sums.store(target, sums.load(target) + gradient)

    with code.when(~strayed, likely=True), code.either(left >= lanes) as (whole, partly):
        with whole:
            for lane in range(lanes):
                add(lane)
        with partly, code.loop(0, left) as position:
            add(position)


def _locate(kernel: Kernel, windows: Sequence[Window], index: Value) -> tuple[Value, Value]:
    """The position in its item of the pixel that an index names, and whether the window has it."""
    code, axes = kernel.code, (kernel.d, kernel.h, kernel.w)
    # Unsigned, an index before the window's first tap lies far past its last.
    rest, weight, steps = index.to("uint64"), code.constant(1, "uint64"), list[Value]()
    for axis, window in zip(reversed(axes), reversed(windows), strict=True):
        digit = axis.digit(window, kernel.spec.index_mode)
        rest -= weight * digit.first
        steps.insert(0, weight * digit.step)
        weight *= digit.radix

    offset, inside = code.constant(0), code.constant(1, "bool")
    for window, step in zip(windows, steps, strict=True):
        taps = window.taps
        if taps.most is None or window is windows[-1]:
            tap = rest // step
        else:  # A few comparisons are quicker than a division.
            tap = sum(((rest >= step * i).to("uint64") for i in range(1, taps.most)), rest.like(0))
        rest -= tap * step
        inside &= tap < taps.count
        offset += window.offset + taps.step * tap
    return offset, inside & rest.equals(0)
