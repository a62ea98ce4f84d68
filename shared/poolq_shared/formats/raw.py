"""Boxes of an array whose bytes lie uncompressed in a file."""

import io
import itertools
import math
import mmap
import os
from collections.abc import Iterator
from typing import IO, cast

import numpy as np

from poolq_shared.arrays.boxes import Box, Shape, cut, shape_of, slices, whole
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.errors import NetworkNotRead
from poolq_shared.storage.files import MappableFile
from poolq_shared.storage.paths import write_at
from poolq_shared.storage.remote import RemoteFile

# Up to here a copy costs less than a map, and holds no descriptor open.
_MAX_COPY_BYTES = 4 << 20
# A longer range may not fit in memory, and would evict its own start while it is fetched.
_MAX_POPULATE_BYTES = 1 << 30
# What a writer copies at a time out of an array that may be larger than memory.
_SLAB_BYTES = 32 << 20
# One more read of a file takes as long as this many more bytes.
_READ_COST = 32 << 10
_RUNS_AT_ONCE = 32


def read_box(
    file: IO[bytes],
    offset: int,
    shape: Shape,
    dtype: DType,
    box: Box,
    fortran: bool = False,
    mapped: bool = False,
) -> Array:
    """A copy of a box, or a read-only map of a large one. Either outlives the file."""
    if fortran:
        return read_box(file, offset, shape[::-1], dtype, box[::-1]).T
    size, descriptor = math.prod(shape) * dtype.itemsize, descriptor_of(file)
    if 0 < size <= _MAX_COPY_BYTES and box == whole(shape):  # A batch has thousands of these.
        return np.ndarray(shape, dtype, _fill(file, descriptor, offset, np.empty(size, np.uint8)))
    sizes, strides, start, span = bytes_of_box(offset, shape, dtype, box)
    wanted = math.prod(sizes) * dtype.itemsize
    if not wanted:
        return np.empty(sizes, dtype)
    starts = (
        _starts_of_runs(offset, shape, dtype, box, wanted // _READ_COST)
        if descriptor is not None and span > wanted
        else None
    )
    if starts is not None:  # A map of it would have to be copied anyway.
        out = np.empty(sizes, dtype)
        for position, data in zip(starts, out.reshape(len(starts), -1).view(np.uint8), strict=True):
            _fill(file, descriptor, position, data)
        return out
    mapped = mapped or isinstance(getattr(file, "raw", file), MappableFile)
    if mapped and descriptor is not None and span > _MAX_COPY_BYTES:
        populate = span <= min(2 * wanted, _MAX_POPULATE_BYTES)
        view = np.ndarray(sizes, dtype, _map(descriptor, start, span, populate), 0, strides)
        # Compiled kernels assume aligned elements, which an archive does not promise.
        return view if wanted > _MAX_COPY_BYTES and view.flags.aligned else view.copy()
    out = np.empty(sizes, dtype)
    runs = cut(box, _run_shape(sizes, strides, dtype.itemsize, _READ_COST))
    while some := list(
        itertools.islice(runs, _RUNS_AT_ONCE if isinstance(file, RemoteFile) else 1)
    ):
        wanted_runs, gapped = [], []
        for run in some:
            part, (_, _, start, span) = (
                out[slices(run, box)],
                bytes_of_box(offset, shape, dtype, run),
            )
            data = (
                part.reshape(-1).view(np.uint8) if span == part.nbytes else np.empty(span, np.uint8)
            )
            wanted_runs.append((start, data))
            gapped += [] if span == part.nbytes else [(part, data)]
        if isinstance(file, RemoteFile):
            file.fill((start, data.data) for start, data in wanted_runs)
        else:
            for start, data in wanted_runs:
                _fill(file, descriptor, start, data)
        for part, data in gapped:
            part[...] = np.ndarray(part.shape, dtype, data, 0, strides)
    return out


def _run_shape(sizes: Shape, strides: Shape, itemsize: int, cost: int) -> Shape:
    """The part of a box that one read takes in. It spans a gap that costs less than a read."""
    steps, span, is_dense = [1] * len(sizes), itemsize, True
    for axis in reversed(range(len(sizes))):
        gap = strides[axis] - span if sizes[axis] > 1 else 0
        if gap > cost:
            break
        is_dense = is_dense and not gap
        steps[axis] = (
            sizes[axis] if is_dense else min(sizes[axis], _MAX_COPY_BYTES // strides[axis] or 1)
        )
        if steps[axis] < sizes[axis]:
            break
        span += (sizes[axis] - 1) * strides[axis]
    return tuple(steps)


def write_box(descriptor: int, offset: int, shape: Shape, box: Box, array: Array) -> None:
    """Writes only the box's own bytes. A map would write whole pages, which other hosts share."""
    if array.shape != shape_of(box):
        raise ValueError(f"an array of shape {array.shape} does not fill the box {box}")
    if not array.size:
        return
    starts = _starts_of_runs(offset, shape, array.dtype, box, array.size) or []
    data, length = bytes_of(array), array.nbytes // len(starts)
    for number, position in enumerate(starts):
        write_at(descriptor, data[number * length : (number + 1) * length], position)


def _starts_of_runs(
    offset: int, shape: Shape, dtype: DType, box: Box, most: int
) -> list[int] | None:
    """Where each contiguous part of a box lies in the file. None if there are over `most`."""
    sizes, strides, start, _ = bytes_of_box(offset, shape, dtype, box)
    # The box is contiguous from the last axis that it does not fill.
    split = max((axis for axis, size in enumerate(sizes) if size < shape[axis]), default=0)
    if math.prod(sizes[:split]) > most:
        return None
    starts = np.array([start], np.int64)
    for size, stride in zip(sizes[:split], strides, strict=False):
        starts = np.add.outer(starts, np.arange(size) * stride).ravel()
    return cast(list[int], starts.tolist())


def bytes_of(array: Array) -> memoryview:
    """The array's bytes in C order, whatever its type, and without a copy if they lie so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def slabs(shape: Shape, itemsize: int, unit: Shape | None = None) -> Iterator[Box]:
    """Boxes of a few tens of MB, made of whole `unit`s, that fill an array in C order."""
    steps = list(unit or (1,) * len(shape))
    for axis in reversed(range(len(shape))):
        fitting = max(1, _SLAB_BYTES // (math.prod(steps) * itemsize))
        steps[axis] = max(1, min(shape[axis], steps[axis] * fitting))
        if steps[axis] < shape[axis]:
            break
    return cut(whole(shape), steps)


def descriptor_of(file: IO[bytes]) -> int | None:
    """None unless the descriptor has the file's own bytes, which that of `gzip.open` has not."""
    if isinstance(file, io.FileIO):
        return file.fileno()
    inner = file.raw if isinstance(file, io.BufferedReader | io.BufferedRandom) else file
    return inner.fileno() if isinstance(inner, io.FileIO) else None


def size_of(file: IO[bytes]) -> int:
    position = file.tell()
    size = file.seek(0, os.SEEK_END)
    file.seek(position)
    return size


def bytes_of_box(
    offset: int, shape: Shape, dtype: DType, box: Box
) -> tuple[Shape, Shape, int, int]:
    """A box's shape, its strides, its first byte, and the length from there to its end."""
    strides: Shape = ()
    stride = span = dtype.itemsize
    for size, (start, stop) in zip(shape[::-1], box[::-1], strict=True):
        if not 0 <= start <= stop <= size:
            raise ValueError(f"the box {box} lies outside shape {shape}")
        strides = (stride, *strides)
        offset += start * stride
        span += (stop - start - 1) * stride
        stride *= size
    return shape_of(box), strides, offset, span


def _map(descriptor: int, start: int, length: int, populate: bool) -> memoryview:
    if start + length > os.fstat(descriptor).st_size:
        raise NetworkNotRead("the file is truncated")
    lead = start % mmap.ALLOCATIONGRANULARITY
    flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
    mapped = mmap.mmap(descriptor, lead + length, flags, mmap.PROT_READ, offset=start - lead)
    return memoryview(mapped)[lead:]


def _fill(file: IO[bytes], descriptor: int | None, start: int, buffer: Array) -> Array:
    rest, length = buffer.data, len(buffer)
    if descriptor is None:
        file.seek(start)
    while rest:
        if descriptor is None:
            piece = file.read(min(len(rest), _MAX_COPY_BYTES))
            count = len(piece)
            rest[:count] = piece
        else:
            count = os.preadv(descriptor, [rest], start + length - len(rest))
        if not count:
            raise NetworkNotRead("the file is truncated")
        rest = rest[count:]
    return buffer
