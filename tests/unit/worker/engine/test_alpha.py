"""`alpha_channel`, against exact fractions: on each back end, and however it is tiled."""

import dataclasses
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

import poolq
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.tiling.sizing import choose_grid
from tests.backends import every_backend
from tests.oracle import oracle
from tests.unit.worker.engine.test_tiles import in_tiles, on_each_device

CASES = pytest.mark.parametrize(
    ("dtype", "pooling"),
    [
        ("u1", Pooling("average", 3, stride=2, pad=1, layout="HWC")),
        ("u1", Pooling("average", output_size=1, layout="CHW", nodata=200)),
        ("u2", Pooling("average", output_size=(3, 2), layout="CHW")),
        ("u2", Pooling("average_inclusive", 40, pad=7, layout="HWC")),
        ("f4", Pooling("average", output_size=1, layout="HWC")),
        ("f2", Pooling("average_inclusive", 4, pad=1, layout="CHW")),
        ("u1", Pooling("max", 2, layout="HWC")),
        ("f4", Pooling("min", output_size=1, layout="CHW")),
        ("u1", Pooling("mode", 3, layout="HWC")),
    ],
)


def pixels(dtype, layout):
    """Half are clear, and those hide the largest value or NaN."""
    random = np.random.default_rng(0)
    most = np.iinfo(dtype).max if dtype[0] == "u" else 1
    x = (random.random((30, 34, 4)) * most).astype(dtype)
    clear = random.random((30, 34)) < 0.5
    clear[:6, :6] = True
    x[clear] = *[most if dtype[0] == "u" else np.nan] * 3, 0
    return x if layout == "HWC" else x.transpose(2, 0, 1).copy()


def expected_of(x, pooling):
    axis = pooling.layout.index("C")
    alpha = np.broadcast_to(x.take([3], axis), x.shape)
    is_colour = np.expand_dims(np.arange(4) < 3, [at for at in range(3) if at != axis])
    plain = oracle(x, pooling, ~is_colour | (alpha > 0))
    if not pooling.mode.startswith("average"):
        return plain
    weights = np.where(x == pooling.nodata, 0, alpha).astype("f8")
    total = dataclasses.replace(pooling, mode="sum", nodata=None)
    sums, counts = (oracle(each, total) for each in (np.nan_to_num(x) * weights, weights))
    if x.dtype.kind == "u":
        exact = np.vectorize(lambda a, b: round(Fraction(int(a), int(b))) if b else 0)
        return np.where(is_colour, exact(sums, counts), plain)
    with np.errstate(invalid="ignore"):
        return np.where(is_colour, sums / counts, plain)


def check(found, x, pooling):
    assert found.dtype == x.dtype
    tolerance = {"f2": 2e-3, "f4": 1e-5}.get(x.dtype.str[1:], 0)
    assert_allclose(found.astype("f8"), np.asarray(expected_of(x, pooling), "f8"), tolerance)


@every_backend
@CASES
def test_a_colour_counts_by_its_opacity(pool, dtype, pooling):
    x = pixels(dtype, pooling.layout)
    check(pool(x, dataclasses.replace(pooling, alpha_channel=True)), x, pooling)


@on_each_device
@CASES
def test_tiles_and_pieces_of_windows_agree(device, dtype, pooling):
    x, with_alpha = pixels(dtype, pooling.layout), dataclasses.replace(pooling, alpha_channel=True)

    def grid(plan):
        found = choose_grid(plan, plan.output_shape, 2**13)
        assert found.taps or found.steps != plan.output_shape
        return found

    check(in_tiles(device, x, with_alpha, grid), x, pooling)


@every_backend
def test_a_mask_leaves_out_opaque_pixels_too(pool):
    x = np.array([[90, 255], [10, 51], [200, 255]], "u1")
    pooling = Pooling("average", 3, layout="WC", alpha_channel=True)
    assert pool(x, pooling, np.array([[1], [1], [0]])).tolist() == [[77, 153]]


def test_it_needs_an_axis_of_channels():
    with pytest.raises(poolq.ParameterMismatch, match="axis C of 2 or more"):
        poolq.pool(np.ones((4, 4)), Pooling("average", 2, alpha_channel=True))
