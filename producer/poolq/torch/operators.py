"""The registered operators. They take a pooling as text, which a graph can hold."""

import ast
import re
from dataclasses import fields
from functools import lru_cache
from typing import Any, cast

import torch
from torch.autograd.forward_ad import unpack_dual
from torch.fx.experimental.symbolic_shapes import guard_scalar

from poolq.torch.gradients import gradient_of
from poolq.torch.tensors import dtype_of, pool_tensors
from poolq_shared.arrays.dtypes import NAMES
from poolq_shared.errors import Unsupported
from poolq_shared.pooling.layout import pooled_axes
from poolq_shared.pooling.plan import plan
from poolq_shared.pooling.pooling import Pooling, for_own_masks, require_pooling


def text_of(pooling: Any) -> str:
    """`torch.compile` traces this, and so compiles anew for other settings."""
    return repr([_fixed(getattr(require_pooling(pooling), name)) for name in _FIELDS])


def _fixed(setting: Any) -> Any:
    """A compile for dynamic shapes would take numbers for variables."""
    if isinstance(setting, tuple):
        return tuple([_fixed(each) for each in setting])
    return guard_scalar(setting) if isinstance(setting, int | float) else setting


_FIELDS = tuple(field.name for field in fields(Pooling))


@lru_cache(maxsize=256)
def _pooling_of(text: str) -> Pooling:
    values = ast.literal_eval(re.sub(r"(?<![\w'])(-?inf|nan)\b", r"'\1'", text))
    settings = dict(zip(_FIELDS, values, strict=True))
    if isinstance(settings["nodata"], str):
        settings["nodata"] = float(settings["nodata"])
    if settings["save_index"]:
        raise Unsupported("poolq.torch keeps the indices that it needs; leave save_index out")
    return for_own_masks(Pooling(**settings))


def apply(x: torch.Tensor, pooling: Any, mask: torch.Tensor | None) -> torch.Tensor:
    """PyTorch's dispatch outlasts most GPU kernels, so a call that nothing watches skips it."""
    if unpack_dual(x).tangent is not None:  # PyTorch would take its derivative for zero.
        raise Unsupported("poolq.torch has no forward-mode derivative; use backward")
    if torch.compiler.is_compiling() or type(pooling) is not Pooling or _is_watched(x, mask):
        return cast(torch.Tensor, pool_op(x, text_of(pooling), mask))
    return cast(torch.Tensor, pool_tensors(x, _checked(pooling), mask))


def _is_watched(x: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """By autograd, a tracer, a transform such as vmap, or a subclass or mode of tensors."""
    return (
        not x.is_cuda
        or type(x) is not torch.Tensor
        or not (mask is None or type(mask) is torch.Tensor)
        or (x.requires_grad and torch.is_grad_enabled())
        or torch.overrides.has_torch_function_unary(x)
        or torch.func.debug_unwrap(x, recurse=False) is not x
        or torch.jit.is_tracing()
    )


@lru_cache(maxsize=256)
def _checked(pooling: Pooling) -> Pooling:
    return _pooling_of(text_of(pooling))


@torch.library.custom_op("poolq::pool", mutates_args=())
def pool_op(x: torch.Tensor, pooling: str, mask: torch.Tensor | None) -> torch.Tensor:
    return cast(torch.Tensor, pool_tensors(x, _pooling_of(pooling), mask))


@torch.library.custom_op("poolq::pool_backward", mutates_args=())
def _backward_op(
    gradient: torch.Tensor, x: torch.Tensor, pooling: str, mask: torch.Tensor | None
) -> torch.Tensor:
    return gradient_of(gradient, x, _pooling_of(pooling), mask).to(x.dtype).contiguous()


@pool_op.register_fake
def _(x: torch.Tensor, pooling: str, mask: torch.Tensor | None) -> torch.Tensor:
    """Only the axes that windows slide along need fixed sizes, so batches and lengths may vary."""
    own, shape = _pooling_of(pooling), tuple(x.shape)
    if own.color != "RAW" or own.input_shape is not None:
        made = plan(own, tuple(map(int, shape)), dtype_of(x))
        sizes = list(made.output_shape)
    else:
        given = own.kernel or own.output_size
        pooled = pooled_axes(
            own.layout, (2,) * len(shape), len(given) if isinstance(given, tuple) else None
        )
        made = plan(
            own,
            tuple(int(n) if own.kernel and at in pooled else 2 for at, n in enumerate(shape)),
            dtype_of(x),
        )
        sizes = [made.output_shape[at] if at in pooled else n for at, n in enumerate(shape)]
    return x.new_empty(sizes, dtype=getattr(torch, NAMES[made.problem.out_dtype]))


@_backward_op.register_fake
def _(
    gradient: torch.Tensor, x: torch.Tensor, pooling: str, mask: torch.Tensor | None
) -> torch.Tensor:
    return x.new_empty(x.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, ctx.pooling, mask = inputs
    ctx.save_for_backward(x, mask)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    x, mask = ctx.saved_tensors
    return _backward_op(gradient, x, ctx.pooling, mask), None, None


pool_op.register_autograd(_backward, setup_context=_keep)
