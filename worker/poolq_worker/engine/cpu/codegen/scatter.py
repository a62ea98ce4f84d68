"""`scatter`: the backward of max and min. It adds each gradient to the element its index names.

A unit of work is one whole item, so the order of its additions does not depend on the threads.
"""

from collections.abc import Sequence

from poolq_worker.engine.cpu.codegen.axes import Window
from poolq_worker.engine.cpu.codegen.kernel import Kernel
from poolq_worker.engine.cpu.codegen.memory import Memory, stack_array
from poolq_worker.engine.cpu.flow import Variable
from poolq_worker.engine.cpu.reducers.base import FLOAT32_CHAIN
from poolq_worker.engine.cpu.spec import STRAYED
from poolq_worker.engine.cpu.values import Value, bits


def emit(kernel: Kernel, begin: Value, end: Value) -> None:
    code, d, h, w, inner = kernel.code, kernel.d, kernel.h, kernel.w, kernel.inner
    reducer, lanes, row_pitch = kernel.reducer, kernel.lanes, w.size * inner
    item_pitch = d.size * h.size * row_pitch
    with code.loop(begin, end) as item:
        y = kernel.y.part(item * item_pitch, item_pitch)
        sums = y if y.dtype == reducer.accumulator else kernel.arrays["scratch"]
        cleared = Variable(code.constant(0))

        def clear_to(stop: Value) -> None:
            """Just before they are added to, while they are still in the cache."""
            with code.loop(cleared.get()[0], stop, lanes) as at:
                sums.write(at, *kernel.start(lanes))
                cleared.set(at + lanes)

        with code.loop(0, d.out) as i, code.loop(0, h.out) as j:
            above = d.window(i, h.size * row_pitch, False), h.window(j, row_pitch, False)
            lasts = (each.offset + each.taps.step * (each.taps.count - 1) for each in above)
            clear_to(sum(lasts, row_pitch))
            _add_row(kernel, sums, above, ((item * d.out + i) * h.out + j) * w.out)
        clear_to(item_pitch)
        if sums is not y:
            with code.loop(0, item_pitch, lanes) as at:
                y.write(at, reducer.stored(sums.read(at, lanes)))


def _add_row(kernel: Kernel, sums: Memory, above: Sequence[Window], row: Value) -> None:
    code, w, inner, signed = kernel.code, kernel.w, kernel.inner, kernel.spec.position or "int64"
    lanes = code.vector_bits // bits(signed)
    if kernel.spec.inner == 1:
        with code.loop(0, w.out, lanes) as k:
            columns = code.vector(range(lanes), signed) + k.to(signed)
            along = w.held_as(signed).window(columns, inner.to(signed), False)
            _add(kernel, sums, (*above, along), row + k, w.out - k, columns.like(0))
        return
    lanes = min(lanes, kernel.spec.lanes or 1)
    with code.loop(0, w.out) as k, code.loop(0, inner, lanes) as channel:
        windows, at = (*above, w.window(k, inner, False)), (row + k) * inner + channel
        channels = code.vector(range(lanes), signed) + channel.to(signed)
        _add(kernel, sums, windows, at, inner - channel, channels)


def _add(
    kernel: Kernel, sums: Memory, windows: Sequence[Window], at: Value, left: Value, channels: Value
) -> None:
    """Checks a vector of indices at once, of which `left` exist, and adds their gradients."""
    code, lanes = kernel.code, channels.lanes or 1
    offsets, inside = _locate(kernel, windows, kernel.arrays["indices"].read(at, lanes))
    live = kernel.between(0, left, lanes)
    strayed = (live & ~inside).any()
    kernel.report(STRAYED, strayed)
    (gradients,) = kernel.reducer.load(kernel.x.read(at, lanes))
    # If none is near the limit, no sum passes it.
    kernel.watch((gradients * (2 * FLOAT32_CHAIN),), live)
    targets, shares = (stack_array(code, each.dtype, lanes) for each in (offsets, gradients))
    targets.store(0, offsets + channels)
    shares.store(0, gradients)

    def add(lane: Value | int) -> None:
        target = targets.load(lane).to("int64")
        sums.store(target, sums.load(target) + shares.load(lane))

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
    own = f"u{kernel.spec.position}"
    if bits(index.dtype) > bits(own):
        index = index.to("uint64").minimum(2 ** (bits(own) - 1))
    rest, weight, steps = index.to(own), code.constant(1, own), list[Value]()
    for axis, window in zip(reversed(axes), reversed(windows), strict=True):
        digit = axis.digit(window, kernel.spec.index_mode)
        rest -= weight * digit.first.to(own)
        steps.insert(0, weight * digit.step.to(own))
        weight *= digit.radix.to(own)

    offset, inside = code.constant(0, own), code.constant(1, "bool")
    for window, step in zip(windows, steps, strict=True):
        taps = window.taps
        if taps.most is None or window is windows[-1]:
            tap = rest // step
        else:  # A few comparisons are quicker than a division.
            tap = sum(((rest >= step * i).to(own) for i in range(1, taps.most)), rest.like(0))
        rest -= tap * step
        inside &= tap < taps.count.to(own)
        offset += window.offset.to(own) + taps.step.to(own) * tap
    return offset, inside & rest.equals(0)
