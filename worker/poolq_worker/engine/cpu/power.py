"""Raises vectors of floats to a constant power, with no call to a scalar library."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from poolq_worker.engine.cpu.values import Value

# Up to here, squaring and multiplying takes fewer steps than a logarithm and an exponential.
_LARGEST_WHOLE = 1024

# The terms after which the series of the logarithm and of the exponential are within an ulp.
_TERMS = {"float32": (5, 8), "float64": (11, 14)}


def power(x: Value, p: float) -> Value:
    """For a positive `p`, and lanes that are not negative. Zero, infinity and NaN are kept."""
    if p == 0.5:
        return x.sqrt()
    if p.is_integer() and p <= _LARGEST_WHOLE:
        return _whole_power(x, int(p))
    exponent, fraction = _log2(x)
    # `high * exponent` is exact, so a large exponent costs the result no digits.
    digits = np.finfo(x.dtype).nmant - 12 - math.frexp(p)[1]
    high = math.ldexp(round(math.ldexp(p, digits)), -digits)
    coarse, fine = exponent * high, exponent * (p - high) + fraction * p
    whole = (coarse + fine).rint()
    return ((x > 0) & x.is_finite()).where(_exp2(whole, (coarse - whole) + fine), x)


def _whole_power(x: Value, p: int) -> Value:
    if p == 1:
        return x
    half = _whole_power(x, p // 2)
    return half * half * x if p % 2 else half * half


def _log2(x: Value) -> tuple[Value, Value]:
    """The logarithm of positive, finite lanes, as a whole number and a rest within a half."""
    info = np.finfo(x.dtype)
    integer, subnormal = f"int{info.bits}", x < float(info.smallest_normal)
    bits = subnormal.where(x * 2.0**info.nmant, x).view(integer)
    exponent = (bits - x.like(math.sqrt(0.5)).view(integer)) >> info.nmant
    mantissa = (bits - (exponent << info.nmant)).view(x.dtype)
    s = (mantissa - 1) / (mantissa + 1)
    series = [2 / math.log(2) / (2 * i + 1) for i in range(_TERMS[x.dtype][0])]
    whole = exponent.to("int32").to(x.dtype) - subnormal.where(x.like(info.nmant), 0)
    return whole, s * _polynomial(s * s, series)


def _exp2(whole: Value, rest: Value) -> Value:
    info = np.finfo(whole.dtype)
    series = [math.log(2) ** i / math.factorial(i) for i in range(_TERMS[whole.dtype][1])]
    # Two normal factors reach every result, from zero through the subnormals to infinity.
    limit = 2 * (info.maxexp - 2)
    whole = (whole < limit).where(whole, limit)
    exponent = (whole > -limit).where(whole, -limit).to("int32").to(f"int{info.bits}")
    result = _polynomial(rest, series)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        result *= ((part + (info.maxexp - 1)) << info.nmant).view(whole.dtype)
    return result


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total
