"""`.npy`, `.npz`, and the raw bytes under them."""

import io
import tracemalloc
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from poolq_shared import errors, formats
from poolq_shared.arrays.boxes import cut, slices, whole
from poolq_shared.arrays.dtypes import DTYPES, SUPPORTED
from poolq_shared.formats import npy, npz, raw
from poolq_shared.formats.interface import ArraySpec
from poolq_shared.formats.metadata import Metadata

VOLUME = np.arange(6 * 20 * 30, dtype="i4").reshape(6, 20, 30)


def peak_of(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("offset", [0, 4100, 3])
def test_copies_maps_and_streams_give_the_same_aligned_boxes(tmp_path, monkeypatch, order, offset):
    monkeypatch.setattr(raw, "_MAX_COPY_BYTES", 200)
    data = bytes(offset) + VOLUME.tobytes(order)
    (tmp_path / "x").write_bytes(data)
    with (tmp_path / "x").open("rb") as real:
        for file in (real, io.BytesIO(data)):
            for steps in (VOLUME.shape, (4, 20, 30), (4, 7, 11), (6, 1, 4), (1, 3, 30)):
                for box in cut(whole(VOLUME.shape), steps):
                    got = raw.read_box(file, offset, VOLUME.shape, VOLUME.dtype, box, order == "F")
                    assert got.flags.aligned
                    assert np.array_equal(got, VOLUME[slices(box)])


def test_a_huge_writable_array_is_sparse_and_is_read_and_copied_without_memory(tmp_path):
    shape, path = (1024, 2048, 2048), tmp_path / "draft"
    npy.create(path, ArraySpec(shape, DTYPES["uint16"], shape, Metadata()))
    with path.open("r+b") as file:
        writable = npy.open_writable(file)
        writable.write(((1023, 1024), (2046, 2048), (5, 7)), np.uint16([[[1, 2], [3, 4]]]))
        mapped, peak = peak_of(lambda: writable.read(whole(shape)))
    assert mapped[-1, -2:, 4:7].tolist() == [[0, 1, 2], [0, 3, 4]]
    assert not mapped.flags.writeable
    assert path.stat().st_blocks * 512 < 2**20
    for name in ("y.npy", "y.npz"):
        y = tmp_path / name
        peak += peak_of(lambda y=y: formats.write_as(y, y, [mapped[-2:]], Metadata()))[1]
        assert formats.load(y)[-1, -1, 6] == 4
    assert peak < 2**20


@pytest.mark.parametrize("name", SUPPORTED)
def test_a_writable_array_is_filled_box_by_box(tmp_path, name):
    array, path = (VOLUME % 7).astype(DTYPES[name]), tmp_path / "draft"
    for steps in ((4, 7, 11), (4, 7, 30), (4, 20, 30)):
        npy.create(path, ArraySpec(array.shape, array.dtype, steps, Metadata()))
        with path.open("r+b") as file:
            writable = npy.open_writable(file)
            for box in cut(whole(array.shape), steps):
                writable.write(box, array[slices(box)])
            assert_array_equal(writable.read(whole(array.shape)), array, strict=True)
        assert np.load(path).tobytes() == array.tobytes()


def test_fortran_order_shows_in_the_chunks(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(VOLUME))
    with formats.open_path(tmp_path / "x.npy") as source:
        assert source.chunks == (6, 20, 1)


def test_a_header_that_claims_terabytes_is_refused(tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**21, 2**21)}
        np.lib.format.write_array_header_1_0(file, header)
    for name, compression in {"a.npz": zipfile.ZIP_STORED, "b.npz": zipfile.ZIP_DEFLATED}.items():
        with zipfile.ZipFile(tmp_path / name, "w", compression) as archive:
            archive.write(tmp_path / "x.npy", "x.npy")
            archive.filelist[0].file_size = 2**45
    for name in ("x.npy", "a.npz", "b.npz"):
        with pytest.raises(errors.NetworkNotRead, match="its header states"):
            formats.open_path(tmp_path / name).__enter__()


def test_pickled_objects_are_never_loaded(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}]))
    with pytest.raises(errors.Unsupported, match="pickled"):
        formats.load(tmp_path / "x.npy")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_changed_byte_in_an_archive_is_noticed(tmp_path, save):
    save(tmp_path / "x.npz", x=VOLUME)
    data = bytearray((tmp_path / "x.npz").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "x.npz").write_bytes(data)
    with pytest.raises(errors.NetworkNotRead):
        formats.load(tmp_path / "x.npz")


def test_a_large_compressed_member_takes_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "_MAX_INFLATED_BYTES", 2**20)
    np.savez_compressed(tmp_path / "x.npz", x=np.eye(2048, dtype="i4"))
    with formats.open_path(tmp_path / "x.npz") as source:
        corner, peak = peak_of(lambda: source.read(((2046, 2048), (2046, 2048))))
    assert corner.tolist() == [[1, 0], [0, 1]]
    assert peak < 2**21
