"""What each file format provides."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from poolq_shared.arrays.boxes import Box, Shape, cut, shape_of, slices
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.errors import NetworkNotRead, NotFound, ParameterMismatch, Unsupported
from poolq_shared.formats.metadata import NO_METADATA, AxisScale, Kind, Metadata
from poolq_shared.storage.interface import Tree

# What an output and its indices are called, in a file that holds several arrays.
ARRAY_NAMES = ("output", "indices")
# The most that deflate can shrink anything.
DEFLATE_RATIO = 1032
_CHUNKS_AT_ONCE = 1024


class Source(NamedTuple):
    """An array, known from its header alone."""

    shape: Shape
    dtype: DType
    # Takes memory for the box and a few chunks. The result may be read-only, and in any order.
    read: Callable[[Box], Array]
    metadata: Metadata = NO_METADATA
    # Reading part of such a block costs as much as reading all of it. None: plain C order.
    chunks: Shape | None = None
    chunk_bytes: int = 0  # What one takes when it is decoded, which may exceed the array.
    folder: Tree | None = None  # The Zarr folder that it lies in.
    stored: object = None  # What a `WritableArray` may copy chunks from, as they are.
    lengths: Array | None = None  # For a column of lists: of each row, before it was padded.
    other_files: int = 0  # Those that hold the rest of its image, and are not read.
    positions: tuple[AxisScale, ...] = ()  # Where a plane lies on axes whose scale is unknown: 0.


class ArraySpec(NamedTuple):
    """One array of an output that is filled box by box."""

    shape: Shape
    dtype: DType
    chunks: Shape
    metadata: Metadata
    shards: Shape | None = None


class WritableArray(Protocol):
    """Processes on many hosts may write to it at once, in boxes that share no chunk or shard."""

    def read(self, box: Box) -> Array: ...

    def write(self, box: Box, array: Array) -> None: ...


class ReadOptions(NamedTuple):
    """What is asked of a file's reader."""

    key: str | None
    labels: bool  # Whether a palette's numbers are wanted, and not its colours.
    on_close: Callable[[Callable[[], object]], None]  # Takes what to call before the file closes.
    # For requests of format 1, which were planned for a picture's numbers as they are stored.
    is_literal: bool = False


class Codec(Protocol):
    """The functions of a format's module. A folder has `open_folder` for `open_source`."""

    def open_source(self, file: BinaryIO, options: ReadOptions) -> Source:
        """Reads the header of a seekable file, and opens no other file."""

    def check(self, suffix: str, shape: Shape, dtypes: Sequence[DType], metadata: Metadata) -> None:
        """Raises unless a file can hold arrays of this shape and these types unchanged."""

    def keeps(self, dtype: DType, shape: Shape, metadata: Metadata) -> Collection[Kind]:
        """The kinds of meaning that it would write of this array."""

    def write(
        self,
        path: Path,
        suffix: str,
        arrays: Sequence[Array],
        metadata: Metadata,
        options: VolumeOptions,
    ) -> None:
        """Writes arrays that passed `check`. They may be memory maps larger than memory."""


def decoded_whole(
    shape: Shape, dtype: DType, decode: Callable[[], Array], metadata: Metadata
) -> Source:
    """A source that can only be decoded whole, which it is once, on the first read."""
    once = functools.cache(decode)
    return Source(shape, dtype, lambda box: once()[slices(box)], metadata, shape)


def fitted(chunks: Shape, shape: Shape) -> Shape:
    """A file's chunks as a `Source` states them: no larger than the array, and never empty."""
    return tuple(max(1, min(pair)) for pair in zip(chunks, shape, strict=True))


class NoSuchKey(NotFound):
    names: Collection[str] = ()


def no_such_key(key: str | None, names: Collection[str], holder: str) -> NoSuchKey:
    listed = ", ".join(names) or "no array with a name"
    error = NoSuchKey(f"there is no array called {key!r}; {holder} holds {listed}")
    error.names = names
    return error


def array_names(metadata: Metadata) -> Sequence[str]:
    return metadata.array_names or ARRAY_NAMES


def choose_key(key: str | None, names: Collection[str]) -> str:
    """The name of the array to read, in a file that can hold several."""
    if key is not None and key in names:
        return key
    if key is not None or not names:
        raise no_such_key(key, names, "the file")
    if len(names) > 1:
        raise ParameterMismatch(
            f"the file holds several arrays; set key (--key) to one of {', '.join(names)}"
        )
    return next(iter(names))


def require_bytes(stated: int, present: int, ratio: int = 1) -> None:
    """Refuses a header that states more than the file can hold, when compressed `ratio` to 1."""
    if stated > present * ratio:
        raise NetworkNotRead(
            f"the file is truncated or damaged: its header states {stated:,} bytes, "
            f"and it has {present:,}"
        )


def require_fit(stored: int, decoded: int, chunks: int = 1) -> None:
    """Refuses chunks that are larger than their content, and so would inflate to far more."""
    if stored > chunks * (2 * decoded + 1024):
        raise NetworkNotRead(
            f"the file is damaged: chunks of {decoded:,} bytes are stored in {stored // chunks:,}"
        )


def in_parts(read: Callable[[Box], Array], dtype: DType, chunks: Shape, box: Box) -> Array:
    """Reads a thousand chunks at a time, since libraries spend kilobytes on each one at once."""
    counts = [-(-size // chunk) for size, chunk in zip(shape_of(box), chunks, strict=True)]
    if math.prod(counts) <= _CHUNKS_AT_ONCE:
        return read(box)
    while math.prod(counts) > _CHUNKS_AT_ONCE:
        at = next(at for at, count in enumerate(counts) if count > 1)
        counts[at] = -(-counts[at] // 2)
    out = np.empty(shape_of(box), dtype)
    for part in cut(box, [count * chunk for count, chunk in zip(counts, chunks, strict=True)]):
        out[slices(part, box)] = read(part)
    return out


def refuse_bfloat16(suffix: str, dtype: DType) -> None:
    if dtype.kind == "V":  # No other supported type is foreign to NumPy.
        raise Unsupported(
            f"a {suffix} file cannot name the type bfloat16; "
            "write it to .safetensors, or set dtype (--dtype) to float32"
        )


def pickled() -> Unsupported:
    return Unsupported(
        "it holds pickled objects, which poolq never loads; save plain numbers, or text after "
        "astype(str)"
    )
