"""`max` and `min`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from poolq_shared.dtypes import NAMES
from poolq_shared.problem import Problem
from poolq_worker.engine.cpu import halves
from poolq_worker.engine.cpu.reducers.base import Reducer, stored_as

if TYPE_CHECKING:
    from poolq_worker.engine.cpu.codegen.values import State, Value


@dataclass(frozen=True)
class Extreme(Reducer):
    least: bool = False

    def start(self) -> tuple[float, ...]:
        if "float" in self.accumulator:
            return (math.inf if self.least else -math.inf,)
        limits = np.iinfo(self.accumulator)
        return (limits.max if self.least else limits.min,)

    def load(self, elements: Value) -> State:
        if self.dtype in halves.TYPES:
            return (halves.to_rank(elements, self.dtype, nan_lowest=self.least),)
        return (elements,)

    def step(self, a: State, b: State) -> State:
        return (a[0].minimum(b[0]) if self.least else a[0].maximum(b[0]),)

    def finish(self, state: State, count: Value) -> Value:
        if self.dtype in halves.TYPES:
            return halves.from_rank(state[0], self.dtype, nan_lowest=self.least)
        return state[0]

    def displaces(self, later: Value, earlier: Value) -> Value:
        """Which numbers take an earlier one's place as the first extreme, or the first NaN."""
        stays = later >= earlier if self.least else later <= earlier
        return ~(stays | earlier.is_nan()) if "float" in later.dtype else ~stays


def extreme_for(problem: Problem, chain: int) -> Extreme:
    dtype = NAMES[problem.dtype]
    accumulator = "int16" if dtype in halves.TYPES else stored_as(dtype)
    return Extreme(dtype, accumulator, least=problem.mode == "min")
