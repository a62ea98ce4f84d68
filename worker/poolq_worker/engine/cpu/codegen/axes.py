"""The windows of `poolq_shared.geometry`, found as a kernel runs.

A sliding axis needs no table, which for a long signal would be larger than the signal itself.
"""

from dataclasses import dataclass

from poolq_worker.engine.cpu.codegen.memory import Memory
from poolq_worker.engine.cpu.codegen.values import Value
from poolq_worker.engine.cpu.spec import AXIS_FIELDS, AxisSpec


@dataclass(frozen=True)
class Taps:
    """`count` positions in memory, `step` apart."""

    count: Value
    step: Value
    most: int | None = None  # The count of a whole window, where that is a constant.


@dataclass(frozen=True)
class Window:
    offset: Value  # From the start of the axis to the first tap in the input, in elements.
    taps: Taps
    divisor: Value


class Axis:
    def __init__(self, spec: AxisSpec, sizes: Memory, at: int, table: Value) -> None:
        """Reads its fields from `sizes[at:]`, and adaptive windows from `sizes[table:]`."""
        known = {"kernel": spec.kernel, "stride": spec.stride, "dilation": spec.dilation}
        if not spec.clipped:
            known |= {"before": 0, "after": 0}
        if spec.unit:
            known |= {"size": 1, "out": 1}
        self.size, self.out, self.kernel, self.stride, self.dilation, self.before, self.after = (
            sizes.load(at + i) if (value := known.get(name)) is None else sizes.code.constant(value)
            for i, name in enumerate(AXIS_FIELDS)
        )
        self.table_end = table + self.out * 2 if spec.adaptive else table
        self._spec, self._sizes, self._table = spec, sizes, table

    def window(self, i: Value, pitch: Value, inclusive: bool) -> Window:
        """Window `i`, where neighbours along this axis lie `pitch` elements apart."""
        if self._spec.adaptive:
            first, count = (self._sizes.load(self._table + i * 2 + field) for field in range(2))
            divisor = count
        elif not self._spec.clipped:
            first, count, divisor = i * self.stride, self.kernel, self.kernel
        else:
            start = i * self.stride - self.before
            skipped = self._taps_within((self.before - i * self.stride).maximum(0))
            first = start + skipped * self.dilation
            count = self._taps_within(self.size - start) - skipped
            divisor = self._taps_within(self.size + self.after - start) if inclusive else count
        taps = Taps(count, pitch * self.dilation, self._spec.kernel)
        return Window(first * pitch, taps, divisor.to("float64"))

    def _taps_within(self, distance: Value) -> Value:
        return ((distance + self.dilation - 1) // self.dilation).minimum(self.kernel)
