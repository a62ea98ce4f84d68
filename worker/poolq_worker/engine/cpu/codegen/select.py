"""`select`: the first extreme of each window, and its index."""

from dataclasses import replace

from poolq_worker.engine.cpu.codegen.across import Across
from poolq_worker.engine.cpu.codegen.kernel import Kernel, OutputRow
from poolq_worker.engine.cpu.codegen.memory import Memory
from poolq_worker.engine.cpu.codegen.taps import Place, Tap, batches, walk
from poolq_worker.engine.cpu.flow import Variable
from poolq_worker.engine.cpu.reducers.extremes import Extreme
from poolq_worker.engine.cpu.spec import OVERFLOWED
from poolq_worker.engine.cpu.values import bits


def emit(kernel: Kernel, row: OutputRow) -> None:
    code, extreme, signed = kernel.code, kernel.mode, kernel.spec.position or "int64"
    assert isinstance(extreme, Extreme)
    indices = replace(kernel.arrays["indices"], size=kernel.y.size)
    lanes = min(kernel.lanes, code.vector_bits // bits(signed))
    if extreme.hasty and kernel.spec.inner is not None:
        _by_columns(kernel, extreme, row, indices, lanes)
        return

    def visit(tap: Tap) -> None:
        (earlier, index), later = best.get(), extreme.number(tap.elements)
        wins = extreme.displaces(later, earlier)
        if extreme.hasty:
            spoilt.set(spoilt.get()[0] | later.is_nan())
        else:
            wins |= index < 0
        wins &= tap.real
        best.set(wins.where(later, earlier), wins.where(tap.number, index))

    with batches(kernel, row, lanes) as batch:
        nothing = extreme.number(code.constant(0, kernel.x.dtype, batch.lanes))
        nothing = kernel.start(batch.lanes)[0] if extreme.hasty else nothing
        best = Variable(nothing, code.constant(-1, signed, batch.lanes))
        spoilt = Variable(code.constant(0, "bool", batch.lanes))
        batch.each_tap(visit)
        number, index = best.get()
        if extreme.hasty:
            # A window that holds only the infinity that it starts from has no index yet.
            live = kernel.between(0, batch.live, batch.lanes)
            kernel.report(OVERFLOWED, ((spoilt.get()[0] | (index < 0)) & live).any())
        kernel.y.write(batch.target, extreme.stored(number))
        indices.write(batch.target, index.to(indices.dtype))


def _by_columns(
    kernel: Kernel, extreme: Extreme, row: OutputRow, indices: Memory, lanes: int
) -> None:
    """Finds the extreme of each column once, and then each window's among its columns."""
    code, w, spec = kernel.code, kernel.w, kernel.spec
    axis, inner, signed = spec.axes[2], spec.inner or 1, spec.position or "int64"
    taps, stride, dilation = axis.kernel or 1, axis.stride or 1, axis.dilation or 1
    across, by_tap = Across(inner, lanes), spec.index_mode == "mask"
    windows, reach, span = across.packing((taps - 1) * dilation + 1, stride)

    def visit(place: Place) -> None:
        """A row that a clipped window lacks is its last one again, which displaces nothing."""
        (earlier, index, spoilt), later = columns.get(), kernel.x.read(place.at, span)
        own = later.like((place.index * (taps if by_tap else w.size)).to(signed))
        wins = extreme.displaces(later, earlier)
        columns.set(wins.where(later, earlier), wins.where(own, index), spoilt | later.is_nan())

    with code.loop(row.begin, row.end, windows) as i:
        left = i * stride - w.before
        zeros = (code.constant(0, dtype, span) for dtype in (signed, "bool"))
        columns = Variable(*kernel.start(span), *zeros)
        walk(kernel, row.windows, row.source + left * inner, visit)
        numbers, rows, spoilt = columns.get()
        inside = kernel.between(left * -inner, ((w.size - left) * inner).minimum(reach), span)
        registers = across.registers((*kernel.keep(inside, (numbers,)), rows))
        best, index = across.pick(registers, 0, stride, windows)[0]
        for tap in range(1, taps):
            later, own = across.pick(registers, tap * dilation, stride, windows)[0]
            own += tap if by_tap else tap * dilation
            wins = extreme.displaces(later, best) | (later.equals(best) & (own < index))
            best, index = wins.where(later, best), wins.where(own, index)
        if not by_tap:
            firsts = [lane // inner * stride for lane in range(lanes)]
            index += code.vector(firsts, signed) + left.to(signed)
        # A window that holds only the infinity that it starts from has no index yet.
        live = kernel.between(0, (row.end - i).minimum(windows) * inner, lanes)
        is_unset = (best.equals(extreme.start()[0]) & live).any()
        kernel.report(OVERFLOWED, (spoilt & inside).any() | is_unset)
        kernel.y.write(row.target + i * inner, best)
        indices.write(row.target + i * inner, index.to(indices.dtype))
