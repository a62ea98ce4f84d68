"""Runs a problem on NumPy, a slab at a time."""

import math
from dataclasses import replace

import numpy as np

from poolq_shared.problem import Problem
from poolq_worker.engine.backend import Operands
from poolq_worker.engine.numpy.reducers import REDUCERS

# Elements in a slab: its temporaries then stay in the processor's cache.
_SLAB = 2**17


class NumpyBackend:
    def run(self, problem: Problem, operands: Operands, threads: int = 1) -> str:
        step = max(1, _SLAB // math.prod(problem.in_shape[1:]))
        with np.errstate(all="ignore"):
            for start in range(0, problem.outer, step):
                x, y = (array[start : start + step] for array in operands)
                y[...] = REDUCERS[problem.mode](replace(problem, outer=len(x)), x)
        return "numpy"
