"""The compiled kernels give what the NumPy back end gives."""

import math
import os
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from poolq_shared.arrays.dtypes import DTYPES, SUPPORTED, is_float, output_dtype
from poolq_shared.pooling.plan import Problem
from poolq_shared.pooling.windows import Axis, adaptive_axis, sliding_axis
from poolq_worker.engine.cpu import CpuBackend
from poolq_worker.engine.interface import Operands
from poolq_worker.engine.numpy import NumpyBackend

FENCE = 256


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POOLQ_CACHE_DIR", str(tmp_path))


def slide(size, kernel, stride=None, pad=0, dilation=1, ceil=False):
    return sliding_axis(size, kernel, stride or kernel, dilation, (pad, pad), ceil)


def problem_of(mode, dtype, outer, axes, inner):
    dtype, axes = DTYPES[dtype], (Axis(),) * (3 - len(axes)) + tuple(axes)
    return Problem(mode, dtype, output_dtype(mode, dtype), outer, axes, inner)


def sample(problem, special=False):
    rng, dtype, shape = np.random.default_rng(0), problem.dtype, problem.in_shape
    if dtype.kind == "b":
        return rng.random(shape) < 0.1
    if is_float(dtype):
        x, info = (rng.standard_normal(shape) - 1).astype(dtype), ml_dtypes.finfo(dtype)
        odd = [np.nan, -np.nan, np.inf, -np.inf, -0.0, info.smallest_subnormal]
    else:
        info = np.iinfo(dtype)
        x, odd = rng.integers(info.min, info.max, shape, dtype, endpoint=True), [info.min, info.max]
    if special:
        count = max(2, x.size // 100)
        x.flat[rng.integers(x.size, size=count)] = rng.choice(np.array(odd, dtype), count)
    return x


def pool(backend, problem, x, threads=1):
    """Also holds the back end to the bounds of its output."""
    size = math.prod(problem.out_shape) * problem.out_dtype.itemsize
    memory = np.full(size + 2 * FENCE, 0x5A, np.uint8)
    y = memory[FENCE:-FENCE].view(problem.out_dtype).reshape(problem.out_shape)
    name = backend.run(problem, Operands(x, y), threads)
    assert np.all(memory[:FENCE] == 0x5A)
    assert np.all(memory[-FENCE:] == 0x5A)
    return y, name


def check(problem, x, threads=1):
    x.flags.writeable = False
    actual, name = pool(CpuBackend("always"), problem, x, threads)
    expected, _ = pool(NumpyBackend(), problem, x)
    if not is_float(x.dtype):
        np.testing.assert_array_equal(actual, expected)
        return name
    with np.errstate(invalid="ignore"):
        actual, expected, x64 = (array.astype(np.float64) for array in (actual, expected, x))
    exact = ~np.isfinite(expected) | (problem.mode == "max")
    np.testing.assert_array_equal(actual[exact], expected[exact])
    wide = replace(problem, dtype=x64.dtype, out_dtype=x64.dtype)
    scale, info = pool(NumpyBackend(), wide, np.abs(x64))[0], ml_dtypes.finfo(x.dtype)
    relative = {2: float(info.eps), 4: 1e-5, 8: 1e-12}[x.itemsize]
    error = np.abs(actual[~exact] - expected[~exact])
    assert np.all(error <= relative * scale[~exact] + float(info.smallest_subnormal))
    return name


CASES = {
    "stem": ("shuffle", 3, [slide(23, 3, 2, 1), slide(71, 3, 2, 1)], 1),
    "rgb": ("shuffle", 1, [slide(10, 2), slide(77, 2)], 3),
    "wide overlap": ("bands", 2, [slide(20, 13, 1, 6), slide(20, 13, 1, 6)], 1),
    "many bands": ("bands", 2, [slide(70, 8, 1, 1), slide(150, 4, 1, 3)], 3),
    "banded volume": ("bands", 2, [slide(5, 3, 2, 1), slide(40, 31, 1), slide(9, 2, 1)], 2),
    "wide signal": ("shuffle", 2, [slide(50, 13, 1, 6)], 1),
    "long steps": ("shuffle", 2, [slide(400, 19, 13, 9, ceil=True)], 3),
    "short rows": ("shuffle", 5, [slide(9, 3, 1, 1), slide(7, 3, 1, 1)], 1),
    "dense rgb": ("shuffle", 2, [slide(6, 2, 1), slide(61, 7, 2, 3, ceil=True)], 3),
    "dilated volume": ("shuffle", 2, [slide(8, 2, 2, 1, 2, True)] * 2 + [slide(41, 4, 3, 2, 2)], 2),
    "global": ("spans", 37, [slide(7, 7), slide(7, 7)], 1),
    "adaptive rgb": ("spans", 2, [adaptive_axis(10, 3), adaptive_axis(150, 7)], 3),
    "rgb blocks": ("spans", 2, [slide(40, 19, 19, 9), slide(90, 19, 19, 9)], 3),
    "huge kernel": ("spans.staged", 2, [slide(9, 101, 1, 50), slide(40, 101, 1, 50)], 1),
    "tokens": ("strips", 2, [slide(75, 35, 20, 3, ceil=True)], 131),
    "narrow adaptive": ("spans", 2, [adaptive_axis(10, 3), adaptive_axis(31, 7)], 1),
    "21 channels": ("channels", 2, [slide(10, 3, 2, 1, ceil=True)] * 2, 21),
    "across pixels": ("channels", 2, [slide(6, 3, 1, 1), slide(17, 3, 1, 2, 2)], 21),
    "no whole window": ("channels", 2, [slide(4, 5, 1, 2)], 7),
    "adaptive channels": ("channels", 2, [adaptive_axis(5, 3), adaptive_axis(4, 7)], 150),
    "channel overlap": ("channels.staged", 2, [slide(9, 5, 1, 2), slide(13, 5, 1, 4, 2)], 5),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("mode", "dtype"), [("max", "float32"), ("average", "uint8"), ("average_inclusive", "float16")]
)
def test_every_strategy_matches_numpy(case, mode, dtype):
    strategy, *geometry = CASES[case]
    problem = problem_of(mode, dtype, *geometry)
    for special in (False, True):
        assert check(problem, sample(problem, special)) == f"numba.{strategy}"


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [("max", dtype) for dtype in SUPPORTED]
    + [("average", dtype) for dtype in SUPPORTED if dtype not in ("bool", "int64", "uint64")],
)
def test_every_type_matches_numpy(mode, dtype):
    problem = problem_of(mode, dtype, *CASES["stem"][1:])
    assert check(problem, sample(problem, special=True)) == "numba.shuffle"


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_means_of_64_bit_integers_fall_to_numpy(dtype):
    problem = problem_of("average", dtype, *CASES["rgb"][1:])
    assert check(problem, sample(problem)) == "numpy"


