"""The table of formats. A file's name picks one for writing, and its bytes for reading."""

import re
from functools import cache
from importlib import import_module
from typing import Any, BinaryIO, NamedTuple, cast

from poolq_shared.config.volume_options import CODECS
from poolq_shared.errors import NetworkNotRead, Unsupported, missing_extra
from poolq_shared.formats.interface import Codec
from poolq_shared.storage.locations import Location


class Format(NamedTuple):
    """What is known of a format before its module, which may be slow to load, is imported."""

    module: str  # In this package. `interface.Codec` lists what it defines.
    title: str
    suffixes: str  # With spaces between them.
    signature: bytes = b""  # A pattern for its first bytes. A format that is a folder has none.
    offsets: tuple[int, ...] = (0,)  # Where the signature may lie.
    picture: bool = False  # It holds one image of 8 or 16 bits.
    has_keys: bool = False  # Whether it may hold several arrays, each with a name.
    codecs: str = ""  # Those that may be asked for, with spaces between them.

    @property
    def is_folder(self) -> bool:
        return not self.signature

    @property
    def code(self) -> Codec:
        return cast(Codec, load(self))


NPY = Format("npy", ".npy", ".npy", rb"\x93NUMPY")
ZARR = Format("zarr", "Zarr", ".zarr .ome.zarr", has_keys=True, codecs=" ".join(CODECS))
PARQUET = Format("parquet", "Parquet", ".parquet", rb"PAR1", has_keys=True)
ARROW = Format("arrow", "Arrow", ".arrow .feather", rb"ARROW1|\xff{4}", has_keys=True)
FORMATS = (
    # It has no signature, but starts with the length of a JSON object, which may look like one.
    Format("safetensors", "safetensors", ".safetensors", rb".{4}\0{4}\{", has_keys=True),
    NPY,
    Format("npz", ".npz", ".npz", rb"PK\x03\x04|PK\x05\x06", has_keys=True),
    Format("png", "PNG", ".png", rb"\x89PNG", picture=True),
    Format("jpeg", "JPEG", ".jpg .jpeg", rb"\xff\xd8\xff", picture=True),
    Format(
        "tiff",
        "TIFF",
        ".tif .tiff .ome.tif .ome.tiff",
        rb"II[*+]\0|MM\0[*+]",
        codecs="zstd gzip none",
    ),
    # It may follow a user block, as it does in MATLAB's files.
    Format(
        "hdf5",
        "HDF5",
        ".h5 .hdf5",
        rb"\x89HDF\r\n\x1a\n",
        (0, *(512 << n for n in range(40))),
        has_keys=True,
        codecs="gzip none",
    ),
    PARQUET,
    ARROW,
    ZARR,
)
_BY_SUFFIX = {suffix: each for each in FORMATS for suffix in each.suffixes.split()}
# TIFF and HDF5 under names that poolq does not write.
_VENDORS = {
    ".btf", ".tf8", ".tf2", ".lsm", ".stk", ".svs", ".ndpi", ".scn", ".qptiff",
    ".nc", ".nc4", ".hdf", ".he5",
}  # fmt: skip
_SIGNATURE_BYTES = 16


def suffix_of(path: Location | str) -> str:
    """The ending in lower case. `.ome.zarr` and `.ome.tif` each count as one."""
    name = path.rpartition("/")[2] if isinstance(path, str) else path.name
    stem, dot, last = name.lower().rpartition(".")
    if not stem or not last:
        return ""
    suffix = dot + last
    return f".ome{suffix}" if stem.endswith(".ome") and f".ome{suffix}" in _BY_SUFFIX else suffix


def is_known(path: Location | str) -> bool:
    return suffix_of(path) in _BY_SUFFIX


def is_vendors(path: Location | str) -> bool:
    return suffix_of(path) in _VENDORS


def is_picture(path: Location | str) -> bool:
    return is_known(path) and format_for(path).picture


def is_zarr(path: Location | str) -> bool:
    return _BY_SUFFIX.get(suffix_of(path)) is ZARR


def is_table(path: Location | str) -> bool:
    return _BY_SUFFIX.get(suffix_of(path)) in (PARQUET, ARROW)


def format_for(path: Location | str) -> Format:
    """The format that a file of this name is written in."""
    if (found := _BY_SUFFIX.get(suffix_of(path))) is None:
        written = ", ".join(suffix for suffix, each in _BY_SUFFIX.items() if each is not ARROW)
        raise Unsupported(f"{path}: poolq writes {written}; use one of these endings")
    return found


def format_of(file: BinaryIO) -> Format:
    """Tells the format from the bytes at the file's position, which it keeps."""
    start, files = file.tell(), [each for each in FORMATS if not each.is_folder]
    try:
        for each in files:
            for offset in each.offsets:
                file.seek(start + offset)
                if not (found := file.read(_SIGNATURE_BYTES)):
                    break
                if re.match(each.signature, found, re.DOTALL):
                    return each
        file.seek(start)
        *titles, last = (each.title for each in files)
        raise NetworkNotRead(
            f"the file is {'not' if file.read(1) else 'empty, not'} {', '.join(titles)} or {last}"
        )
    finally:
        file.seek(start)


@cache
def load(entry: Format) -> Any:
    """A format's module."""
    try:
        return import_module(f"{__package__}.{entry.module}")
    except ModuleNotFoundError as error:
        raise missing_extra(f"{entry.title} files", error.name) from error
