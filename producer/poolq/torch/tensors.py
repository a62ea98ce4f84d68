"""Lends PyTorch's tensors to `poolq.pool`, with no copy."""

from typing import Any

import torch

from poolq import direct
from poolq.torch.threads import on_pytorchs_threads
from poolq_shared.arrays.dtypes import DTYPES, SUPPORTED, DType
from poolq_shared.arrays.inputs import as_host_array
from poolq_shared.errors import Unsupported
from poolq_shared.pooling.plan import plan
from poolq_shared.pooling.pooling import Pooling

_TYPES = {DTYPES[name]: getattr(torch, name) for name in SUPPORTED}
_DTYPES = {theirs: ours for ours, theirs in _TYPES.items()}


def dtype_of(x: torch.Tensor) -> DType:
    if x.dtype not in _DTYPES:
        name = str(x.dtype).removeprefix("torch.")
        raise Unsupported(f"dtype {name} is not supported; convert it to bfloat16 or float32")
    return _DTYPES[x.dtype]


def pool_tensors(
    x: torch.Tensor,
    pooling: Pooling,
    mask: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
) -> Any:
    """The output lies in PyTorch's own memory. With `save_index`, the indices follow it."""
    if not (x.is_cuda or x.is_cpu):
        raise Unsupported(f"poolq runs on the CPU and on CUDA, not on {x.device.type}")
    if x.is_cpu:
        with on_pytorchs_threads():
            return _the_long_way(x, pooling, mask, indices)
    number = x.get_device()
    stream = direct.gpu_engine(number).on_stream
    with torch.cuda.device(number), stream(torch.cuda.current_stream(number)):
        is_plain = indices is None and x.is_contiguous()
        if is_plain and (mask is None or not (mask.is_floating_point() or mask.is_complex())):
            like = (None, 1) if mask is None else (tuple(mask.shape), mask.element_size())
            if run := direct.shortcut(pooling, tuple(x.shape), dtype_of(x), number, *like):
                y = x.new_empty(run.shape, dtype=_TYPES[run.dtype])
                kept = None if mask is None else mask.contiguous()
                run(x.data_ptr(), y.data_ptr(), 0 if kept is None else kept.data_ptr())
                return y
        return _the_long_way(x, pooling, mask, indices)


def _the_long_way(
    x: torch.Tensor, pooling: Pooling, mask: torch.Tensor | None, indices: torch.Tensor | None
) -> Any:
    made = plan(pooling, tuple(x.shape), dtype_of(x))
    y = x.new_empty(made.output_shape, dtype=_TYPES[made.problem.out_dtype])
    lent = {"mask": _lent(mask), "indices": _lent(indices), "out": _lent(y)}
    found = direct.pool(_lent(x), pooling, **lent, num_threads=torch.get_num_threads())
    return (y, torch.from_dlpack(found[1]).clone()) if isinstance(found, tuple) else y


def _lent(tensor: torch.Tensor | None) -> Any:
    if tensor is None:
        return None
    if not tensor.is_cuda:
        return as_host_array(tensor)
    strides = tuple(step * tensor.element_size() for step in tensor.stride())
    return direct.gpu_engine(tensor.device.index).view(
        tensor, tensor.data_ptr(), tuple(tensor.shape), dtype_of(tensor), strides
    )
