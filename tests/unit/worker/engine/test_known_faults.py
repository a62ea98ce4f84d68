"""Faults that other libraries have had: each model-labelled case, then its whole kind."""

import itertools
import json
import math

import ml_dtypes
import numpy as np
import pytest

import poolq
from poolq_shared.pooling.pooling import Pooling
from tests.backends import every_backend
from tests.oracle import assert_matches
from tests.processes import ROOT

CASES = json.loads((ROOT / "tests" / "data" / "pooling.json").read_text())
FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]

pytestmark = every_backend


def numbers(values, shape, dtype):
    return np.array([float(value) for value in values], dtype).reshape(shape)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["fault"][:50])
def test_the_case(pool, case):
    pooling, expected, shape = Pooling(**case["pooling"]), case["expected"], case["shape"]
    x = numbers(case.get("values") or [case["fill"]] * math.prod(shape), shape, case["dtype"])
    if "status" in expected:
        with pytest.raises(poolq.PoolqError) as raised:
            pool(x, pooling)
        assert raised.value.status.name == expected["status"]
        return
    y = pool(x, pooling)
    if pooling.save_index:
        y, indices = y
        assert indices.ravel().tolist() == expected["indices"]
    wanted = numbers(expected["values"], expected["shape"], case["dtype"])
    np.testing.assert_allclose(y, wanted, rtol=1e-6, strict=True)


def test_no_edge_window_is_darkened_or_counts_the_overhang(pool):
    for size, pad in itertools.product(range(3, 12), (0, 1, 2)):
        x = np.full((size, size + 1), 80, np.float32)
        windows = {"kernel": 3, "stride": 2, "pad": pad, "ceil_mode": True}
        assert (pool(x, Pooling("average", **windows)) == 80).all()
        inclusive = Pooling("average_inclusive", **windows)
        assert_matches(pool(x, inclusive), x, inclusive)


def test_dilation_meets_every_leading_pad(pool):
    x = np.random.default_rng(0).permutation(22).astype(np.float32).reshape(2, 11)
    for dilation, before, index_mode in itertools.product((2, 3), range(5), ("image", "mask")):
        windows = {"stride": 1, "dilation": dilation, "pad": [(before, 1)], "layout": "NW"}
        pooling = Pooling("max", 3, **windows, save_index=True, index_mode=index_mode)
        assert_matches(pool(x, pooling), x, pooling)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", ["max", "min", "average", "lp", "gem"])
def test_nan_propagates_from_every_tap(pool, mode, dtype):
    x = np.ones((10, 1, 3, 3), dtype)
    x.reshape(10, 9)[np.arange(9), np.arange(9)] = np.nan
    x[9] = np.nan
    assert np.isnan(pool(x, Pooling(mode, 3)).astype(float)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.uint64])
@pytest.mark.parametrize("mode", ["max", "min"])
def test_a_window_of_the_worst_value_keeps_it_and_indexes_the_input(pool, mode, dtype):
    low, high = (
        (-np.inf, np.inf)
        if dtype(0).dtype.kind == "f"
        else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    x = np.full((5, 6), low if mode == "max" else high, dtype)
    pooling = Pooling(mode, 3, stride=2, pad=1, save_index=True)
    assert_matches(pool(x, pooling), x, pooling)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, 4.5, 10, 60])
def test_powers_ignore_the_sign_and_stay_in_range(pool, p):
    x = np.random.default_rng(1).standard_normal((3, 12)) * [[1], [1e30], [1e-30]]
    for mode in ("lp", "gem"):
        pooling = Pooling(mode, 4, p=p, layout="NW")
        assert_matches(pool(x.astype(np.float32), pooling), x.astype(np.float32), pooling)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", ["CW", "WC"])
def test_a_long_sum_does_not_drift(pool, dtype, layout):
    x = np.full((2, 2_000_003) if layout == "CW" else (2_000_003, 2), 0.1, dtype)
    y = pool(x, Pooling("average", output_size=1, layout=layout))
    tolerance = {np.float32: 1e-5, np.float64: 1e-12}.get(dtype, 0)
    np.testing.assert_allclose(y.astype(float), float(x[0, 0]), rtol=tolerance)


def test_integer_means_are_exact_and_round_half_to_even(pool):
    top = 2**64 - 1
    x = np.array([0, 1, 1, 2, top, top - 1, top - 1, top - 2, top, top], np.uint64)
    assert pool(x, Pooling("average", 2)).tolist() == [0, 2, top - 1, top - 1, top]
    assert pool(np.int8([-128, -127, -1, -2, -1, 0]), Pooling("average", 2)).tolist() == [
        -128,
        -2,
        0,
    ]


def test_the_result_does_not_depend_on_where_the_work_is_cut(pool):
    """Rows of three, so that no slab, vector or block ends on a window's edge."""
    x = np.arange(3 * 400_001, dtype=np.int32).reshape(-1, 3)
    assert np.array_equal(pool(x.ravel(), Pooling("average", 3)), x[:, 1])
    assert np.array_equal(pool(x, Pooling("average", (1, 3))), x[:, 1:2])


def test_mode_invents_no_label(pool):
    x = np.uint64([[2**63 + 1, 7, 5, 5], [2**63 + 1, 7, 9, 0]])
    assert pool(x, Pooling("mode", 2)).tolist() == [[7, 5]]
    assert pool(x, Pooling("mode", 2, nodata=7)).tolist() == [[2**63 + 1, 5]]


@pytest.mark.parametrize("index_mode", ["image", "mask", "tensor"])
@pytest.mark.parametrize("stray", [-1, 11, 40, 2**62])
def test_backward_refuses_an_index_outside_its_window(pool, index_mode, stray):
    pooling = Pooling("max", 2, save_index=True, index_mode=index_mode)
    y, indices = pool(np.ones((1, 2, 4, 4), np.float32), pooling)
    indices[0, 0, 0, 0] = stray
    with pytest.raises(poolq.OutOfBounds, match="outside its window"):
        pool(y, pooling.backward((1, 2, 4, 4)), None, indices)


def test_a_kernel_far_larger_than_the_input_costs_nothing(pool):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert pool(x, Pooling("average", 10**8, ceil_mode=True)).tolist() == [[2.5]]
    assert pool(x, Pooling("max", 10**8, stride=1, pad="same_upper")).tolist() == [[5] * 3] * 2
