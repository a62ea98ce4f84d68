"""The windows of `poolq_shared.geometry`, found as a kernel runs.

A sliding axis needs no table, which for a long signal would be larger than the signal itself.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from poolq_worker.engine.cpu.codegen.memory import Memory
from poolq_worker.engine.cpu.spec import AXIS_FIELDS, AxisSpec
from poolq_worker.engine.cpu.values import Value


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
    first: Value  # The first tap in the input, along the axis.
    skipped: Value  # The taps before it.


@dataclass(frozen=True)
class Digit:
    """One axis's share of an index. Taps in the input count `first`, `first + step`, and on."""

    first: Value
    step: Value
    radix: Value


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

    def held_as(self, dtype: str) -> "Axis":
        """A sliding axis whose windows are found in narrower numbers."""
        twin = copy.copy(self)
        vars(twin).update({name: getattr(self, name).to(dtype) for name in AXIS_FIELDS})
        return twin

    def window(self, i: Value, pitch: Value, inclusive: bool) -> Window:
        """Window `i`, where neighbours along this axis lie `pitch` elements apart."""
        skipped = i.like(0)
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
        return Window(first * pitch, taps, divisor.to("float64"), first, skipped)

    def digit(self, window: Window, index_mode: str | None) -> Digit:
        if index_mode != "mask":
            return Digit(window.first, self.dilation, self.size)
        taps = window.taps.count if self._spec.adaptive else self.kernel
        return Digit(window.skipped, taps.like(1), taps)

    @contextmanager
    def covering(self, at: Value) -> Iterator[Value]:
        """Loops over the windows that hold element `at`."""
        code = self._sizes.code
        if self._spec.adaptive:
            stop = ((at + 1) * self.out + self.size - 1) // self.size
            with code.loop(at * self.out // self.size, stop) as i:
                yield i
            return
        at += self.before
        start = (at - (self.kernel - 1) * self.dilation + self.stride - 1).maximum(0) // self.stride
        with code.loop(start, (at // self.stride + 1).minimum(self.out)) as i:
            distance = at - i * self.stride
            with code.when((distance // self.dilation * self.dilation).equals(distance)):
                yield i

    def _taps_within(self, distance: Value) -> Value:
        return ((distance + self.dilation - 1) // self.dilation).minimum(self.kernel)
