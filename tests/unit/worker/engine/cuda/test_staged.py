"""The CUDA strategies that work through shared memory, against the NumPy back end."""

from dataclasses import replace

import numpy as np
import pytest

import poolq
from poolq_shared.arrays.dtypes import FLOATS
from poolq_shared.pooling.windows import sliding_axis
from poolq_worker.engine.cuda import columns, runs, slabs, tiles
from poolq_worker.engine.cuda.recipe import Hardware
from poolq_worker.engine.cuda.reshaping import as_forward
from tests.unit.worker.engine.cuda.harness import (
    NUMBERS,
    assert_right,
    axis,
    check,
    check_backend,
    indexed,
    problem_of,
    random_input,
    reference,
)

gpu = pytest.mark.gpu
FOLDS = ("max", "average", "average_inclusive", "min", "sum", "lp", "gem")
SUMS = ("sum", "average_inclusive", "average")


def overlapping_axis(rng, longest, strides=3):
    kernel = int(rng.choice([2, 3, 5, 7, rng.integers(2, 33)]))
    stride = int(rng.integers(1, min(kernel, strides) + 1))
    pad = tuple(int(side) for side in rng.integers(0, kernel, 2))
    size = max(1, kernel - sum(pad)) + int(rng.integers(0, longest))
    return sliding_axis(size, kernel, stride, 1, pad, rng.random() < 0.5)


def leaving_out(rng, problem):
    """The problem with a mask and `nodata`, its input and that mask."""
    x = random_input(problem)
    x[x == -7] = x[rng.random(x.shape) < 0.3] = 7
    return replace(problem, nodata=7, mask_inner=1), x, rng.random(x.shape) < 0.6


@gpu
@pytest.mark.parametrize("seed", range(48))
def test_tiles_match_numpy(seed):
    rng = np.random.default_rng(seed)
    axes = [overlapping_axis(rng, 50), overlapping_axis(rng, rng.choice([4, 40, 400]))]
    problem = problem_of(FOLDS[seed % 7], NUMBERS[seed % 12], 7, axes, p=rng.choice([2, 3, 2.5]))
    assert tiles.fits(problem)
    arguments = leaving_out(rng, problem) if seed % 5 == 0 else (problem,)
    check(tiles.recipe, *arguments, shift=int(rng.random() < 0.25), dedicated=rng.random() < 0.5)


@gpu
@pytest.mark.parametrize("seed", range(60))
def test_slabs_match_numpy(seed):
    rng, arguments = np.random.default_rng(seed), []
    mode, dtype = FOLDS[seed % 7], NUMBERS[seed % 12]
    fields = indexed("image", "int64") if seed % 14 == 0 else {"p": rng.choice([2, 3, 2.5])}
    while not arguments or not slabs.fits(arguments[0], Hardware(16, 1, True)):
        axes = [overlapping_axis(rng, rng.choice([4, 40, 200])) for _ in range(1 + seed % 3)]
        problem = problem_of(mode, dtype, 3, axes, int(rng.choice([1, 3, 21, 64, 70])), **fields)
        taps = np.prod([*problem.out_shape, *(each.kernel for each in axes)], dtype=float)
        if np.prod(problem.in_shape) > 10**6 or taps > 3e7:
            continue
        arguments = [problem]
        if seed % 5 == 0 and seed % 14:
            arguments = [*leaving_out(rng, problem)]
            arguments[0] = replace(arguments[0], mask_inner=problem.inner)
    check(slabs.recipe, *arguments, shift=seed % 4 == 0, dedicated=seed % 2 == 0)


@gpu
@pytest.mark.parametrize("strategy", [columns, tiles, slabs], ids=lambda each: each.__name__[26:])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mode", SUMS)
def test_overlapping_sums_survive_the_largest_and_smallest_numbers(mode, dtype, strategy):
    problem, rng = problem_of(mode, dtype, 6, [axis(40, 5, 1, 2)] * 2), np.random.default_rng(0)
    scales = np.array([3e38, 1e38, 1, 1e-39, 1e-43, 1]).reshape(-1, 1, 1, 1, 1)
    x = rng.uniform(-1, 1, problem.in_shape) * scales
    x[2, 0, 5, 5], x[2, 0, 8, 8], x[2, 0, 30, 30], x[5] = np.inf, -np.inf, np.nan, 3
    check(strategy.recipe, problem, x.astype(dtype), dedicated=True)


