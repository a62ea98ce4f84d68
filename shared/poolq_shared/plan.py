"""`Plan`: a pooling resolved against one shape and dtype, with all that can be refused refused."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from poolq_shared.dtypes import DType, native, output_dtype
from poolq_shared.errors import OutOfBounds, ParameterMismatch
from poolq_shared.geometry import Axis, sliding_axis
from poolq_shared.layout import pooled_axes
from poolq_shared.limits import MAX_RANK, MAX_TENSOR_BYTES
from poolq_shared.pooling import Pooling
from poolq_shared.problem import Problem

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Plan:
    """How an array of the user's becomes a `Problem`, and what comes back."""

    pooling: Pooling
    shape: Shape
    output_shape: Shape
    pooled: tuple[int, ...]  # The positions of the pooled axes.
    order: tuple[int, ...] | None  # The transposition that makes them neighbours, if one is needed.
    problem: Problem
    input_bytes: int
    output_bytes: int


@lru_cache(maxsize=4096)
def plan(pooling: Pooling, shape: Shape, dtype: DType) -> Plan:
    """Resolves `pooling` for an input, or raises the reason why it cannot run."""
    dtype = native(dtype)
    if len(shape) > MAX_RANK:
        raise OutOfBounds(f"an input may have {MAX_RANK} axes at most, not {len(shape)}")
    count = len(pooling.kernel) if isinstance(pooling.kernel, tuple) else None
    pooled = pooled_axes(pooling.layout, shape, count)
    axes = _axes(pooling, [shape[position] for position in pooled])
    outs = {position: axis.out for position, axis in zip(pooled, axes, strict=True)}
    output_shape = tuple(outs.get(position, size) for position, size in enumerate(shape))

    trailing = range(pooled[-1] + 1, len(shape))
    leading = [position for position in range(pooled[-1]) if position not in pooled]
    order = (*leading, *pooled, *trailing)
    d, h, w = [Axis()] * (3 - len(axes)) + axes
    problem = Problem(
        mode=pooling.mode,
        dtype=dtype,
        out_dtype=output_dtype(pooling.mode, dtype),
        outer=math.prod(shape[position] for position in leading),
        axes=(d, h, w),
        inner=math.prod(shape[position] for position in trailing),
    )
    return Plan(
        pooling,
        shape,
        output_shape,
        pooled,
        None if order == tuple(range(len(shape))) else order,
        problem,
        _bytes("input", shape, dtype),
        _bytes("output", output_shape, problem.out_dtype),
    )


def _axes(pooling: Pooling, sizes: list[int]) -> list[Axis]:
    count = len(sizes)
    kernels = _spread("kernel", pooling.kernel, count)
    strides = kernels if pooling.stride is None else _spread("stride", pooling.stride, count)
    dilations = _spread("dilation", pooling.dilation, count)
    pads = [(p, p) if isinstance(p, int) else p for p in _spread("pad", pooling.pad, count)]
    return [
        sliding_axis(size, kernel, stride, dilation, pad, pooling.ceil_mode)
        for size, kernel, stride, dilation, pad in zip(
            sizes, kernels, strides, dilations, pads, strict=True
        )
    ]


def _spread(field: str, value: Any, count: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * count
    if len(value) != count:
        raise ParameterMismatch(
            f"{field} has {len(value)} entries, but {count} axes are pooled; "
            "give one number, or one entry for each pooled axis"
        )
    return value


def _bytes(what: str, shape: Shape, dtype: DType) -> int:
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_TENSOR_BYTES:
        raise OutOfBounds(
            f"an {what} of shape {shape} takes {size:,} bytes; the limit is {MAX_TENSOR_BYTES:,}"
        )
    return size


def stacked(single: Plan, count: int) -> Plan:
    """The plan for `count` like inputs along a new first axis."""
    return replace(
        single,
        shape=(count, *single.shape),
        output_shape=(count, *single.output_shape),
        pooled=tuple(position + 1 for position in single.pooled),
        order=single.order and (0, *(position + 1 for position in single.order)),
        problem=replace(single.problem, outer=count * single.problem.outer),
        input_bytes=count * single.input_bytes,
        output_bytes=count * single.output_bytes,
    )
