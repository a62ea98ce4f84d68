"""Folds the windows of one axis with a ufunc. A separable mode folds each axis in turn."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.pooling.windows import Axis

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
