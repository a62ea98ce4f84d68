"""The modes that see each window whole, as the last axis of `values` and `kept`."""

import numpy as np

from poolq_shared.arrays.dtypes import Array, is_float
from poolq_shared.pooling.problem import Problem

_GEM_FLOOR = 1e-6


def power_mean(problem: Problem, values: Array, kept: Array) -> Array:
    """lp and gem. Scaling by the window's largest element keeps a high power in range."""
    p, values = problem.p, values.astype(np.float64)
    values = np.abs(values) if problem.mode == "lp" else np.maximum(values, _GEM_FLOOR)
    values = np.where(kept, values, 0)
    largest = values.max(axis=-1, keepdims=True)
    # Under a low power, a quotient that underflows would still have counted.
    scale = np.where((largest > 0) & np.isfinite(largest) & (p >= 0.5), largest, 1)
    powers = ((values / scale) ** p).sum(axis=-1)
    if problem.mode == "gem":
        powers /= kept.sum(axis=-1)
    return np.asarray(scale[..., 0] * powers ** (1 / p))


def most_frequent(problem: Problem, values: Array, kept: Array) -> Array:
    order = values.argsort(axis=-1)
    values = np.take_along_axis(values, order, -1)
    kept = np.take_along_axis(np.broadcast_to(kept, values.shape), order, -1)
    seen = kept.cumsum(axis=-1)
    starts_run = np.ones(values.shape, bool)
    starts_run[..., 1:] = values[..., 1:] != values[..., :-1]
    before_run = np.maximum.accumulate(np.where(starts_run, seen - kept, 0), axis=-1)
    # The first to reach the highest tally is the smallest of the most frequent.
    winner = (seen - before_run).argmax(axis=-1, keepdims=True)
    return np.take_along_axis(values, winner, -1)[..., 0]


def first_extreme(problem: Problem, values: Array) -> Array:
    """The tap of the first extreme or first NaN. A repeat never wins: its original is earlier."""
    if is_float(values.dtype) and values.itemsize == 2:
        values = values.astype(np.float32)
    return np.asarray(values.argmax(axis=-1) if problem.mode == "max" else values.argmin(axis=-1))