@pytest.mark.parametrize("kernel", [2, 6])
def test_integer_means_round_half_to_even(kernel):
    x = np.repeat(np.array([[0, 1], [1, 2], [-1, -2], [-128, -127], [126, 127]]), kernel // 2, 1)
    problem = problem_of("average", "int8", 5, [slide(kernel, kernel)], 1)
    y, _ = pool(CpuBackend("always"), problem, x.astype(np.int8).reshape(problem.in_shape))
    assert y.ravel().tolist() == [0, 2, -2, -128, 126]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("mode", ["max", "average"])
def test_every_16_bit_float_pools_with_its_neighbour(mode, dtype):
    problem = problem_of(mode, dtype, 1, [slide(2**16, 2, 1)], 1)
    x = np.arange(2**16, dtype=np.uint16).view(problem.dtype).reshape(problem.in_shape)
    actual, expected = (pool(b, problem, x)[0] for b in (CpuBackend("always"), NumpyBackend()))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-14)])
def test_long_sums_do_not_drift(dtype, tolerance):
    problem = problem_of("average", dtype, 2, [slide(2**20, 2**20)], 1)
    x = np.full(problem.in_shape, 0.1, dtype)
    x[1, 0, 0, 5] = np.inf
    y, _ = pool(CpuBackend("always"), problem, x)
    np.testing.assert_allclose(y.ravel(), [0.1, np.inf], rtol=tolerance)


def test_a_mean_that_fits_survives_a_sum_that_does_not():
    problem = problem_of("average", "float32", *CASES["stem"][1:])
    y, _ = pool(CpuBackend("always"), problem, np.full(problem.in_shape, 3e38, np.float32))
    np.testing.assert_allclose(y, 3e38, rtol=1e-6)


@pytest.mark.parametrize(
    ("axes", "inner"),
    [
        ([slide(1_000_003, 3, 2, 1)], 1),
        ([slide(1001, 3, 2, 1)] * 2, 1),
        ([slide(200, 3, 2, 1, ceil=True)] * 2, 21),
        ([slide(50_001, 9, 1, 4)], 21),
        ([slide(400, 5, 1, 2), slide(401, 5, 1, 4, 2)], 5),
    ],
)
def test_threads_split_a_single_item(axes, inner):
    problem = problem_of("max", "float32", 1, axes, inner)
    check(problem, sample(problem), threads=3)


def test_offsets_pass_32_bits():
    problem = problem_of("max", "uint8", 1, [slide(2**32 + 40, 40, 2**29)], 1)
    x = np.zeros(problem.in_shape, np.uint8)  # Untouched pages take no memory.
    x[0, 0, 0, 7 :: 2**29, 0] = range(1, 10)
    y, _ = pool(CpuBackend("always"), problem, x)
    assert y.ravel().tolist() == list(range(1, 10))


def test_kernels_run_on_a_processor_without_extensions():
    tests = "(every_16_bit and average-float16) or (every_strategy and stem)"
    command = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", __file__, "-k", tests]
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
