"""cuDNN's pooling, forward and backward, from the library that PyTorch installs."""

import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import cupy
import torch

from benchmarks.cases import Case, Contender

NAME = "cuDNN"
VERSION = torch.backends.cudnn.version()  # This also loads the library, so that its name finds it.

_LIBRARY = ctypes.CDLL("libcudnn.so.9")
_MODES = {"max": 0, "average_inclusive": 1, "average": 2}
_TYPES = {"float32": 0, "float16": 2}
_PROPAGATE_NAN = (0, 1)


def contenders(case: Case, x: Any) -> Iterator[Contender]:
    if case.dtype not in _TYPES or case.rank == 1 or not case.is_plain:
        return
    shape = [
        (n + 2 * case.pad - case.kernel) // case.stride + 1 if letter in "DHW" else n
        for letter, n in zip(case.layout, case.shape, strict=True)
    ]
    for propagate in _PROPAGATE_NAN:
        y = cupy.empty(shape, x.dtype)
        try:
            way = _contender("PoolingForward", case, propagate, *map(case.channels_first, (x, y)))
            way.run()
        except RuntimeError as error:  # Only a call tells whether it supports a problem.
            print(f"Leaving {NAME} out of {case.name}: {error}", file=sys.stderr)
        else:
            yield way


def backward_contenders(case: Case, x: Any, y: Any, gradient: Any) -> Iterator[Contender]:
    """It takes no indices, and finds each maximum again from the input and the output."""
    for propagate in _PROPAGATE_NAN:
        arrays = map(case.channels_first, (y, gradient, x, cupy.empty_like(x)))
        yield _contender("PoolingBackward", case, propagate, *arrays)


def _contender(function: str, case: Case, propagate: int, *arrays: Any) -> Contender:
    """The last of `arrays` is the result."""
    pooling = _create("PoolingDescriptor")
    window = (_ints([n] * case.rank) for n in (case.kernel, case.pad, case.stride))
    _call("SetPoolingNdDescriptor", pooling, _MODES[case.mode], propagate, case.rank, *window)
    one, zero = (ctypes.pointer(ctypes.c_float(value)) for value in (1, 0))
    inputs = (part for array in arrays[:-1] for part in _tensor(array))
    arguments = (_create(""), pooling, one, *inputs, zero, *_tensor(arrays[-1]))

    def run() -> Any:
        _call(function, *arguments)
        return arrays[-1]

    return Contender(NAME, run, run)


def _tensor(array: Any) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
    tensor, element = _create("TensorDescriptor"), _TYPES[array.dtype.name]
    strides = _ints([stride // array.itemsize for stride in array.strides])
    _call("SetTensorNdDescriptor", tensor, element, array.ndim, _ints(array.shape), strides)
    return tensor, ctypes.c_void_p(array.data.ptr)


def _create(kind: str) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call(f"Create{kind}", ctypes.byref(handle))
    return handle


def _ints(values: Any) -> Any:
    return (ctypes.c_int * len(values))(*values)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_LIBRARY, f"cudnn{name}")(*arguments):
        raise RuntimeError(f"cudnn{name} failed with status {status}")
