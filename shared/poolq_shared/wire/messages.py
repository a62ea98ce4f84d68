"""What producers and workers store for each other, as MessagePack.

These are stored formats: a later release must read all that an earlier one wrote. A field may be
added with a default; any other change needs a new `FORMAT`.
"""

import math
import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DTYPES, NAMES, Array, DType
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.errors import NetworkNotRead, NotAllocated, OutOfBounds, PoolqError, Unsupported
from poolq_shared.formats.metadata import Meaning
from poolq_shared.limits import MAX_RANK, MAX_REQUEST_BYTES
from poolq_shared.profile import Stage
from poolq_shared.status import StatusCode
from poolq_shared.tiling.blueprint import Blueprint
from poolq_shared.tiling.tiles import Tile

FORMAT = 1

Stamp = tuple[int, int]  # A file's size, and its time of change in nanoseconds.
_Hex = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{1,64}\Z")]
_Size = Annotated[int, msgspec.Meta(ge=0)]
_DType = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64",
]  # fmt: skip


class Place(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A position in shared memory. The pattern keeps it inside a folder of `poolq.local()`."""

    segment: Annotated[str, msgspec.Meta(pattern=r"^poolq-[0-9a-f]{16}/[0-9a-f]{16}\Z")]
    offset: _Size


class Tensor(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Describes an array whose bytes, little-endian and in C order, travel apart."""

    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_RANK)]
    dtype: _DType
    halved: bool = False  # Whether this float16 stands for a float32.
    place: Place | None = None  # If set, its field in Redis is empty, and only says that it exists.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class Row(msgspec.Struct, frozen=True, omit_defaults=True):
    """A job's place in a stacked output."""

    position: int
    id: bytes
    shape: Shape = ()
    joins: str = ""  # For a retry: the recipe of the matrix whose rows it is added to.


class Target(msgspec.Struct, frozen=True, omit_defaults=True):
    """The file that a job's output goes to."""

    path: bytes
    overwrite: bool = False
    by_worker: bool = False  # Otherwise the output travels, and whoever collects it writes it.
    recipe: _Hex = "0"  # A digest of all that the output depends on.
    meaning: Meaning = Meaning()
    row: Row | None = None

    @property
    def file(self) -> Path:
        return _as_path(self.path)


@lru_cache(maxsize=512)
def _as_path(name: bytes) -> Path:
    """Each step of a pack asks for its jobs' files, and pathlib is slow."""
    return Path(os.fsdecode(name))


class Tiling(msgspec.Struct, frozen=True):
    """Makes a job a tiled one. Its tiles are the jobs of another batch."""

    blueprint: Blueprint
    batch: _Hex
    gate: str
    # Whether its producer has recorded the tiles, and its collector assembles them. Otherwise the
    # workers do both.
    fed: bool


class JobSpec(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    index: int
    x: Tensor | None = None  # None: the producer could not read the input.
    mask: Tensor | None = None
    indices: Tensor | None = None
    source: bytes = b""  # The file that the input came from.
    key: str | None = None
    stamp: Stamp | None = None  # If set, the worker reads `source`, and `x` does not travel.
    target: Target | None = None
    output_at: Place | None = None  # Room for the outputs of the first attempt.
    levels: int = 0
    tiling: Tiling | None = None  # If set, nothing travels with the job itself.
    tile: Tile | None = None  # Set if it is a tile, whose arrays then hold only its span.
    whole: Shape = ()  # The shape of the input that it is a tile of.

    def tensors(self) -> list[Tensor]:
        """The inputs that travel, in the order in which they are stored."""
        return [tensor for tensor in self._travelling() if tensor is not None]

    def inputs(self, arrays: Sequence[Array]) -> Inputs:
        """Names the arrays that `tensors` describes."""
        if len(arrays) == 1 and not self.stamp:
            return Inputs(arrays[0])
        rest = iter(arrays)
        return Inputs._make(tensor and next(rest) for tensor in self._travelling())

    def _travelling(self) -> tuple[Tensor | None, ...]:
        return None if self.stamp or self.tiling else self.x, self.mask, self.indices


class Request(msgspec.Struct, forbid_unknown_fields=True):
    """The jobs of one Celery message, which itself holds only the request's id."""

    format: int
    pooling: dict[str, Any]
    config: dict[str, Any]
    jobs: list[JobSpec]


class Result(msgspec.Struct, array_like=True, gc=False):
    index: int
    status: StatusCode
    message: str = ""
    tensors: tuple[Tensor, ...] = ()
    target: Target | None = None
    profile: int | None = None  # A position in its report's `profiles`.
    tile: Tile | None = None
    tiling: Tiling | None = None  # Set if the output is still to be assembled from tiles.


class Report(msgspec.Struct, array_like=True):
    """The results that one step of the ledger records. Its scripts write this form too."""

    results: list[Result]
    profiles: list[list[Stage]] = []


class _Header(msgspec.Struct):
    format: int


encode = msgspec.msgpack.Encoder().encode
_decode_header = msgspec.msgpack.Decoder(_Header).decode
_decode_request = msgspec.msgpack.Decoder(Request).decode
_decode_report = msgspec.msgpack.Decoder(Report).decode


def tensor_of(shape: tuple[int, ...], dtype: DType, place: Place | None = None) -> Tensor:
    return Tensor(shape, NAMES[dtype], place=place)  # type: ignore[arg-type]


def describe(array: Array) -> Tensor:
    return tensor_of(array.shape, array.dtype)


def failure(index: int, error: PoolqError) -> Result:
    return Result(index, error.status, error.message)


def check_format(version: int) -> None:
    if version != FORMAT:
        raise Unsupported(
            f"the record has format version {version}, and this poolq reads {FORMAT}; upgrade it"
        )


def decode_request(data: bytes | None) -> Request:
    if data is None:
        raise NotAllocated("the job's input is gone from Redis; submit it again")
    if len(data) > MAX_REQUEST_BYTES:
        raise OutOfBounds(
            f"the request has {len(data):,} bytes; the limit is {MAX_REQUEST_BYTES:,}"
        )
    try:
        check_format(_decode_header(data).format)
        return _decode_request(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise NetworkNotRead(f"the request cannot be read: {error}") from error


def decode_report(data: bytes) -> Report:
    try:
        return _decode_report(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise NetworkNotRead(f"an outcome in Redis cannot be read: {error}") from error
