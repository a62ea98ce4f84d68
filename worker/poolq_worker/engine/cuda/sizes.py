"""Writes a problem's sizes in the form that kernels/geometry.cuh reads."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from poolq_shared.dtypes import Array
from poolq_shared.geometry import Axis
from poolq_shared.problem import Problem

# Half of int32's range, which leaves room for the threads and taps that overshoot the last one.
_NARROW_REACH = 2**30


class Divisor(NamedTuple):
    """A size that a kernel divides by."""

    value: int


class Sizes(NamedTuple):
    argument: Array  # One opaque element, which CuPy passes by value; named fields slow each call.
    constants: dict[str, str]


def divide_up(n: int, d: int) -> int:
    return -(-n // d)


def most_inside(axis: Axis) -> int:
    """A bound on the input elements of one window, however far its padding goes."""
    return min(axis.kernel, divide_up(axis.size, axis.dilation))


def write_sizes(problem: Problem, fields: list[int | Divisor], dedicated: bool) -> Sizes:
    """A kernel's `Sizes`: the three axes, `inner`, and then its own `fields`."""
    bits = 32 if _reach(problem) < _NARROW_REACH else 64
    every = [field for axis in problem.axes for field in _axis_fields(axis)]
    words = [word for field in (*every, problem.inner, *fields) for word in _words(field, bits)]
    array = np.array(words, f"uint{bits}").view(f"int{bits}")
    constants = {"INDEX": f"int{bits}"}
    if dedicated:
        constants["SIZES"] = ", ".join(map(str, array.tolist()))
    return Sizes(array.view(f"V{array.nbytes}"), constants)


def _reach(problem: Problem) -> int:
    """The largest number that index arithmetic meets."""
    spans = (a.size + a.before + a.after + a.stride + a.dilation for a in problem.axes[:2])
    w = problem.axes[2]
    row = (w.size + w.before + w.after + w.stride + w.dilation) * problem.inner
    squares = (axis.out**2 for axis in problem.axes if axis.adaptive)
    return max(math.prod(problem.in_shape), math.prod(problem.out_shape), row, *spans, *squares)


def _axis_fields(axis: Axis) -> Iterator[int | Divisor]:
    yield from (axis.size, Divisor(axis.out), axis.kernel, axis.stride, Divisor(axis.dilation))
    yield from (axis.before, axis.after, int(axis.adaptive))


def _words(field: int | Divisor, bits: int) -> tuple[int, ...]:
    if not isinstance(field, Divisor):
        return (field,)
    # Granlund and Montgomery's round-up method, exact for every numerator that an Index holds.
    shift = (field.value - 1).bit_length()
    return field.value, (((1 << shift) - field.value) << bits) // field.value + 1, shift
