"""Chooses how a problem runs."""

import math

from poolq_shared.problem import Problem
from poolq_worker.engine.cuda import columns, teams
from poolq_worker.engine.cuda.recipe import Recipe, Target

# Below this many taps in all, any kernel ends within the time of a launch, so the one that every
# window shares serves, and nothing new is compiled.
_FEW_TAPS = 2**20


def choose(problem: Problem, target: Target) -> Recipe:
    taps = math.prod(problem.out_shape) * math.prod(axis.kernel for axis in problem.axes)
    if taps >= _FEW_TAPS and columns.fits(problem):
        return columns.recipe(problem, target)
    return teams.recipe(problem, target)
