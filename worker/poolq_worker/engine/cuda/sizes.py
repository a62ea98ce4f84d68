"""Writes a problem's sizes in the form that kernels/geometry.cuh reads."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from poolq_shared.arrays.dtypes import Array
from poolq_shared.pooling.plan import Problem
from poolq_shared.pooling.windows import Axis

WARP = 32
# Half of int32's range, which leaves room for the threads and taps that overshoot the last one.
_NARROW_REACH = 2**30


class Divisor(NamedTuple):
    """A size that a kernel divides by."""

    value: int


class Sizes(NamedTuple):
    argument: Array  # One opaque element, which CuPy passes by value; named fields slow each call.
    constants: dict[str, int | str]


def divide_up(n: int, d: int) -> int:
    return -(-n // d)


def most_inside(axis: Axis) -> int:
    """A bound on the input elements of one window, however far its padding goes."""
    return min(axis.kernel, divide_up(axis.size, axis.dilation))


def pack_along(problem: Problem, widest: int) -> int:
    """The longest pack of a row's pixels that no window's edge cuts, or 0 if pixels cannot pack."""
    w = problem.axes[2]
    if problem.inner > 1 or w.dilation > 1 or w.adaptive:
        return 0
    return math.gcd(widest, w.size, w.kernel, w.before, w.stride if w.out > 1 else 0)


def is_even(problem: Problem, counts_padding: bool) -> bool:
    """Whether every window counts all its taps."""
    if any(axis.adaptive for axis in problem.axes):
        return False
    if not counts_padding:
        return not any(axis.clipped for axis in problem.axes)
    return all(
        (a.out - 1) * a.stride + a.extent <= a.before + a.size + a.after for a in problem.axes
    )


def axis_constants(problem: Problem, **letters: str) -> dict[str, int]:
    """Fields of the axes that a kernel unrolls: `stride="HW"` gives STRIDE_H and STRIDE_W."""
    axes = dict(zip("DHW", problem.axes, strict=True))
    return {
        f"{field.upper()}_{letter}": getattr(axes[letter], field)
        for field, wanted in letters.items()
        for letter in wanted
    }


def index_bits(problem: Problem) -> int:
    return 32 if _reach(problem) < _NARROW_REACH else 64


def write_sizes(problem: Problem, fields: list[int | Divisor], dedicated: bool) -> Sizes:
    """A kernel's `Sizes`: the three axes, `inner`, and then its own `fields`."""
    bits = index_bits(problem)
    every = [field for axis in problem.axes for field in _axis_fields(axis)]
    every += (Divisor(problem.inner), *fields)
    words = [word for field in every for word in _words(field, bits)]
    array = np.array(words, f"uint{bits}").view(f"int{bits}")
    d, h, _ = problem.axes
    rank = 3 if d != Axis() else 2 if h != Axis() else 1
    constants: dict[str, int | str] = {"INDEX": f"int{bits}", "RANK": rank}
    if dedicated:
        constants["SIZES"] = ", ".join(map(str, array.tolist()))
    return Sizes(array.view(f"V{array.nbytes}"), constants)


def _reach(problem: Problem) -> int:
    """The largest number that index arithmetic meets."""
    spans = (a.size + a.before + a.after + a.stride + a.dilation for a in problem.axes[:2])
    w = problem.axes[2]
    row = (w.size + w.before + w.after + w.stride + w.dilation) * problem.inner
    squares = (a.out * max(a.out, a.size * problem.backward) for a in problem.axes if a.adaptive)
    return max(math.prod(problem.in_shape), math.prod(problem.out_shape), row, *spans, *squares)


def _axis_fields(axis: Axis) -> Iterator[int | Divisor]:
    yield from (Divisor(axis.size), Divisor(axis.out), axis.kernel)
    yield from (Divisor(axis.stride), Divisor(axis.dilation))
    yield from (axis.before, axis.after, int(axis.adaptive))


def _words(field: int | Divisor, bits: int) -> tuple[int, ...]:
    if not isinstance(field, Divisor):
        return (field,)
    # Granlund and Montgomery's round-up method, exact for every numerator that an Index holds.
    shift = (field.value - 1).bit_length()
    return field.value, (((1 << shift) - field.value) << bits) // field.value + 1, shift
