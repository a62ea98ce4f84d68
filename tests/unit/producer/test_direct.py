"""`poolq.pool` on arrays that lie in files."""

import tracemalloc

import h5py
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import poolq
from poolq_shared.pooling.pooling import Pooling

SHAPE = (96, 1024, 1024)
PLANE = np.random.default_rng(0).integers(0, 2**16, SHAPE[1:], np.uint16)


def mapped(path, dtype="u2", **options):
    return np.lib.format.open_memmap(path / "x.npy", "w+", dtype, SHAPE, **options)


@pytest.mark.parametrize(
    "make",
    [
        mapped,
        lambda path: mapped(path, ">u2"),
        lambda path: h5py.File(path / "x.h5", "w").create_dataset("x", SHAPE, "u2"),
        lambda path: zarr.create_array(path, shape=SHAPE, dtype="u2", chunks=(1, 1024, 512)),
    ],
)
def test_an_array_in_a_file_goes_through_in_bounded_memory(tmp_path, make):
    x, pooling = make(tmp_path), Pooling("max", (4, 4, 4))
    for z in range(0, SHAPE[0], 5):
        x[z] = PLANE
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", "u2", (24, 256, 256))
    poolq.pool(np.asarray(x[:20]), pooling)  # This loads the compiler.
    tracemalloc.start()
    try:
        assert poolq.pool(x, pooling, out=out) is out
        assert tracemalloc.get_traced_memory()[1] < 0.45 * x.nbytes
    finally:
        tracemalloc.stop()
    has_plane = [any(z % 5 == 0 for z in range(at, at + 4)) for at in range(0, SHAPE[0], 4)]
    assert_array_equal(out, np.multiply.outer(has_plane, PLANE.reshape(256, 4, 256, 4).max((1, 3))))


def test_a_large_memory_map_takes_a_mask_and_gives_indices(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "u2", (20, 1024, 1024))
    x[::3] = PLANE
    for pooling, mask in (
        (Pooling("average", (2, 2)), PLANE > 999),
        (Pooling("max", (3, 8, 8), save_index=True), None),
    ):
        assert_array_equal(
            poolq.pool(x, pooling, mask=mask), poolq.pool(np.array(x), pooling, mask=mask)
        )
