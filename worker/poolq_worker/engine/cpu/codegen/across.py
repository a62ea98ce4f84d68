"""`Across`: picks and folds evenly spaced pixels of a row that is held in registers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from poolq_worker.engine.cpu.values import State, Value

Combine = Callable[[State, State], State]


@dataclass(frozen=True)
class Across:
    """Works on lists of states, each one register wide: LLVM shuffles wider vectors badly."""

    inner: int
    lanes: int

    def packing(self, extent: int, stride: int, results: int = 1) -> tuple[int, int, int]:
        """The windows to take at once, the elements under them, and those in whole registers.

        The windows fill at most so many registers of `results`.
        """

        def reach(windows: int) -> int:
            return ((windows - 1) * stride + extent) * self.inner

        # Giving up a window or two often saves a whole vector of input.
        counts = range(1, results * self.lanes // self.inner + 1)
        windows = max(counts, key=lambda n: n / (-(-reach(n) // self.lanes) + results))
        return windows, reach(windows), -(-reach(windows) // self.lanes) * self.lanes

    def registers(self, state: State) -> list[State]:
        blocks = (range(at, at + self.lanes) for at in range(0, state[0].lanes or 0, self.lanes))
        return [tuple(part.take(block) for part in state) for block in blocks]

    def fold(
        self, step: Combine, row: list[State], windows: int, taps: int, stride: int, gap: int
    ) -> list[State]:
        """Folds windows whose taps lie `gap` apart. Pairing the taps halves their number."""
        if taps == 1:
            return self.pick(row, 0, stride, windows)
        if taps % 2:
            last = self.pick(row, (taps - 1) * gap, stride, windows)
            return list(map(step, self.fold(step, row, windows, taps - 1, stride, gap), last))
        spacing = math.gcd(stride, 2 * gap) if taps > 2 else stride
        count = ((windows - 1) * stride + (taps - 2) * gap) // spacing + 1
        pairs = list(map(step, *(self.pick(row, at, spacing, count) for at in (0, gap))))
        return self.fold(step, pairs, windows, taps // 2, stride // spacing, 2 * gap // spacing)

    def pick(self, row: list[State], first: int, spacing: int, count: int) -> list[State]:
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
