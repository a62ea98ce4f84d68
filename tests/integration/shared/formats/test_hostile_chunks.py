"""Chunks that would take far more memory than their array keep to `--memory`, or are refused."""

import zlib

import h5py
import numcodecs
import numpy as np
import psutil
import pytest
import zarr

from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from tests.marks import MAX2
from tests.processes import Fleet

BOMB_BYTES = 20_000**2


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """A worker with 100 MB, whose slot can map no more than 250 MB beyond what it has loaded."""
    with Fleet() as fleet:
        fleet.data = tmp_path_factory.mktemp("hostile")
        worker = fleet.start("--nireq", 1, "--memory", "100MB", "--allow", fleet.data)
        for name in ("a.h5", "a.zarr"):
            fleet.client.submit(np.ones((4, 4)), MAX2, out=fleet.data / name).result(60)
            fleet.client.submit(fleet.data / name, MAX2).result(60)
        (slot,) = worker.children()
        slot.rlimit(psutil.RLIMIT_DATA, (slot.memory_info().data + 250 * 10**6,) * 2)
        yield fleet
        assert slot.is_running()


def outcome_of(fleet, path):
    return next(fleet.client.map([path], Pooling("max", 2)).outcomes(timeout=40))


def blank(path, shape, chunks, **options):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as root:
            root.create_dataset("x", shape, "u1", chunks=chunks, maxshape=(None, None), **options)
    else:
        zarr.create_array(path, shape=shape, dtype="u1", chunks=chunks, **options)
    return path


@pytest.mark.parametrize("suffix", [".h5", ".zarr"])
def test_millions_of_chunks_of_one_element_are_refused_at_once(capped, suffix):
    outcome = outcome_of(capped, blank(capped.data / f"tiny{suffix}", (6000, 6000), (1, 1)))
    assert outcome.status == StatusCode.OUT_OF_BOUNDS
    assert "36,000,000 chunks" in outcome.message


def test_many_tiny_chunks_that_are_really_there_are_read(capped):
    x = np.random.default_rng(0).integers(0, 255, (400, 400), np.uint8)
    with h5py.File(capped.data / "real.h5", "w") as root:
        dataset = root.create_dataset("x", x.shape, x.dtype, chunks=(1, 1))
        for number, row in enumerate(x):
            dataset[number] = row
    output = outcome_of(capped, capped.data / "real.h5").output
    np.testing.assert_array_equal(output, x.reshape(200, 2, 200, 2).max(axis=(1, 3)))


@pytest.mark.parametrize("suffix", [".h5", ".zarr"])
def test_a_chunk_beyond_memory_is_refused_by_its_size(capped, suffix):
    outcome = outcome_of(capped, blank(capped.data / f"wide{suffix}", (8, 8), (40_000, 40_000)))
    assert outcome.status == StatusCode.NOT_ALLOCATED
    assert "chunks takes 1,600,000,000 bytes" in outcome.message


@pytest.mark.parametrize("codec", ["zstd", "blosc", "gzip", "fortran", "hdf5"])
def test_a_chunk_that_inflates_beyond_its_size_is_damaged(capped, codec):
    zeros = np.zeros(BOMB_BYTES, np.uint8)
    if codec == "hdf5":
        path = blank(capped.data / "bomb.h5", (8, 8), (8, 8), compression="gzip")
        with h5py.File(path, "r+") as root:
            root["x"].id.write_direct_chunk((0, 0), zlib.compress(zeros, 1))
    else:
        compressor = numcodecs.get_codec(
            {
                "id": "gzip" if codec == "fortran" else codec,
                **({"level": 1} if codec != "blosc" else {}),
            }
        )
        order = "F" if codec == "fortran" else "C"
        path = blank(
            capped.data / f"{codec}.zarr",
            (8, 8),
            (8, 8),
            zarr_format=2,
            compressors=compressor,
            order=order,
        )
        (path / "0.0").write_bytes(compressor.encode(zeros))
    outcome = outcome_of(capped, path)
    assert (outcome.status, "damaged" in outcome.message) == (StatusCode.NETWORK_NOT_READ, True)