@gpu
@pytest.mark.parametrize("seed", range(36))
def test_runs_match_numpy(seed):
    rng = np.random.default_rng(seed)
    h, w = rng.integers(3, 12, 2).tolist()
    axes = [[axis(h, h), axis(w, w)], [axis(3 * h, h), axis(w, w)], [axis(5 * h * w, h * w)]]
    mode, outer = FOLDS[seed % 7], int(rng.integers(1, 400))
    fields = {"max": indexed("image", "int64"), "min": indexed("mask", "uint8")}.get(mode, {})
    problem = problem_of(mode, NUMBERS[seed % 12], outer, axes[rng.integers(3)], p=2.5, **fields)
    assert runs.fits(problem)
    arguments = leaving_out(rng, problem) if seed % 5 == 0 and not fields else (problem,)
    check(runs.recipe, *arguments, shift=int(rng.random() < 0.25), dedicated=rng.random() < 0.5)


@gpu
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("runs", problem_of("average", "float32", 30_001, [axis(7, 7)] * 2)),
        ("runs", problem_of("max", "uint8", 2001, [axis(31, 31)] * 2)),
        ("tiles", problem_of("max", "float32", 99, [axis(21, 13, 1, 6)] * 2)),
        ("tiles", problem_of("average", "float32", 2, [axis(300, 31, 1, 15)] * 2)),
    ],
)
def test_backend_stages_small_planes_and_wide_windows(name, problem, shift):
    assert check_backend(problem, shift=shift) == f"cuda.{name}"


@gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(("mode", "pad"), [("sum", 1), ("average_inclusive", 5), ("average", 0)])
def test_backward_at_stride_one_runs_as_tiles(mode, pad, dtype):
    problem = problem_of(mode, dtype, 40, [axis(35, 7, 1, pad)] * 2, backward=True)
    gradient = np.random.default_rng(0).standard_normal(problem.out_shape).astype(dtype)
    assert check_backend(problem, gradient) == "cuda.tiles"


@pytest.mark.parametrize("seed", range(24))
def test_backward_equals_its_forward_form(seed):
    rng, forward = np.random.default_rng(seed), None
    while forward is None:
        axes = [overlapping_axis(rng, 9, strides=2) for _ in range(rng.integers(1, 3))]
        problem = problem_of(SUMS[seed % 3], rng.choice(FLOATS), 2, axes, backward=True)
        forward = as_forward(problem)
    gradient = rng.standard_normal(problem.out_shape).astype(problem.dtype)
    found = reference(forward, gradient, None, None)
    assert_right(problem, found._replace(x=gradient, y=found.y.astype(problem.dtype)))


@gpu
def test_a_large_host_array_is_uploaded_by_several_threads():
    x = np.random.default_rng(0).integers(0, 999, (12, 2, 1024, 1024), np.int32)
    poolings = [poolq.Pooling("max", 2), poolq.Pooling("min", 3)]
    expected = poolq.pool(x, poolings, device="CPU")
    np.testing.assert_array_equal(poolq.pool(x, poolings[0], device="GPU"), expected[0])
    np.testing.assert_array_equal(poolq.pool(x[:3], poolings, device="GPU")[1], expected[1][:3])


EARNERS = {
    "wide": problem_of("average", "float32", 2, [axis(160, 9, 1, 4)] * 2, 21),
    "deep": problem_of("max", "float32", 1, [axis(40, 7, 1, 3)] * 3, 21),
    "ragged": problem_of("average", "float32", 10, [axis(5605, 3, 1, 1)], 21),
    "one row": problem_of("max", "float32", 1, [axis(1_100_001, 18, 1, 3)]),
    "disjoint": problem_of(
        "average", "float32", 30, [axis(603, 25, 25, 12), axis(26, 25, 25, 12)], 3
    ),
}


@gpu
@pytest.mark.parametrize("name", EARNERS)
def test_a_window_that_keeps_coming_back_earns_slabs(monkeypatch, name):
    monkeypatch.setenv("POOLQ_COMPILE", "always")
    assert check_backend(EARNERS[name]) == "cuda.slabs"


@pytest.mark.parametrize("kilobytes", [64, 100, 228])
def test_a_processor_has_room_for_the_slabs_that_it_is_to_hold(kilobytes):
    target, sizes = Hardware(16, 132, True, kilobytes * 1024), []
    for problem in EARNERS.values():
        assert slabs.suits(problem, target)
        recipe = slabs.recipe(problem, target)
        (step,), resident = recipe.steps, dict(recipe.program.constants)["RESIDENT"]
        asked = target.shared_bytes * step.shared_percent / 100
        assert resident * (step.shared_bytes + 1024) <= asked <= target.shared_bytes
        sizes.append(step.shared_bytes)
    assert max(sizes) > target.shared_bytes / 6
