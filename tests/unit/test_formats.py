"""Files as people save them give what their arrays give."""

import sys

import h5py
import numpy as np
import pytest
import tifffile

import poolq
from poolq import Pooling
from poolq.intake import Order, check
from poolq_shared import formats

VOLUME = np.random.default_rng(0).integers(0, 2**16, (5, 34, 38), np.uint16)
HALVE = Pooling("average", 2)
BY_DEPTH = Pooling("average", 2, layout="DHW")


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as root:
        for name, array in arrays.items():
            root.create_dataset(f"slide/{name}", data=array, compression="gzip")


SAVERS = {
    "Größe 1.NPY": lambda path: np.save(path.open("wb"), np.asfortranarray(VOLUME).astype(">u2")),
    "x.npz": lambda path: np.savez_compressed(path, only=VOLUME),
    "stack.TIF": lambda path: tifffile.imwrite(path, VOLUME, byteorder=">"),
    "big.tiff": lambda path: tifffile.imwrite(
        path, VOLUME, bigtiff=True, tile=(16, 16), compression="zlib"
    ),
    "imagej.tif": lambda path: tifffile.imwrite(path, VOLUME, imagej=True, truncate=True),
    "x.ome.tif": lambda path: tifffile.imwrite(path, VOLUME, metadata={"axes": "ZYX"}),
    "pages.tif": lambda path: tifffile.imwrite(path, VOLUME, metadata=None),
    "x.h5": lambda path: save_hdf5(path, features=VOLUME.astype(">u2")),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_gives_its_array_and_a_truncated_one_is_not_read(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path)
    np.testing.assert_array_equal(check(Order(path, BY_DEPTH)).inputs.x, VOLUME, strict=True)
    whole = path.read_bytes()
    for kept in (20, 3000, len(whole) // 2):
        path.write_bytes(whole[:kept])
        with pytest.raises(poolq.NetworkNotRead, match=name):
            check(Order(path, BY_DEPTH))


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".tif", ".h5"])
@pytest.mark.parametrize(
    "array", [VOLUME, VOLUME[..., :3] / 7, VOLUME[0] > 999, VOLUME[:3, :1].astype("i8")]
)
def test_what_is_written_reads_back(tmp_path, suffix, array):
    formats.write(tmp_path / f"y{suffix}", [array], overwrite=False)
    np.testing.assert_array_equal(formats.load(tmp_path / f"y{suffix}"), array, strict=True)


def test_a_tiffs_own_axes_decide_and_a_plain_stack_asks(tmp_path):
    for axes, shape in {"ZYX": (2, 17, 19), "TYX": (5, 17, 19)}.items():
        tifffile.imwrite(tmp_path / "x.tif", VOLUME, imagej=True, metadata={"axes": axes})
        assert check(Order(tmp_path / "x.tif", HALVE)).plan.output_shape == shape
    tifffile.imwrite(tmp_path / "x.tif", VOLUME)
    with pytest.raises(poolq.ParameterMismatch, match="CHW, HWC, DHW"):
        check(Order(tmp_path / "x.tif", HALVE))


def test_several_arrays_need_a_key_and_the_error_lists_them(tmp_path):
    save_hdf5(tmp_path / "x.h5", features=VOLUME, coords=VOLUME[0])
    order = Order(tmp_path / "x.h5", BY_DEPTH)
    with pytest.raises(poolq.ParameterMismatch, match="slide/coords, slide/features"):
        check(order)
    with pytest.raises(poolq.NotFound, match="slide/features"):
        check(order._replace(key="feature"))
    assert check(order._replace(key="/slide/features")).shape == VOLUME.shape


def test_hdf5_reaches_into_no_other_file_and_allocates_no_terabytes(tmp_path):
    (tmp_path / "other").write_bytes(bytes(64))
    with h5py.File(tmp_path / "x.h5", "w") as root:
        root.create_dataset("outside", (8, 8), "u1", external=[(str(tmp_path / "other"), 0, 64)])
        root.create_dataset("huge", (2**21, 2**21), "u1", chunks=(64, 64))
    with pytest.raises(poolq.Unsupported, match="other files"):
        check(Order(tmp_path / "x.h5", HALVE, key="outside"))
    with pytest.raises(poolq.OutOfBounds):
        check(Order(tmp_path / "x.h5", HALVE, key="huge"))


def test_a_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "poolq_shared.formats.hdf5", raising=False)
    with pytest.raises(poolq.Unsupported, match=r'pip install ".\[formats\]"'):
        check(Order(VOLUME, BY_DEPTH, tmp_path / "y.h5"))
