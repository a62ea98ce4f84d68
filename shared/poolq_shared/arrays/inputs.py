"""Turns what users pass as a tensor into a NumPy array."""

import sys
from typing import Any, NamedTuple

import numpy as np

from poolq_shared.arrays.dtypes import DTYPES, Array
from poolq_shared.errors import ParameterMismatch, Unsupported


class Inputs(NamedTuple):
    """The arrays of one job."""

    x: Any
    mask: Any = None
    indices: Any = None


def host_inputs(x: Any, mask: Any = None, indices: Any = None) -> Inputs:
    return Inputs(
        as_host_array(x),
        None if mask is None else as_host_array(mask, "mask"),
        None if indices is None else as_host_array(indices, "indices"),
    )


def as_host_array(x: Any, name: str = "the input") -> Array:
    """`x` in host memory, without a copy where it lies there already."""
    if type(x) is np.ndarray:
        return x
    if isinstance(x, np.ma.MaskedArray):
        raise Unsupported(f"{name} is a masked array; pass its .data, with mask=~its .mask")
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(x, torch.Tensor):
        x = x.detach().cpu()
        if x.dtype == torch.bfloat16:
            return np.asarray(x.view(torch.int16)).view(DTYPES["bfloat16"])
    elif cupy is not None and isinstance(x, cupy.ndarray):
        x = x.get()
    try:
        if hasattr(x, "__array__") or isinstance(x, list | tuple):
            return np.asarray(x)
        if hasattr(x, "__dlpack__"):
            return np.from_dlpack(x)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ParameterMismatch(f"{name} cannot be read as an array: {error}") from error
    raise ParameterMismatch(f"{name} must be an array, not {type(x).__name__}")
