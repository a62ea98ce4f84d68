"""`Tensor`: the description of an array that travels, perhaps as float16."""

import math
from typing import Annotated, Literal

import msgspec
import numpy as np

from poolq_shared.arrays.dtypes import DTYPES, NAMES, Array, DType
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.host import shared_memory
from poolq_shared.host.shared_memory import Place
from poolq_shared.limits import MAX_RANK
from poolq_shared.pooling.pooling import Pooling

_Size = Annotated[int, msgspec.Meta(ge=0)]
_DType = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64",
]  # fmt: skip


class Tensor(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Describes an array whose bytes, little-endian and in C order, travel apart."""

    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_RANK)]
    dtype: _DType
    halved: bool = False  # Whether this float16 stands for a float32.
    place: Place | None = None  # If set, its field in Redis is empty, and only says that it exists.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def shared(self) -> Array:
        """The array itself, if it lies in shared memory."""
        assert self.place is not None
        return shared_memory.view(self.place, self.shape, DTYPES[self.dtype])


def tensor_of(shape: tuple[int, ...], dtype: DType, place: Place | None = None) -> Tensor:
    return Tensor(shape, NAMES[dtype], place=place)  # type: ignore[arg-type]


def describe(array: Array) -> Tensor:
    return tensor_of(array.shape, array.dtype)


def may_halve(config: ModelConfig, pooling: Pooling) -> bool:
    """Rounding would turn values into `nodata`, and `nodata` into a value."""
    return config.precision == "preferred_fp16" and pooling.nodata is None


def for_travel(array: Array, halve: bool) -> tuple[Tensor, Array]:
    """An array as it travels, with its description. One that would overflow is left whole."""
    if halve and array.dtype == np.float32:
        try:
            with np.errstate(all="ignore", over="raise"):
                return Tensor(array.shape, "float16", halved=True), array.astype(np.float16)
        except FloatingPointError:
            pass
    return describe(array), array
