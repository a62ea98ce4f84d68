"""What every format shares: boxes, damage, names, open files and round trips."""

import gzip
import io
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy
import tifffile
from numpy.testing import assert_array_equal

from poolq_shared import errors, formats
from poolq_shared.arrays.boxes import cut, slices, whole
from poolq_shared.arrays.dtypes import DTYPES, SUPPORTED
from poolq_shared.formats import catalog
from poolq_shared.formats.metadata import Metadata

VOLUME = np.random.default_rng(0).integers(0, 2**16, (5, 34, 38), np.uint16)


def save_npy(path, array):
    with path.open("wb") as file:
        np.save(file, array)


def save_hdf5(path, array, userblock_size=None, **options):
    with h5py.File(path, "w", userblock_size=userblock_size) as root:
        root.create_dataset("slide/features", data=array, **options)


def tiff(**options):
    return lambda path: tifffile.imwrite(path, VOLUME, **options)


SAVERS = {
    "Größe 1.NPY": lambda path: save_npy(path, np.asfortranarray(VOLUME).astype(">u2")),
    "misnamed.png": lambda path: save_npy(path, VOLUME),
    "stored.npz": lambda path: np.savez(path, odd=np.asfortranarray(VOLUME)),
    "deflated.npz": lambda path: np.savez_compressed(path, only=VOLUME),
    "stack.TIF": tiff(byteorder=">"),
    "big.tiff": tiff(bigtiff=True, tile=(16, 16), compression="zlib"),
    "lzw.tif": tiff(compression="lzw", predictor=True, rowsperstrip=7, byteorder=">"),
    "cubes.tif": tiff(tile=(2, 16, 16), volumetric=True, compression="zstd"),
    "imagej.tif": tiff(imagej=True, truncate=True),
    "x.ome.tif": tiff(metadata={"axes": "ZYX"}),
    "pages.tif": tiff(metadata=None),
    "chunked.h5": lambda path: save_hdf5(path, VOLUME.astype(">u2"), compression="gzip"),
    "plain.h5": lambda path: save_hdf5(path, VOLUME),
    "preamble.mat": lambda path: save_hdf5(path, VOLUME, userblock_size=512),
    "weights.bin": lambda path: safetensors.numpy.save_file({"x": VOLUME}, path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_path_or_an_open_file_gives_any_box(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path)
    assert_array_equal(formats.load(path), VOLUME)
    for opened in (formats.open_path(path), formats.open_file(io.BytesIO(path.read_bytes()))):
        with opened as source:
            assert (source.shape, source.dtype.name) == (VOLUME.shape, "uint16")
            for box in (*cut(whole(VOLUME.shape), (3, 19, 21)), ((2, 2), (0, 34), (1, 5))):
                expected = VOLUME[slices(box)].astype(source.dtype)
                assert_array_equal(source.read(box), expected, strict=True)


@pytest.mark.parametrize("name", SAVERS)
def test_a_truncated_file_is_not_read(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path)
    data = path.read_bytes()
    for kept in (0, 7, 20, 3000, len(data) // 2):
        path.write_bytes(data[:kept])
        with pytest.raises(errors.NetworkNotRead, match=name):
            formats.load(path)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".tif", ".h5", ".zarr", ".safetensors"])
def test_every_dtype_reads_back_unchanged_or_is_refused(tmp_path, suffix):
    for name in SUPPORTED:
        array = (VOLUME[:3, :5, ::13] % 3).astype(DTYPES[name]).transpose(1, 0, 2)
        path, draft, metadata = Path(f"y{suffix.upper()}"), tmp_path / name, Metadata("?HW")
        if name == "bfloat16" and suffix != ".safetensors":
            with pytest.raises(errors.Unsupported, match="bfloat16"):
                formats.check_output(path, array.shape, [array.dtype], metadata)
            continue
        formats.check_output(path, array.shape, [array.dtype], metadata)
        formats.write_as(draft, path, [array], metadata)
        assert_array_equal(formats.load(draft), array, strict=True)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".h5", ".zarr", ".safetensors"])
@pytest.mark.parametrize("shape", [(0, 4), (7,)])
def test_empty_and_flat_arrays_read_back_with_the_usual_permissions(tmp_path, suffix, shape):
    array, path = np.ones(shape, "f4"), tmp_path / f"y{suffix}"
    formats.write_as(path, path, [array], Metadata("CW"[-len(shape) :]))
    assert_array_equal(formats.load(path), array, strict=True)
    (tmp_path / "usual").touch()
    assert path.stat().st_mode & 0o666 == (tmp_path / "usual").stat().st_mode & 0o666


