"""`shuffle`: small windows over few channels. A vector holds the results of many windows.

The input under them is loaded once, folded down its rows, and folded across by shuffles, without
leaving the registers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from poolq_worker.engine.cpu.codegen.code import Variable
from poolq_worker.engine.cpu.codegen.kernel import Kernel, Row
from poolq_worker.engine.cpu.codegen.values import State, Value


def emit(kernel: Kernel, row: Row) -> None:
    code, w, reducer, lanes = kernel.code, kernel.w, kernel.reducer, kernel.lanes
    axis, inner = kernel.spec.axes[2], kernel.spec.inner or 1
    taps, stride, dilation = axis.kernel or 1, axis.stride or 1, axis.dilation or 1

    def reach(windows: int) -> int:
        return ((windows - 1) * stride + (taps - 1) * dilation + 1) * inner

    # Giving up a window or two often saves a whole vector of input.
    windows = max(range(1, lanes // inner + 1), key=lambda n: n / (-(-reach(n) // lanes) + 1))
    span = -(-reach(windows) // lanes) * lanes

    def across(step: Callable[[State, State], State], state: State) -> State:
        blocks = (range(at, at + lanes) for at in range(0, span, lanes))
        registers = [tuple(part.take(block) for part in state) for block in blocks]
        return _Across(step, inner, lanes).fold(registers, windows, taps, stride, dilation)[0]

    with code.loop(row.begin, row.end, windows) as i:
        at = (i * stride - w.before) * inner
        low, high = code.constant(0) - at, w.size * inner - at
        state = Variable(*kernel.fold(row, at, span))
        count = Variable(code.constant(taps, reducer.counter, lanes))
        with code.when(((low > 0) | (high < reach(windows))) & axis.clipped):
            counted = inside = kernel.between(low, high, span)
            if reducer.inclusive:
                counted = kernel.between(0, high + w.after * inner, span)
            state.set(*kernel.keep(inside, state.get()))
            ones = counted.where(code.constant(1, reducer.counter, span), 0)
            count.set(*across(lambda a, b: (a[0] + b[0],), (ones,)))
        divisor = count.get()[0] * row.divisor.to(reducer.counter)
        kernel.finish(row, i * inner, across(reducer.step, state.get()), divisor, windows * inner)


@dataclass(frozen=True)
class _Across:
    """Works on lists of states, each one register wide: LLVM shuffles wider vectors badly."""

    step: Callable[[State, State], State]
    inner: int
    lanes: int

    def fold(self, row: list[State], windows: int, taps: int, stride: int, gap: int) -> list[State]:
        """Folds windows whose taps lie `gap` apart. Pairing the taps halves their number."""
        if taps == 1:
            return self._pick(row, 0, stride, windows)
        if taps % 2:
            last = self._pick(row, (taps - 1) * gap, stride, windows)
            return list(map(self.step, self.fold(row, windows, taps - 1, stride, gap), last))
        spacing = math.gcd(stride, 2 * gap) if taps > 2 else stride
        count = ((windows - 1) * stride + (taps - 2) * gap) // spacing + 1
        pairs = list(map(self.step, *(self._pick(row, at, spacing, count) for at in (0, gap))))
        return self.fold(pairs, windows, taps // 2, stride // spacing, 2 * gap // spacing)

    def _pick(self, row: list[State], first: int, spacing: int, count: int) -> list[State]:
        """`count` evenly spaced pixels."""
        picks = [
            (first + i * spacing) * self.inner + channel
            for i in range(count)
            for channel in range(self.inner)
        ]
        return [
            tuple(
                self._gather(part, picks[at : at + self.lanes]) for part in zip(*row, strict=True)
            )
            for at in range(0, len(picks), self.lanes)
        ]

    def _gather(self, registers: Sequence[Value], picks: list[int]) -> Value:
        """Merges in one register at a time, as processors' shuffles have two sources."""
        lanes, spare = self.lanes, [None] * (self.lanes - len(picks))
        first, *others = sorted({pick // lanes for pick in picks})
        merged = registers[first]
        places = [pick % lanes if pick // lanes == first else None for pick in picks]
        for register in others:
            order = [
                lanes + pick % lanes if pick // lanes == register else place
                for pick, place in zip(picks, places, strict=True)
            ]
            merged = merged.take([*order, *spare], registers[register])
            places = [None if place is None else lane for lane, place in enumerate(order)]
        return merged.take([*places, *spare])
