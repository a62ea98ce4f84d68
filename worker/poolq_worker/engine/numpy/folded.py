"""The separable modes, which fold the windows of each axis in turn with a ufunc.

Each takes the input and which of its elements are kept, if not all.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from poolq_shared.arrays.dtypes import DTYPES, Array, DType, is_float
from poolq_shared.pooling.plan import Problem
from poolq_shared.pooling.windows import Axis

_FLOAT64, _INT64 = DTYPES["float64"], DTYPES["int64"]


def extreme(problem: Problem, x: Array, kept: Array | None) -> Array:
    dtype = DTYPES["float32"] if is_float(x.dtype) and x.itemsize == 2 else x.dtype
    lowest, highest = _range(dtype)
    ufunc, start = (np.maximum, lowest) if problem.mode == "max" else (np.minimum, highest)
    x = x.astype(dtype, copy=False)
    return fold(_only(x, kept, start), problem.axes, ufunc, start, dtype)


def total(problem: Problem, x: Array, kept: Array | None) -> Array:
    dtype = _FLOAT64 if is_float(x.dtype) else problem.out_dtype
    return fold(_only(x, kept, 0), problem.axes, np.add, 0, dtype)


def mean(problem: Problem, x: Array, kept: Array | None) -> Array:
    count = divisors(problem)
    if kept is not None:
        count = np.maximum(count - fold(~kept, problem.axes, np.add, 0, _INT64), 1)
        x = _only(x, kept, 0)
    if is_float(x.dtype):
        return np.asarray(fold(x, problem.axes, np.add, 0, _FLOAT64) / count.astype(_FLOAT64))
    if int(count.max()) * 2 ** (8 * x.itemsize) < 2**52:
        # A float64 quotient of such numbers is too close to the true one to round differently.
        return np.asarray(np.rint(fold(x, problem.axes, np.add, 0, _INT64) / count))
    wide = x.astype(np.uint64 if x.dtype.kind == "u" else _INT64, copy=False)
    high, low = (fold(half, problem.axes, np.add, 0, wide.dtype) for half in divmod(wide, 2**32))
    exact = high.astype(object) * 2**32 + low.astype(object)
    quotient, twice_rest = exact // count, exact % count * 2
    rounds_up = (twice_rest > count) | ((twice_rest == count) & (quotient % 2 == 1))
    return np.asarray(quotient + rounds_up)


def divisors(problem: Problem) -> Array:
    """The taps that each window's mean counts, shaped to broadcast over the output."""
    inclusive = problem.mode == "average_inclusive"
    tables = (axis.windows() for axis in problem.axes)
    d, h, w = (table.padded if inclusive else table.count for table in tables)
    # Three padded kernels can pass 2**63 taps.
    kind = object if int(d.max()) * int(h.max()) * int(w.max()) >= 2**62 else _INT64
    return np.asarray(d.astype(kind)[:, None, None, None] * h[:, None, None] * w[:, None])


def _range(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind == "b":
        return False, True
    return (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _only(x: Array, kept: Array | None, neutral: Any) -> Array:
    return x if kept is None else np.where(kept, x, np.array(neutral, x.dtype))


# Longer windows are reduced one by one: NumPy then sums pairwise, so a long sum does not drift.
_MOST_TAPS = 256

Index = slice | Array


def along(position: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to the axis at `position`."""
    return (slice(None),) * position + (index,)


def taps(axis: Axis) -> Iterator[tuple[Index, Index]]:
    """For each tap in order: the windows in which it is an input element, and those elements."""
    if axis.adaptive:
        windows = axis.windows()
        for tap in range(axis.kernel):
            held = np.flatnonzero(windows.count > tap)
            yield held, windows.first[held] + tap
        return
    tap = max(0, -(((axis.out - 1) * axis.stride - axis.before) // axis.dilation))
    while tap < axis.kernel and (offset := tap * axis.dilation - axis.before) < axis.size:
        low = max(0, -(offset // axis.stride))
        high = min(axis.out, -((offset - axis.size) // axis.stride))
        if low < high:
            start = low * axis.stride + offset
            yield slice(low, high), slice(start, start + (high - low) * axis.stride, axis.stride)
            tap += 1
        else:  # Skips to the tap at which the window before `low` reaches the input.
            tap -= ((low - 1) * axis.stride + offset) // axis.dilation


def spans(axis: Axis) -> list[slice]:
    """The input elements of each window."""
    windows = axis.windows()
    return [
        slice(first, first + (count - 1) * axis.dilation + 1, axis.dilation)
        for first, count in zip(windows.first.tolist(), windows.count.tolist(), strict=True)
    ]


def fold(x: Array, axes: tuple[Axis, ...], ufunc: np.ufunc, start: Any, dtype: DType) -> Array:
    """Reduces every window of a five-axis array, in `dtype`. `start` is the ufunc's identity."""
    for position, axis in enumerate(axes, 1):
        if axis.kernel > 1 or axis.out != axis.size:
            x = _fold_axis(x, position, axis, ufunc, start, dtype)
    return x.astype(dtype, copy=False)


def unfold(y: Array, axes: tuple[Axis, ...]) -> Array:
    """The transpose of a sum: adds each window's value to all its input elements."""
    for position, axis in enumerate(axes, 1):
        x = np.zeros((*y.shape[:position], axis.size, *y.shape[position + 1 :]), y.dtype)
        if _has_long_windows(axis):
            for i, span in enumerate(spans(axis)):
                x[along(position, span)] += y[along(position, slice(i, i + 1))]
        else:
            for windows, elements in taps(axis):
                if axis.adaptive:  # Two of its windows can have the same element at one tap.
                    np.add.at(x, along(position, elements), y[along(position, windows)])
                else:
                    x[along(position, elements)] += y[along(position, windows)]
        y = x
    return y


def _has_long_windows(axis: Axis) -> bool:
    return min(axis.kernel, axis.size) > min(_MOST_TAPS, 8 * axis.out)


def _fold_axis(
    x: Array, position: int, axis: Axis, ufunc: np.ufunc, start: Any, dtype: DType
) -> Array:
    y = np.full((*x.shape[:position], axis.out, *x.shape[position + 1 :]), start, dtype)
    if _has_long_windows(axis):
        for i, span in enumerate(spans(axis)):
            y[along(position, i)] = _reduce(x[along(position, span)], position, ufunc, dtype)
        return y
    for windows, elements in taps(axis):
        held = along(position, windows)
        if isinstance(windows, slice):
            ufunc(y[held], x[along(position, elements)], out=y[held], dtype=dtype)
        else:
            y[held] = ufunc(y[held], x[along(position, elements)], dtype=dtype)
    return y


def _reduce(x: Array, position: int, ufunc: np.ufunc, dtype: DType) -> Any:
    """Reduces one axis. NumPy is pairwise only along the last, so other long ones are halved."""
    length = x.shape[position]
    if length <= 4 * _MOST_TAPS or x.strides[position] == min(x.strides):
        return ufunc.reduce(x, axis=position, dtype=dtype)
    halves = np.split(x, [length // 2], axis=position)
    return ufunc(*(_reduce(half, position, ufunc, dtype) for half in halves))
