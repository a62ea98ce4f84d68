"""Any reducer, over the elements that are not left out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from poolq_worker.engine.cpu.reducers.base import Reducer

if TYPE_CHECKING:
    from poolq_worker.engine.cpu.values import State, Value


@dataclass(frozen=True, kw_only=True)
class Partial(Reducer):
    """Follows the state of `whole` with the elements kept and, if inclusive, those left out.

    Where `whole` needs no count, the first only says whether any was kept, so it cannot wrap.
    """

    whole: Reducer
    nodata: float | None

    @property
    def result(self) -> str:
        return self.whole.result

    @property
    def counter(self) -> str:
        return self.whole.counter

    def start(self) -> tuple[float, ...]:
        return *self.whole.start(), *self._tallies(0, 0)

    def left_out(self) -> tuple[float, ...]:
        return *self.whole.start(), *self._tallies(0, 1)

    def load(self, elements: Value) -> State:
        state = self.whole.load(elements)
        return *state, *map(state[0].like, self._tallies(1, 0))

    def step(self, a: State, b: State) -> State:
        parts = len(self.whole.start())
        pairs = zip(a[parts:], b[parts:], strict=True)
        tallies = (m + n if self.whole.counts else (m > n).where(m, n) for m, n in pairs)
        return *self.whole.step(a[:parts], b[:parts]), *tallies

    def finish(self, state: State, count: Value) -> Value:
        parts = len(self.whole.start())
        kept = state[parts]
        if self.inclusive:
            count = kept.like(count.to(self.counter)) - state[-1].to(self.counter)
        else:
            count = kept.to(self.counter)
        return (kept > 0).where(
            self.whole.finish(state[:parts], count), self.fill(kept, self.nodata)
        )

    def overflowed(self, state: State) -> Value | None:
        return self.whole.overflowed(state[: len(self.whole.start())])

    def widened(self) -> Reducer:
        return partial_for(self.whole.widened(), self.nodata)

    def _tallies(self, kept: int, left_out: int) -> tuple[int, ...]:
        return (kept, left_out) if self.inclusive else (kept,)


def partial_for(whole: Reducer, nodata: float | None) -> Partial:
    return Partial(whole.dtype, whole.accumulator, whole.inclusive, whole=whole, nodata=nodata)
