"""Which module handles a file: by its name when it is written, by its bytes when it is read."""

import functools
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, cast

from poolq_shared.errors import NetworkNotRead, Unsupported
from poolq_shared.formats.interface import Format, Reader, missing_extra

_BY_SUFFIX = {
    ".npy": "npy",
    ".npz": "npz",
    ".png": "png",
    **dict.fromkeys((".jpg", ".jpeg"), "jpeg"),
    **dict.fromkeys((".tif", ".tiff", ".ome.tif", ".ome.tiff"), "tiff"),
    **dict.fromkeys((".h5", ".hdf5"), "hdf5"),
    **dict.fromkeys((".zarr", ".ome.zarr"), "zarr"),
    ".safetensors": "safetensors",
}
_HDF5 = b"\x89HDF\r\n\x1a\n"
_BY_SIGNATURE = {
    b"\x93NUMPY": "npy",
    **dict.fromkeys((b"PK\3\4", b"PK\5\6"), "npz"),
    b"\x89PNG": "png",
    b"\xff\xd8\xff": "jpeg",
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "tiff"),
    _HDF5: "hdf5",
}
# HDF5 may follow a preamble, as it does in MATLAB's files.
_HDF5_OFFSETS = (512, 1024, 2048, 4096)
_TITLES = {"tiff": "TIFF", "hdf5": "HDF5", "zarr": "Zarr"}


def suffix_of(path: Path) -> str:
    """The ending in lower case. `.ome.zarr` and `.ome.tif` each count as one."""
    stem, dot, last = path.name.lower().rpartition(".")
    if not stem or not last:
        return ""
    suffix = dot + last
    return f".ome{suffix}" if stem.endswith(".ome") and f".ome{suffix}" in _BY_SUFFIX else suffix


def is_known(path: Path) -> bool:
    return suffix_of(path) in _BY_SUFFIX


def is_picture(path: Path) -> bool:
    return _BY_SUFFIX.get(suffix_of(path)) in ("png", "jpeg")


def is_zarr(path: Path) -> bool:
    return _BY_SUFFIX.get(suffix_of(path)) == "zarr"


def is_zarr_folder(path: Path) -> bool:
    """Whether this is a Zarr array or group, whatever its name."""
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def format_for(path: Path) -> Format:
    """The format that a file of this name is written in."""
    name = _BY_SUFFIX.get(suffix_of(path))
    if name is None:
        raise Unsupported(f"{path}: poolq writes {', '.join(_BY_SUFFIX)}; use one of these endings")
    return cast(Format, module(name))


def reader_for(file: BinaryIO) -> Reader:
    """Tells the format from the bytes at the file's position, which it keeps."""
    start = file.tell()
    try:
        return cast(Reader, module(_sniff(file, start)))
    finally:
        file.seek(start)


@functools.cache
def module(name: str) -> Any:
    try:
        return import_module(f"{__package__}.{name}")
    except ModuleNotFoundError as error:
        raise missing_extra(f"{_TITLES.get(name, name)} files", error.name) from error


def _sniff(file: BinaryIO, start: int) -> str:
    head = file.read(9)
    # safetensors has no signature: it starts with the length of a JSON object, in eight bytes.
    if head[4:] == b"\0\0\0\0{":
        return "safetensors"
    for signature, name in _BY_SIGNATURE.items():
        if head.startswith(signature):
            return name
    for offset in _HDF5_OFFSETS:
        file.seek(start + offset)
        if file.read(len(_HDF5)) == _HDF5:
            return "hdf5"
    raise NetworkNotRead(
        f"the file is {'not' if head else 'empty, not'} "
        ".npy, .npz, PNG, JPEG, TIFF, HDF5 or safetensors"
    )