@pytest.mark.parametrize("suffix", [".npz", ".h5", ".zarr", ".safetensors"])
def test_several_arrays_need_a_key_and_the_error_lists_them(tmp_path, suffix):
    path, indices = tmp_path / f"y{suffix}", VOLUME.astype("i8") + 1
    formats.write_as(path, path, [VOLUME, indices], Metadata("DHW"))
    assert_array_equal(formats.load(path, "output"), VOLUME, strict=True)
    assert_array_equal(formats.load(path, "indices"), indices, strict=True)
    with pytest.raises(errors.ParameterMismatch, match=r"--key.*(output, indices|indices, output)"):
        formats.load(path)
    with pytest.raises(errors.NotFound, match=r"'outpt'.*output"):
        formats.load(path, "outpt")


@pytest.mark.parametrize("suffix", [".npy", ".png", ".jpg", ".tif", ".ome.zarr"])
def test_a_format_of_one_array_refuses_indices(suffix):
    with pytest.raises(errors.Unsupported, match="write"):
        formats.check_output(
            Path(f"y{suffix}"), (4, 4), [DTYPES["uint8"], DTYPES["int64"]], Metadata("HW")
        )


def test_a_failed_read_names_the_file_and_the_callers_own_error_passes(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, VOLUME)
    with pytest.raises(FileNotFoundError, match="mine"), formats.open_path(path):
        raise FileNotFoundError("mine")
    with formats.open_path(path) as source:
        os.truncate(path, 500)
        with pytest.raises(errors.NetworkNotRead, match=r"x\.npy: the file is truncated"):
            source.read(whole(source.shape))
    with pytest.raises(errors.NotFound, match=r"gone\.npy"):
        formats.load(tmp_path / "gone.npy")
    with pytest.raises(errors.NetworkNotRead, match="not a Zarr"):
        formats.load(tmp_path)


def read_file(file):
    with formats.open_file(file) as source:
        return source.read(whole(source.shape))


@pytest.mark.parametrize("name", ["misnamed.png", "stored.npz", "plain.h5", "weights.bin"])
def test_an_open_file_may_be_a_pipe_a_gzip_or_partway_through(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path)
    data = path.read_bytes()
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
        assert_array_equal(read_file(cat.stdout), VOLUME)
    path.write_bytes(gzip.compress(data))
    with gzip.open(path) as file:
        assert_array_equal(read_file(file), VOLUME)
    path.write_bytes(b"abc" + data)
    with path.open("rb") as file:
        file.seek(3)
        assert_array_equal(read_file(file), VOLUME)
        assert file.tell() == 3
    with path.open() as text, pytest.raises(errors.ParameterMismatch, match='"rb"'):
        read_file(text)


def test_names_give_suffixes():
    names = ["a.b.OME.Zarr", "a.ome.tif", "a.ome.npy", "ome.zarr", "a.txt", "a"]
    suffixes = [".ome.zarr", ".ome.tif", ".npy", ".zarr", ".txt", ""]
    assert [formats.suffix_of(Path(name)) for name in names] == suffixes
    assert formats.is_picture(Path("a.JPG"))
    with pytest.raises(errors.Unsupported, match=r"\.npy.*\.ome\.zarr"):
        formats.format_for(Path("a.txt"))


@pytest.mark.parametrize(
    ("library", "module", "name"),
    [("h5py", "hdf5", "y.h5"), ("zarr", "zarr", "y.zarr"), ("imagecodecs", "png", "y.png")],
)
def test_a_missing_extra_names_the_install_command(monkeypatch, library, module, name):
    catalog.load(catalog.format_for(Path(name)))
    monkeypatch.setitem(sys.modules, library, None)
    for each in [each for each in vars(formats) if each.startswith(module)]:
        monkeypatch.delitem(sys.modules, f"poolq_shared.formats.{each}")
        monkeypatch.setattr(formats, each, getattr(formats, each))
    monkeypatch.setattr(catalog, "load", catalog.load.__wrapped__)
    with pytest.raises(errors.Unsupported, match=rf'need {library}.*pip install ".\[formats\]"'):
        formats.check_output(Path(name), (4, 4, 3), [VOLUME.dtype], Metadata("HWC"))


def test_importing_the_package_loads_no_formats_library():
    code = "import sys, poolq_shared.formats; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"PIL", "h5py", "imagecodecs", "safetensors", "tifffile", "zarr"} & set(loaded)
