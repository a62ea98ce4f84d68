"""The element types that poolq pools, and the type that each mode returns."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from poolq_shared.errors import Unsupported

Array = NDArray[Any]
DType = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOATS = ("float16", "bfloat16", "float32", "float64")

DTYPES: dict[str, DType] = {name: np.dtype(name) for name in ("bool", *INTEGERS, *FLOATS)}
# `dtype.name` takes microseconds, which a pack of small jobs would pay for each of them.
NAMES: dict[DType, str] = {dtype: name for name, dtype in DTYPES.items()}


def native(dtype: Any) -> DType:
    """The supported type that `dtype` names, in this machine's byte order."""
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or found.name not in DTYPES:
        raise Unsupported(
            f"dtype {dtype!s:.80} is not supported; convert it to one of {', '.join(DTYPES)}"
        )
    return DTYPES[found.name]


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def output_dtype(mode: str, dtype: DType) -> DType:
    """The type that `mode` gives for an input of `dtype`."""
    if dtype.kind == "b" and mode not in ("max", "min", "mode"):
        raise Unsupported(f"bool supports max, min and mode, not {mode}; convert it to uint8")
    if is_float(dtype):
        if mode == "mode":
            raise Unsupported(f"mode pooling is for labels: give integers or bool, not {dtype}")
        return dtype
    if mode == "sum":
        return DTYPES["uint64" if dtype.kind == "u" else "int64"]
    return DTYPES["float32"] if mode in ("lp", "gem") else dtype
