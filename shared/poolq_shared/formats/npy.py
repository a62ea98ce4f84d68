"""NumPy's `.npy` files, which also stage the outputs of other formats while they are filled."""

import functools
import io
import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from stat import S_ISREG
from typing import IO, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from poolq_shared.arrays.boxes import Box, Shape, slices
from poolq_shared.arrays.dtypes import DTYPES, Array, DType
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.errors import NetworkNotRead, Unsupported
from poolq_shared.formats import raw
from poolq_shared.formats.interface import (
    ArraySpec,
    ReadOptions,
    Source,
    WritableArray,
    pickled,
    refuse_bfloat16,
    require_bytes,
)
from poolq_shared.formats.metadata import NO_METADATA, Kind, Metadata

# NumPy's own limit, checked here before that much is read.
_MAX_HEADER_BYTES = 10_000
# NumPy takes longer over a header than over 100 KB of data, and a batch has few distinct ones.
_CACHED_HEADERS = 1024
_USUAL_MAGIC, _USUAL_HEADER_BYTES = npy.magic(1, 0), 256


def open_source(file: BinaryIO, options: ReadOptions) -> Source:
    return open_member(file, raw.size_of(file))


def open_member(file: IO[bytes], end: int) -> Source:
    """Opens an array that starts at the file's position, and must stop by `end`."""
    header = _read_header(file)
    return _source(file, file.tell(), end, *header)


def open_quickly(file: io.FileIO) -> Source | None:
    """Opens the usual `.npy` in two system calls. None for any other file."""
    status = os.fstat(file.fileno())
    head = os.pread(file.fileno(), _USUAL_HEADER_BYTES, 0) if S_ISREG(status.st_mode) else b""
    if not (offset := _usual_offset(head)):
        return None
    return _source(file, offset, status.st_size, *_parse(1, head[len(_USUAL_MAGIC) : offset]))


def array_in(data: bytes) -> Array | None:
    """A view of the usual `.npy`, in C order. None for any other file, or a damaged one."""
    if not (offset := _usual_offset(data)):
        return None
    try:
        shape, fortran, dtype = _parse(1, data[len(_USUAL_MAGIC) : offset])
        return (
            None if fortran or offset % dtype.alignment else np.ndarray(shape, dtype, data, offset)
        )
    except Exception:  # Opening it names the fault.
        return None


def _usual_offset(head: bytes) -> int:
    """Where its values start. 0 unless it has the usual magic, and its whole header."""
    if len(head) < 10 or not head.startswith(_USUAL_MAGIC):
        return 0
    offset = 10 + head[8] + (head[9] << 8)
    return offset if offset <= len(head) else 0


def _source(
    file: IO[bytes], offset: int, end: int, shape: Shape, fortran: bool, dtype: DType
) -> Source:
    require_bytes(math.prod(shape) * dtype.itemsize, end - offset)
    read = functools.partial(raw.read_box, file, offset, shape, dtype, fortran=fortran)
    return Source(shape, dtype, read, NO_METADATA, (*shape[:-1], 1) if fortran else None)


def check(suffix: str, shape: Shape, dtypes: Sequence[DType], metadata: Metadata) -> None:
    if len(dtypes) > 1:
        raise Unsupported("a .npy file holds one array; write the output and its indices to .npz")
    refuse_bfloat16(suffix, dtypes[0])


def keeps(dtype: DType, shape: Shape, metadata: Metadata) -> Collection[Kind]:
    return ()


def write(
    path: Path, suffix: str, arrays: Sequence[Array], metadata: Metadata, options: VolumeOptions
) -> None:
    with path.open("wb") as file:
        write_member(file, arrays[0])


def write_member(file: IO[bytes], array: Array) -> None:
    file.write(header_of(array.shape, array.dtype))
    if array.flags.c_contiguous and isinstance(file, io.BufferedWriter):  # It copies nothing.
        file.write(raw.bytes_of(array))
        return
    for box in raw.slabs(array.shape, array.itemsize):
        file.write(raw.bytes_of(array[slices(box)]))


def create(path: Path, spec: ArraySpec) -> None:
    """Makes a file of zeros, which takes no room on disk until it is written to."""
    with path.open("wb") as file:
        length = file.write(header_of(spec.shape, spec.dtype))
        file.truncate(length + math.prod(spec.shape) * spec.dtype.itemsize)


def open_writable(file: BinaryIO) -> WritableArray:
    """Opens a file that `create` made. The array lasts as long as the file is open."""
    file.seek(0)
    shape, _, dtype = _read_header(file)
    # A header can say of bfloat16 only that it is two opaque bytes.
    return _Writable(file, file.tell(), shape, DTYPES["bfloat16"] if dtype.kind == "V" else dtype)


class _Writable(NamedTuple):
    file: BinaryIO
    offset: int
    shape: Shape
    dtype: DType

    def read(self, box: Box) -> Array:
        return raw.read_box(self.file, self.offset, self.shape, self.dtype, box, mapped=True)

    def write(self, box: Box, array: Array) -> None:
        array = array.astype(self.dtype, casting="safe", copy=False)
        raw.write_box(self.file.fileno(), self.offset, self.shape, box, array)


def _read_header(file: IO[bytes]) -> tuple[Shape, bool, DType]:
    magic = file.read(npy.MAGIC_LEN)
    if not magic.startswith(npy.MAGIC_PREFIX):
        raise NetworkNotRead("it is not a NumPy array")
    counter = file.read(2 if magic[-2] == 1 else 4)
    length = int.from_bytes(counter, "little")
    if length > _MAX_HEADER_BYTES:
        raise NetworkNotRead(f"the file is damaged: it states a header of {length:,} bytes")
    text = file.read(length)
    if not text or len(text) < length:
        raise NetworkNotRead("the file is truncated inside its header")
    return _parse(magic[-2], counter + text)


@functools.lru_cache(_CACHED_HEADERS)
def _parse(version: int, header: bytes) -> tuple[Shape, bool, DType]:
    parse = npy.read_array_header_1_0 if version == 1 else npy.read_array_header_2_0
    shape, fortran, dtype = parse(io.BytesIO(header))
    if dtype.hasobject:
        raise pickled()
    if min(shape, default=0) < 0:
        raise NetworkNotRead(f"the file is damaged: its header states shape {shape}")
    return shape, fortran and len(shape) > 1 and 0 not in shape, dtype


@functools.lru_cache(_CACHED_HEADERS)
def header_of(shape: Shape, dtype: DType) -> bytes:
    buffer = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": tuple(map(int, shape))}
    npy.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()
