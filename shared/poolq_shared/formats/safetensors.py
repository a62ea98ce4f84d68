"""safetensors files, through their library."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from poolq_shared.arrays.boxes import Box, Shape, shape_of, slices
from poolq_shared.arrays.dtypes import DTYPES, Array, DType
from poolq_shared.errors import Unsupported
from poolq_shared.formats import raw
from poolq_shared.formats.interface import ARRAY_NAMES, ReadOptions, Source, choose_key
from poolq_shared.formats.metadata import Metadata

_DTYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def open_source(file: BinaryIO, options: ReadOptions) -> Source:
    descriptor = raw.descriptor_of(file)
    if descriptor is None:
        tensors = dict(safetensors.deserialize(file.read()))  # type: ignore[no-untyped-call]
        found = tensors[choose_key(options.key, sorted(tensors))]
        shape, dtype = tuple(found["shape"]), _dtype_of(found["dtype"])
        data = io.BytesIO(found["data"])
        return Source(shape, dtype, lambda box: raw.read_box(data, 0, shape, dtype, box))

    # The library wants a name, and this one cannot come to mean another file.
    opened: Any = safetensors.safe_open(f"/proc/self/fd/{descriptor}", "numpy")
    options.on_close(lambda: opened.__exit__(None, None, None))
    name = choose_key(options.key, opened.keys())
    tensor = opened.get_slice(name)
    shape, dtype = tuple(tensor.get_shape()), _dtype_of(tensor.get_dtype())

    def read(box: Box) -> Array:
        if 0 in shape_of(box):
            return np.empty(shape_of(box), dtype)
        return np.asarray(tensor[slices(box)] if box else opened.get_tensor(name))

    return Source(shape, dtype, read)


def check(suffix: str, shape: Shape, dtypes: Sequence[DType], metadata: Metadata) -> None:
    """The format holds every type and shape that poolq gives."""


def write(path: Path, suffix: str, arrays: Sequence[Array], metadata: Metadata) -> None:
    # The library writes an array's memory as it lies, whatever its strides.
    named = {
        name: np.asarray(array, order="C") for name, array in zip(ARRAY_NAMES, arrays, strict=False)
    }
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(named, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)  # The library leaves a file that only its owner can read.


def _dtype_of(code: str) -> DType:
    if code not in _DTYPE_NAMES:
        raise Unsupported(f"dtype {code} is not supported; convert it to bfloat16 or float32")
    return DTYPES[_DTYPE_NAMES[code]]
