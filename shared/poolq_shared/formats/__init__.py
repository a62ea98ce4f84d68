"""Reads and writes arrays in files. A format is a module, which is imported on first use."""

from collections.abc import Sequence
from pathlib import Path

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.errors import Unsupported
from poolq_shared.formats.catalog import (
    format_for,
    is_known,
    is_picture,
    is_zarr,
    is_zarr_folder,
    suffix_of,
)
from poolq_shared.formats.metadata import Meaning
from poolq_shared.formats.opening import load, named, open_file, open_path, reading, seekable

__all__ = [
    "check_output",
    "check_pyramid",
    "format_for",
    "is_known",
    "is_picture",
    "is_zarr",
    "is_zarr_folder",
    "load",
    "named",
    "open_file",
    "open_path",
    "reading",
    "seekable",
    "suffix_of",
    "write_as",
]


def check_output(path: Path, shape: Shape, dtypes: Sequence[DType], meaning: Meaning) -> None:
    """Raises unless a file of this name can hold arrays of this shape and these types unchanged."""
    format_for(path).check(suffix_of(path), shape, dtypes, meaning)


def check_pyramid(path: Path, shape: Shape, dtype: DType, meaning: Meaning) -> None:
    if not is_zarr(path):
        raise Unsupported(f"{path}: levels are written as OME-Zarr; end the name with .ome.zarr")
    format_for(path).check(".ome.zarr", shape, [dtype], meaning)


def write_as(draft: Path, path: Path, arrays: Sequence[Array], meaning: Meaning) -> None:
    """Writes an output, and perhaps its indices, at `draft` in the format that `path` implies."""
    format_for(path).write(draft, suffix_of(path), arrays, meaning)
