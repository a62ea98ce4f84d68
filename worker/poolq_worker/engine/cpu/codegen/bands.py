"""`bands`: windows at stride 1. A unit of work is one output row.

A band of rows is padded once in scratch memory. There every window is whole, so each axis is folded
by flat passes with no edges, and a wide window as narrow windows of narrow windows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

from poolq_worker.engine.cpu.codegen.kernel import Kernel, OutputRow
from poolq_worker.engine.cpu.codegen.memory import Memory
from poolq_worker.engine.cpu.spec import BAND_SLACK
from poolq_worker.engine.cpu.values import State, Value

# What another pass costs, in taps: its store and its loop.
_PASS_TAPS = 2


@dataclass(frozen=True)
class _Buffer:
    """Scratch memory with one array for each part of a state."""

    kernel: Kernel
    parts: tuple[Memory, ...]

    def load(self, at: Value) -> State:
        return tuple(part.load(at, self.kernel.lanes) for part in self.parts)

    def fill(self, begin: Value, end: Value, state_at: Callable[[Value], State]) -> None:
        """Its last vector runs on past `end`."""
        with self.kernel.code.loop(begin, end, self.kernel.lanes) as at:
            for part, value in zip(self.parts, state_at(at), strict=True):
                part.store(at, value)


def emit(kernel: Kernel, begin: Value, end: Value) -> None:
    code, d, h, w, inner = kernel.code, kernel.d, kernel.h, kernel.w, kernel.inner
    # Spare lanes read what no pass wrote, which must not look like an overflow.
    kernel.arrays["scratch"].clear(kernel.lanes)
    parts = len(kernel.reducer.start())
    arrays = kernel.scratch_arrays(2 * parts)
    band, spare = _Buffer(kernel, arrays[:parts]), _Buffer(kernel, arrays[parts:])
    pitch = (w.out + w.kernel - 1) * inner
    most_rows = (arrays[0].size - BAND_SLACK) // pitch - (h.kernel - 1)
    kernel.y = replace(kernel.y, size=end * w.out * inner)

    with code.loop(begin // h.out, (end - 1) // h.out + 1) as plane:
        item, plane_pitch = plane // d.out, h.size * w.size * inner
        deep = d.window(plane - item * d.out, plane_pitch, kernel.mode.inclusive)
        source = item * d.size * plane_pitch + deep.offset
        row = OutputRow(
            begin, end, source, (deep.taps,), deep.divisor, plane * h.out * w.out * inner, ()
        )
        first, stop = (begin - plane * h.out).maximum(0), (end - plane * h.out).minimum(h.out)
        with code.loop(0, (stop - first + most_rows - 1) // most_rows) as number:
            top = first + number * most_rows
            _pool_band(kernel, row, band, spare, pitch, top, (stop - top).minimum(most_rows))


def _pool_band(
    kernel: Kernel,
    plane: OutputRow,
    band: _Buffer,
    spare: _Buffer,
    pitch: Value,
    top: Value,
    rows: Value,
) -> None:
    code, h, w, inner = kernel.code, kernel.h, kernel.w, kernel.inner
    tall, wide = (axis.kernel or 1 for axis in kernel.spec.axes[1:])
    height, width, zero = rows + (tall - 1), w.size * inner, code.constant(0)
    low, high = (h.before - top).maximum(0), (h.before + h.size - top).minimum(height)

    def padding(at: Value) -> State:
        return kernel.start(kernel.lanes)

    # Every write below is in ascending order, so each mends what the one before ran on into.
    band.fill(zero, low * pitch + w.before * inner, padding)
    with code.loop(low, high) as i:
        left = i * pitch + w.before * inner
        shift = (top + i - h.before) * width - left
        band.fill(left, left + width, lambda at: kernel.fold(plane, at + shift, kernel.lanes))
        band.fill(left + width, left + pitch, padding)
    band.fill(low * pitch, high * pitch, _fold(band, spare, low * pitch, high * pitch, wide, inner))
    band.fill(high * pitch, height * pitch, padding)

    down = _fold(band, spare, zero, rows * pitch, tall, pitch)
    channels = kernel.spec.inner or 1
    pixels = kernel.lanes // channels
    with code.loop(0, rows) as i:
        share = plane.divisor * h.window(top + i, inner, kernel.mode.inclusive).divisor
        row = replace(plane, target=plane.target + (top + i) * w.out * inner)
        with code.loop(0, w.out, pixels) as j:
            count = _columns(kernel, j) * share.to(kernel.reducer.counter)
            kernel.finish(row, j * inner, down(i * pitch + j * inner), count, pixels * channels)


def _fold(
    band: _Buffer, spare: _Buffer, begin: Value, end: Value, taps: int, gap: Value
) -> Callable[[Value], State]:
    """Gives the fold of `taps` states, `gap` apart, from any position in `begin` to `end`."""
    step = band.kernel.reducer.step
    group = min(range(1, taps + 1), key=lambda n: sum(divmod(taps, n)) + (n > 1) * (n + _PASS_TAPS))
    groups = taps // group if group > 1 else 0
    if groups:
        spare.fill(
            begin,
            end + gap * ((groups - 1) * group),
            lambda at: reduce(step, (band.load(at + gap * i) for i in range(group))),
        )

    def whole(at: Value) -> State:
        grouped = [spare.load(at + gap * (i * group)) for i in range(groups)]
        return reduce(
            step, grouped + [band.load(at + gap * i) for i in range(groups * group, taps)]
        )

    return whole


def _columns(kernel: Kernel, first: Value) -> Value:
    """The columns that count in each lane's window, where the first lane's is window `first`."""
    code, w, axis, counter = kernel.code, kernel.w, kernel.spec.axes[2], kernel.reducer.counter
    if kernel.mode.inclusive or not axis.clipped:
        return code.constant(axis.kernel or 1, counter, kernel.lanes)
    pixels = [lane // (kernel.spec.inner or 1) for lane in range(kernel.lanes)]
    start = code.vector(pixels, "int32") + (first - w.before).to("int32")
    return ((start + (axis.kernel or 1)).minimum(w.size.to("int32")) - start.maximum(0)).to(counter)
