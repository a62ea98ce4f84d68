"""`sum` and the two averages."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from poolq_shared.arrays.dtypes import DTYPES, NAMES, is_float
from poolq_shared.pooling.plan import Problem
from poolq_worker.engine.cpu.reducers.base import FLOAT32_CHAIN, FLOAT64_CHAIN, Reducer

if TYPE_CHECKING:
    from poolq_worker.engine.cpu.values import State, Value

# Larger powers of two are divided at run time, so that they share one kernel.
_LARGEST_CONSTANT_DIVISOR = 64


@dataclass(frozen=True)
class Sum(Reducer):
    divisor: int | None = None  # A power of two that stands for every window's count.

    @property
    def counts(self) -> bool:
        return self.divisor is None

    def start(self) -> tuple[float, ...]:
        return (0,)

    def load(self, elements: Value) -> State:
        return (self.number(elements).to(self.accumulator),)

    def step(self, a: State, b: State) -> State:
        return (a[0] + b[0],)


@dataclass(frozen=True)
class IntegerSum(Sum):
    @property
    def result(self) -> str:
        return "uint64" if self.dtype.startswith("u") else "int64"

    def finish(self, state: State, count: Value) -> Value:
        return self.stored(state[0])


@dataclass(frozen=True)
class FloatMean(Sum):
    """With a divisor of 1, a sum."""

    def finish(self, state: State, count: Value) -> Value:
        return self.stored(state[0] / (self.divisor or count.to(self.accumulator)))

    def overflowed(self, state: State) -> Value | None:
        if self.accumulator == "float64" or self.dtype == "float16":
            return None
        (total,) = state
        if not total.code.is_x86:
            return ~total.is_finite()
        # x86 makes just this NaN of `inf - inf`. Any other came from the input, and is the answer.
        return (abs(total) >= math.inf) | total.view("uint32").equals(0xFFC0_0000)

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
class IntegerMean(Sum):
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


def sum_for(problem: Problem, chain: int) -> Reducer:
    dtype = NAMES[problem.dtype]
    if is_float(problem.dtype):
        return float_mean(dtype, chain, inclusive=False, divisor=1)
    taps = math.prod(min(axis.kernel, axis.size) for axis in problem.axes)
    return IntegerSum(dtype, _holding(taps << 8 * problem.dtype.itemsize), divisor=1)


def mean_for(problem: Problem, chain: int) -> Reducer | None:
    dtype = NAMES[problem.dtype]
    clipped = any(axis.clipped for axis in problem.axes if not axis.adaptive)
    inclusive = clipped and problem.mode == "average_inclusive"
    taps = math.prod(
        axis.kernel if inclusive else min(axis.kernel, axis.size) for axis in problem.axes
    )
    even = not (clipped or problem.leaves_out or any(axis.adaptive for axis in problem.axes))
    constant = even and 1 < taps <= _LARGEST_CONSTANT_DIVISOR and taps.bit_count() == 1
    divisor = taps if constant else None

    if is_float(problem.dtype):
        return float_mean(dtype, chain, inclusive, divisor)
    bound = taps << 8 * problem.dtype.itemsize
    if bound >= 2**52:
        return None
    quotient = "float32" if bound < 2**23 else "float64"
    return IntegerMean(dtype, _holding(bound), inclusive, divisor, quotient)


def float_mean(dtype: str, chain: int, inclusive: bool, divisor: int | None) -> FloatMean:
    if dtype == "float64" and chain > FLOAT64_CHAIN:
        return CompensatedMean(dtype, dtype, inclusive, divisor)
    narrow = dtype != "float64" and chain <= FLOAT32_CHAIN
    return FloatMean(dtype, "float32" if narrow else "float64", inclusive, divisor)


def _holding(bound: int) -> str:
    """The narrowest signed type for magnitudes below `bound`, or else the one that wraps."""
    fits = (name for name in ("int16", "int32") if bound <= 1 << 8 * DTYPES[name].itemsize - 1)
    return next(fits, "int64")
