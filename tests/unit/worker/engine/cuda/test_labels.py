"""The CUDA strategies for `mode`, against the NumPy back end."""

import math
from dataclasses import replace

import numpy as np
import pytest

from poolq_shared.arrays.dtypes import INTEGERS
from poolq_worker.engine.cuda import labels
from tests.unit.worker.engine.cuda.harness import (
    axis,
    check,
    check_backend,
    problem_of,
    random_input,
    random_problem,
)

pytestmark = pytest.mark.gpu


def random_labels(problem, count):
    """Zero, and so many others from the type's whole range."""
    values = random_input(problem).ravel()[: count + 1].copy()
    values[0] = 0
    return np.random.default_rng(1).choice(values, problem.in_shape)


@pytest.mark.parametrize("strategy", [labels.votes, labels.census], ids=["votes", "census"])
@pytest.mark.parametrize("seed", range(18))
def test_random_geometry_matches_numpy(strategy, seed):
    rng, dtype = np.random.default_rng(seed), ("bool", *INTEGERS)[seed % 9]
    problem = random_problem(rng, "mode", dtype, adaptive=seed % 4 == 0)
    while strategy is labels.votes and not labels.fits_votes(problem):
        problem = random_problem(rng, "mode", dtype, adaptive=seed % 4 == 0)
    x, mask = random_labels(problem, 4), None
    if seed % 2:
        problem = replace(problem, mask_inner=1, nodata=int(x.flat[0]) if seed > 8 else None)
        mask = rng.random((*x.shape[:4], 1)) < 0.5
    check(strategy, problem, x, mask, dedicated=seed % 5 == 0)


@pytest.mark.parametrize("count", [3, math.inf])
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("votes", problem_of("mode", "uint32", 1, [axis(1026, 2)] * 2)),
        ("votes", problem_of("mode", "uint64", 1, [axis(104, 2)] * 3)),
        ("census", problem_of("mode", "int16", 3, [axis(100, 9, 4, 2)] * 2, 3)),
        ("census", problem_of("mode", "int64", 1500, [axis(40, 40)] * 2)),
        ("census_parts", problem_of("mode", "int32", 2, [axis(700, 700)] * 2)),
        ("census_parts", problem_of("mode", "int8", 1, [axis(70, 41, 30, 9)] * 3, 2)),
    ],
)
def test_few_labels_or_all_distinct_at_any_window_size(name, problem, count):
    x = random_input(problem) if count == math.inf else random_labels(problem, count)
    assert check_backend(problem, x) == f"cuda.{name}"
