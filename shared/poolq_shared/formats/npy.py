"""NumPy's `.npy` files."""

import math
import os
from collections.abc import Sequence
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from poolq_shared.dtypes import Array, DType
from poolq_shared.errors import NetworkNotRead, Unsupported
from poolq_shared.formats.interface import Source


def open_source(file: BinaryIO, key: str | None) -> Source:
    start = file.tell()
    end = file.seek(0, os.SEEK_END)
    file.seek(start)
    return open_member(file, end)


def open_member(file: IO[bytes], end: int) -> Source:
    """Opens an array that starts at the file's position, and must stop by `end`."""
    start = file.tell()
    major, _ = npy.read_magic(file)
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise Unsupported("it holds pickled objects, which poolq never loads; save plain numbers")
    stated, present = math.prod(shape) * dtype.itemsize, end - file.tell()
    if stated > present or min(shape, default=0) < 0:
        raise NetworkNotRead(
            f"the file is truncated: its header states {stated:,} bytes, and it has {present:,}"
        )

    def read() -> Array:
        file.seek(start)
        return npy.read_array(file, allow_pickle=False)

    return Source(shape, dtype, None, read)


def check(suffix: str, shape: tuple[int, ...], dtypes: Sequence[DType], layout: str | None) -> None:
    if len(dtypes) > 1:
        raise Unsupported("a .npy file holds one array; write the output and its indices to .npz")
    if dtypes[0].name == "bfloat16":
        raise Unsupported(
            f"a {suffix} file cannot name the type bfloat16; convert the input to float32"
        )


def write(file: BinaryIO, suffix: str, arrays: Sequence[Array]) -> None:
    np.save(file, arrays[0], allow_pickle=False)
