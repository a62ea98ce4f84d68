"""Copies windows out whole, for the modes that cannot be folded one axis at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from poolq_shared.arrays.dtypes import Array
from poolq_shared.pooling.problem import Problem

# Elements that are gathered at once, unless one window has more.
_SLAB = 2**18


class Gathered(NamedTuple):
    """Some consecutive output pixels, each with its window's input elements in row-major order.

    Short windows are filled up with repeats of their own elements, which `real` marks false.
    """

    pixels: slice
    source: Array  # [pixel, tap]: the input pixel, counted over the whole problem.
    real: Array  # [pixel, tap]
    tap_number: Array  # [pixel, tap]: the `mask` index.

    def take(self, array: Array) -> Array:
        """The elements of a five-axis array, as [pixel, channel, tap]."""
        taken = array.reshape(-1, array.shape[4])[self.source]
        return np.ascontiguousarray(taken.transpose(0, 2, 1))


def gather(problem: Problem) -> Iterator[Gathered]:
    tables = [axis.windows() for axis in problem.axes]
    longest = [int(table.count.max()) for table in tables]
    total = math.prod(problem.out_shape[:4])
    step = max(1, _SLAB // (math.prod(longest) * problem.inner))
    for start in range(0, total, step):
        pixels = slice(start, min(start + step, total))
        outer, *outs = np.unravel_index(np.arange(start, pixels.stop), problem.out_shape[:4])
        source, real, number = outer[:, None], np.ones((len(outer), 1), bool), 0 * outer[:, None]
        for axis, table, i, length in zip(problem.axes, tables, outs, longest, strict=True):
            count = table.count[i, None]
            tap = np.minimum(np.arange(length), count - 1)
            source = _pairs(np.add, source * axis.size, table.first[i, None] + tap * axis.dilation)
            number = _pairs(np.add, number * table.taps[i, None], table.skipped[i, None] + tap)
            real = _pairs(np.logical_and, real, np.arange(length) < count)
        yield Gathered(pixels, source, real, number)


def _pairs(ufunc: np.ufunc, slow: Array, fast: Array) -> Array:
    combined: Array = ufunc(slow[:, :, None], fast[:, None, :])
    return combined.reshape(len(slow), -1)
