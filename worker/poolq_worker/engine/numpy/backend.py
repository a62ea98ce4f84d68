"""Runs a problem on NumPy, a slab at a time."""

import math
from dataclasses import replace

import numpy as np

from poolq_shared.arrays.dtypes import DTYPES, Array
from poolq_shared.pooling.plan import Problem
from poolq_worker.engine.interface import Operands
from poolq_worker.engine.numpy import folded, gathered
from poolq_worker.engine.numpy.backward import backward
from poolq_worker.engine.numpy.folded import fold
from poolq_worker.engine.numpy.gathered import gather

# Elements in a slab: its temporaries then stay in the processor's cache.
_SLAB = 2**17

_FOLDED = {
    "max": folded.extreme,
    "min": folded.extreme,
    "sum": folded.total,
    "average": folded.mean,
    "average_inclusive": folded.mean,
}
_GATHERED = {"lp": gathered.power_mean, "gem": gathered.power_mean, "mode": gathered.most_frequent}


class NumpyBackend:
    def run(self, problem: Problem, operands: Operands, threads: int = 1) -> str:
        step = max(1, _SLAB // math.prod(problem.in_shape[1:]))
        with np.errstate(all="ignore"):
            if step >= problem.outer:
                _run_slab(problem, operands)
                return "numpy"
            for at in range(0, problem.outer, step):
                slab = Operands._make(a if a is None else a[at : at + step] for a in operands)
                _run_slab(replace(problem, outer=len(slab.x)), slab)
        return "numpy"


def _run_slab(problem: Problem, operands: Operands) -> None:
    x, y, mask, indices = operands
    if problem.backward:
        y[...] = backward(problem, x, indices)
        return
    if indices is not None:
        _select(problem, x, y.reshape(-1, problem.inner), indices.reshape(-1, problem.inner))
        return
    kept = _kept(problem, x, mask) if problem.leaves_out else None
    if problem.mode in _FOLDED:
        y[...] = _FOLDED[problem.mode](problem, x, kept)
    else:
        for windows in gather(problem):
            real = (
                windows.real[:, None]
                if kept is None
                else windows.real[:, None] & windows.take(kept)
            )
            results = _GATHERED[problem.mode](problem, windows.take(x), real)
            y.reshape(-1, problem.inner)[windows.pixels] = results
    if kept is not None:
        y[~fold(kept, problem.axes, np.logical_or, False, DTYPES["bool"])] = problem.fill


def _kept(problem: Problem, x: Array, mask: Array | None) -> Array:
    kept = np.ones(x.shape, bool)
    if mask is not None:
        kept &= mask.view(np.uint8) != 0
    if problem.skip_nan:
        kept &= x == x
    if problem.nodata is not None:
        kept &= x != np.array(problem.nodata, x.dtype)
    return kept


def _select(problem: Problem, x: Array, y: Array, indices: Array) -> None:
    plane = math.prod(problem.in_shape[1:4])
    for windows in gather(problem):
        values = windows.take(x)
        tap = gathered.first_extreme(problem, values)
        y[windows.pixels] = np.take_along_axis(values, tap[..., None], -1)[..., 0]
        numbers = windows.tap_number if problem.index_mode == "mask" else windows.source % plane
        indices[windows.pixels] = np.take_along_axis(numbers, tap, 1)
