"""Every CUDA strategy against the NumPy back end."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from poolq_shared.dtypes import DTYPES, FLOATS, is_float
from poolq_shared.errors import NetworkNotLoaded, ParameterMismatch
from poolq_shared.geometry import Axis, adaptive_axis, sliding_axis
from poolq_shared.problem import Problem
from poolq_worker.engine.backend import Operands
from poolq_worker.engine.cuda import columns, teams
from poolq_worker.engine.cuda.recipe import Program, Target
from poolq_worker.engine.cuda.strategies import choose
from poolq_worker.engine.numpy import NumpyBackend

gpu = pytest.mark.gpu
MODES = ("max", "average", "average_inclusive")
NUMBERS = [name for name in DTYPES if name != "bool"]
POISON, GUARD = 0xA5, 64


def axis(size, kernel, stride=None, pad=0, dilation=1):
    return sliding_axis(size, kernel, stride or kernel, dilation, (pad, pad), False)


def problem_of(mode, dtype, outer, axes, inner=1):
    axes = (*[Axis()] * (3 - len(axes)), *axes)
    return Problem(mode, DTYPES[dtype], DTYPES[dtype], outer, axes, inner)


def random_axis(rng):
    while True:
        size = int(rng.choice([8, 16, 24, rng.integers(1, 30)]))
        kernel, stride, dilation = (int(rng.integers(1, top)) for top in (6, 4, 3))
        pad = tuple(int(side) for side in rng.integers(0, kernel + 1, 2))
        try:
            return sliding_axis(size, kernel, stride, dilation, pad, rng.random() < 0.5)
        except ParameterMismatch:
            continue


def random_input(problem, seed=0):
    """Integers over their whole range; floats with a few NaNs and infinities."""
    rng, shape, dtype = np.random.default_rng(seed), problem.in_shape, problem.dtype
    if dtype.kind == "b":
        return rng.random(shape) < 0.1
    if not is_float(dtype):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    x = rng.standard_normal(shape)
    if math.prod(problem.out_shape) > 100:
        x.flat[rng.integers(0, x.size, 3)] = np.nan, np.inf, -np.inf
    return x.astype(dtype)


def on_gpu(run, problem, x, shift=0):
    """Calls `run` with operands `shift` elements off alignment, between guards of poison."""
    import cupy

    start = GUARD + shift * x.itemsize
    buffers, operands = [], []
    for shape in (problem.in_shape, problem.out_shape):
        buffers.append(cupy.full(start + math.prod(shape) * x.itemsize + GUARD, POISON, np.uint8))
        operands.append(cupy.ndarray(shape, x.dtype, buffers[-1].data + start))
    buffers[0][start:-GUARD].set(x.reshape(-1).view(np.uint8))
    name = run(*operands)
    written = buffers[1].get()
    assert np.all(np.r_[written[:start], written[-GUARD:]] == POISON)
    return name, written[start:-GUARD].view(x.dtype).reshape(problem.out_shape)


def reference(problem, x):
    y = np.empty(problem.out_shape, x.dtype)
    NumpyBackend().run(replace(problem, dtype=x.dtype, out_dtype=x.dtype), Operands(x, y))
    return y


def assert_right(y, problem, x):
    if not is_float(x.dtype):
        np.testing.assert_array_equal(y, reference(problem, x))
        return
    info = ml_dtypes.finfo(x.dtype)
    relative = {2: float(info.eps), 4: 1e-5, 8: 1e-12}[x.itemsize]
    x, y = x.astype(np.float64), y.astype(np.float64)
    expected = reference(problem, x)
    exact = ~np.isfinite(expected) | (problem.mode == "max")
    np.testing.assert_array_equal(y[exact], expected[exact])
    allowed = relative * reference(problem, np.abs(x)) + float(info.smallest_subnormal)
    assert np.all(np.abs(y[~exact] - expected[~exact]) <= allowed[~exact])


def check(strategy, problem, x=None, shift=0, dedicated=False, processors=1):
    """Runs one strategy, and returns its name. Few processors make for large patches."""
    from poolq_worker.engine.cuda.launch import Launch

    x = random_input(problem) if x is None else x
    recipe = strategy.recipe(problem, Target(x.itemsize if shift else 16, processors, dedicated))
    _, y = on_gpu(Launch(recipe, 0), problem, x, shift)
    assert_right(y, problem, x)
    return recipe.name


def check_backend(problem, shift=0):
    from poolq_worker.engine.cuda.backend import CudaBackend

    x = random_input(problem)
    name, y = on_gpu(lambda *xy: CudaBackend().run(problem, Operands(*xy)), problem, x, shift)
    assert_right(y, problem, x)
    return name


@gpu
@pytest.mark.parametrize("strategy", [columns, teams], ids=["columns", "teams"])
@pytest.mark.parametrize("seed", range(48))
def test_random_geometry_matches_numpy(strategy, seed):
    rng = np.random.default_rng(seed)
    axes = [random_axis(rng) for _ in range(rng.integers(1, 4))]
    inner = int(rng.choice([1, 1, 1, 2, 3, 4, 8, 21, 48]))
    outer = 2 + 60_000 // (inner * math.prod(each.size for each in axes))
    problem = problem_of(MODES[seed // 12 % 3], NUMBERS[seed % 12], outer, axes, inner)
    check(strategy, problem, shift=int(rng.random() < 0.25), dedicated=rng.random() < 0.25)


@gpu
@pytest.mark.parametrize(
    ("mode", "dtype", "axes", "inner"),
    [
        ("max", "float32", [axis(20, 13, 1, 6)] * 2, 1),
        ("max", "bool", [axis(32, 3, 2, 1)] * 2, 1),
        ("average", "float32", [axis(45, 31, 1, 15)] * 2, 1),
        ("average", "uint8", [axis(40, 11, 2, 5, dilation=2)] * 2, 3),
        ("max", "float16", [axis(12, 7, 1, 3)] * 3, 8),
    ],
)
def test_wide_windows_match_numpy(mode, dtype, axes, inner):
    check(columns, problem_of(mode, dtype, 40, axes, inner))


@gpu
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("columns", problem_of("max", "float32", 64, [axis(112, 3, 2, 1)] * 2)),
        ("windows", problem_of("average", "int8", 3, [axis(9, 2)] * 2, 21)),
        ("teams", problem_of("average", "float32", 999, [axis(7, 7)] * 2)),
        ("teams", problem_of("max", "bfloat16", 9, [axis(14, 14)] * 2, 320)),
        ("teams", problem_of("average", "uint16", 9, [axis(4000, 200, 120, 40)])),
        ("parts", problem_of("average", "uint64", 2, [axis(300, 300)] * 2, 3)),
        ("parts", problem_of("average", "float16", 2, [axis(512, 512)] * 2)),
        ("parts", problem_of("max", "int8", 1, [axis(90, 41, 30, 9)] * 3)),
    ],
)
def test_backend_chooses_by_problem_at_any_alignment(name, problem, shift):
    assert check_backend(problem, shift) == f"cuda.{name}"


@gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "sizes", [[(100, 7)], [(5, 8), (17, 3)], [(7, 2), (9, 4), (6, 1)], [(100_003, 40_000)]]
)
def test_adaptive_windows_match_numpy(mode, sizes):
    check_backend(problem_of(mode, "int16", 3, [adaptive_axis(*pair) for pair in sizes], 2))


@gpu
@pytest.mark.parametrize("dtype", ["int64", "float32"])
@pytest.mark.parametrize("mode", MODES)
def test_kernel_far_larger_than_the_input_reads_only_the_input(mode, dtype):
    check_backend(problem_of(mode, dtype, 2, [axis(5, 2**28 + 1, 1, 2**27)] * 3))


@gpu
@pytest.mark.parametrize("strategy", [columns, teams], ids=["columns", "teams"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", ["max", "average"])
def test_extreme_floats_survive(mode, dtype, strategy):
    info = ml_dtypes.finfo(DTYPES[dtype])
    large = float(info.max) / (4 if dtype == "float64" else 1)
    values = np.array([5 * float(info.smallest_subnormal), large, -large, -np.inf])
    problem = problem_of(mode, dtype, 4, [axis(8, 2)] * 2)
    check(strategy, problem, values.repeat(64).astype(dtype).reshape(problem.in_shape))


@gpu
def test_bfloat16_mean_rounds_once():
    from poolq_worker.engine.cuda.backend import CudaBackend

    # The mean lies above a tie by less than float32 can hold.
    problem = problem_of("average", "bfloat16", 1, [axis(4, 4)])
    x = np.array([4, 2**-6, 2**-30, 0], DTYPES["bfloat16"]).reshape(problem.in_shape)
    _, y = on_gpu(lambda *xy: CudaBackend().run(problem, Operands(*xy)), problem, x)
    assert float(y.item()) == 1 + 2**-7


@gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_long_sum_does_not_drift(dtype):
    problem = problem_of("average", dtype, 1, [axis(3_000_001, 3_000_001)])
    assert check(teams, problem, np.full(problem.in_shape, 0.1, dtype)) == "cuda.parts"


@gpu
@pytest.mark.parametrize("kernel", [2, 2**12, 2**28])
def test_elements_past_2_to_the_31_are_reached(kernel):
    import cupy

    from poolq_worker.engine.cuda.backend import CudaBackend

    problem = problem_of("max", "uint8", 1, [axis(2**31 + 2**28, kernel)])
    x, y = cupy.ones(problem.in_shape, np.uint8), cupy.zeros(problem.out_shape, np.uint8)
    x.ravel()[-1:] = 7
    CudaBackend().run(problem, Operands(x, y))
    assert int(y.ravel()[-1]) == 7
    assert int(cupy.count_nonzero(y == 1)) == y.size - 1


@gpu
def test_kernel_that_does_not_compile_is_network_not_loaded():
    from poolq_worker.engine.cuda.launch import Launch

    recipe = choose(problem_of("max", "int8", 1, [axis(4, 2)]), Target(16, 1, False))
    with pytest.raises(NetworkNotLoaded, match="did not load"):
        Launch(replace(recipe, program=Program("teams.cu", ())), 0)


@pytest.mark.parametrize("is_global", [False, True])
def test_ragged_shapes_share_few_kernels(is_global):
    programs = set()
    for sizes in np.random.default_rng(0).integers(8, 600, (1000, 2)).tolist():
        axes = [axis(n, n) if is_global else axis(n, 3, 2, 1) for n in sizes]
        programs.add(choose(problem_of("max", "float32", 64, axes), Target(16, 132, False)).program)
    assert len(programs) <= 20
