"""Each mode, defined once: how elements become a state, states combine, and a state a result.

A state is a tuple of vectors of one type. Strategies combine states in any order and grouping,
and know nothing else about them.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from poolq_shared.dtypes import DTYPES, NAMES, is_float
from poolq_shared.problem import Problem
from poolq_worker.engine.cpu import halves

if TYPE_CHECKING:
    from poolq_worker.engine.cpu.codegen.values import State, Value

# The most additions in a row whose worst rounding error is within the promised 1e-5 and 1e-12.
_FLOAT32_CHAIN = 128
_FLOAT64_CHAIN = 4096

# Larger powers of two are divided at run time, so that they share one kernel.
_LARGEST_CONSTANT_DIVISOR = 64


@dataclass(frozen=True)
class Reducer(ABC):
    dtype: str  # Of the input.
    accumulator: str  # Of a state's vectors.
    inclusive: bool = False  # Whether `finish` is to count declared padding.

    @property
    def storage(self) -> str:
        """The type as which elements are read and written."""
        return {"bool": "uint8", "float16": "uint16", "bfloat16": "uint16"}.get(
            self.dtype, self.dtype
        )

    @property
    def counter(self) -> str:
        """The type in which `finish` is best given its counts."""
        return "float64" if self.accumulator == "float64" else "float32"

    @abstractmethod
    def start(self) -> tuple[float, ...]:
        """The state of no elements."""

    @abstractmethod
    def load(self, elements: Value) -> State:
        """The state of each element alone."""

    @abstractmethod
    def step(self, a: State, b: State) -> State:
        """The state of the elements of both."""

    @abstractmethod
    def finish(self, state: State, count: Value) -> Value:
        """The results of windows of `count` taps: one float for all lanes, or one for each."""

    def overflowed(self, state: State) -> Value | None:
        """The lanes that may have outgrown the accumulator. `widened` then has to run."""
        return None

    def widened(self) -> Reducer:
        return self


@dataclass(frozen=True)
class Max(Reducer):
    def start(self) -> tuple[float, ...]:
        return (-math.inf if "float" in self.accumulator else np.iinfo(self.accumulator).min,)

    def load(self, elements: Value) -> State:
        if self.dtype in halves.TYPES:
            return (halves.to_rank(elements, self.dtype),)
        return (elements,)

    def step(self, a: State, b: State) -> State:
        return (a[0].maximum(b[0]),)

    def finish(self, state: State, count: Value) -> Value:
        return halves.from_rank(state[0], self.dtype) if self.dtype in halves.TYPES else state[0]


@dataclass(frozen=True)
class Mean(Reducer):
    divisor: int | None = None  # A power of two that is every window's count.

    def start(self) -> tuple[float, ...]:
        return (0,)

    def load(self, elements: Value) -> State:
        if self.dtype in halves.TYPES:
            elements = halves.to_float32(elements, self.dtype)
        return (elements.to(self.accumulator),)

    def step(self, a: State, b: State) -> State:
        return (a[0] + b[0],)


@dataclass(frozen=True)
class FloatMean(Mean):
    def finish(self, state: State, count: Value) -> Value:
        mean = state[0] / (self.divisor or count.to(self.accumulator))
        if self.dtype in halves.TYPES:
            return halves.from_float32(mean.to("float32"), self.dtype)
        return mean.to(self.dtype)

    def overflowed(self, state: State) -> Value | None:
        if self.accumulator == "float64" or self.dtype == "float16":
            return None
        return ~state[0].is_finite()

    def widened(self) -> Reducer:
        return replace(self, accumulator="float64")


@dataclass(frozen=True)
class CompensatedMean(FloatMean):
    """A float64 sum beside its rounding error, found exactly by Knuth's two-sum."""

    def start(self) -> tuple[float, ...]:
        return 0, 0

    def load(self, elements: Value) -> State:
        return elements, elements.like(0)

    def step(self, a: State, b: State) -> State:
        total = a[0] + b[0]
        from_b = total - a[0]
        error = (a[0] - (total - from_b)) + (b[0] - from_b)
        return total, a[1] + (b[1] + error)

    def finish(self, state: State, count: Value) -> Value:
        total, error = state
        return super().finish((error.is_finite().where(total + error, total),), count)


@dataclass(frozen=True)
class IntegerMean(Mean):
    quotient: str = "float64"  # A type in which no quotient is rounded onto or across a half.

    @property
    def counter(self) -> str:
        return self.quotient

    def finish(self, state: State, count: Value) -> Value:
        (total,) = state
        if self.divisor is None:
            mean = total.to(self.quotient) / count.to(self.quotient)
            return mean.rint().to("int64" if self.dtype == "uint32" else "int32").to(self.dtype)
        shift = self.divisor.bit_length() - 1
        odd = (total >> shift) & 1
        return ((total + odd + (self.divisor // 2 - 1)) >> shift).to(self.dtype)


def _max(problem: Problem, chain: int) -> Reducer:
    dtype = NAMES[problem.dtype]
    return Max(dtype, "int16" if dtype in halves.TYPES else "uint8" if dtype == "bool" else dtype)


def _mean(problem: Problem, chain: int) -> Reducer | None:
    dtype = NAMES[problem.dtype]
    clipped = any(axis.clipped for axis in problem.axes if not axis.adaptive)
    inclusive = clipped and problem.mode == "average_inclusive"
    taps = math.prod(
        axis.kernel if inclusive else min(axis.kernel, axis.size) for axis in problem.axes
    )
    even = not clipped and not any(axis.adaptive for axis in problem.axes)
    constant = even and 1 < taps <= _LARGEST_CONSTANT_DIVISOR and taps.bit_count() == 1
    divisor = taps if constant else None

    if dtype == "float64" and chain > _FLOAT64_CHAIN:
        return CompensatedMean(dtype, dtype, inclusive)
    if is_float(problem.dtype):
        narrow = dtype != "float64" and chain <= _FLOAT32_CHAIN
        return FloatMean(dtype, "float32" if narrow else "float64", inclusive, divisor)
    bound = taps << 8 * problem.dtype.itemsize
    if bound >= 2**52:
        return None
    accumulator = next(name for name in ("int16", "int32", "int64") if bound <= _reach(name))
    quotient = "float32" if bound < 2**23 else "float64"
    return IntegerMean(dtype, accumulator, inclusive, divisor, quotient)


def _reach(signed: str) -> int:
    return 1 << 8 * DTYPES[signed].itemsize - 1


# Each is given a problem and the most steps that one element passes through on its way to a
# result. It returns None where NumPy has to serve.
REDUCERS: dict[str, Callable[[Problem, int], Reducer | None]] = {
    "max": _max,
    "average": _mean,
    "average_inclusive": _mean,
}
