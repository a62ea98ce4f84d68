"""Gradients, summed in float64."""

import math

import numpy as np

from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import OutOfBounds
from poolq_shared.pooling.plan import Problem
from poolq_worker.engine.interface import STRAY_INDEX
from poolq_worker.engine.numpy.folded import divisors, unfold


def backward(problem: Problem, gradient: Array, indices: Array | None) -> Array:
    gradient = gradient.astype(np.float64)
    if indices is not None:
        sums = np.bincount(
            _sources(problem, indices).ravel(), gradient.ravel(), math.prod(problem.in_shape)
        )
        return sums.reshape(problem.in_shape)
    if problem.mode != "sum":
        gradient /= divisors(problem).astype(np.float64)
    return unfold(gradient, problem.axes)


def _sources(problem: Problem, indices: Array) -> Array:
    """The flat position in the input that each index names."""
    rest = indices.astype(np.int64)  # A uint64 that wraps becomes negative, and so is refused.
    inside = rest >= 0
    source: Array = np.arange(problem.inner)
    pitch = problem.inner
    for behind, axis in enumerate(reversed(problem.axes), 1):
        table, shape = axis.windows(), (-1, *[1] * behind)
        first = table.first.reshape(shape)
        if problem.index_mode == "mask":
            rest, tap = divmod(rest, table.taps.reshape(shape))
            tap -= table.skipped.reshape(shape)
        else:
            rest, position = divmod(rest, axis.size)
            tap, between = divmod(position - first, axis.dilation)
            inside &= between == 0
        inside &= (tap >= 0) & (tap < table.count.reshape(shape))
        source = source + (first + tap * axis.dilation) * pitch
        pitch *= axis.size
    if not inside.all() or rest.any():
        raise OutOfBounds(STRAY_INDEX)
    return np.asarray(source + np.arange(problem.outer).reshape(-1, 1, 1, 1, 1) * pitch)
