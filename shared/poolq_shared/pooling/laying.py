"""Lays a pooling's windows over a shape."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from poolq_shared.errors import ParameterMismatch
from poolq_shared.pooling.layout import pooled_axes
from poolq_shared.pooling.windows import Axis, adaptive_axis, sliding_axis

if TYPE_CHECKING:
    from poolq_shared.pooling.pooling import Pooling


def lay_windows(pooling: Pooling, layout: str | None, shape: tuple[int, ...]) -> dict[int, Axis]:
    """The windows of each pooled axis, by its position."""
    sizes = pooling.kernel or pooling.output_size
    positions = pooled_axes(layout, shape, len(sizes) if isinstance(sizes, tuple) else None)
    count = len(positions)
    if pooling.output_size is not None:
        outs = _spread("output_size", pooling.output_size, count)
        return {at: adaptive_axis(shape[at], out) for at, out in zip(positions, outs, strict=True)}
    kernels = _spread("kernel", pooling.kernel, count)
    strides = kernels if pooling.stride is None else _spread("stride", pooling.stride, count)
    dilations = _spread("dilation", pooling.dilation, count)
    pads = [(p, p) if isinstance(p, int) else p for p in _spread("pad", pooling.pad, count)]
    return {
        at: sliding_axis(shape[at], kernel, stride, dilation, pad, pooling.ceil_mode)
        for at, kernel, stride, dilation, pad in zip(
            positions, kernels, strides, dilations, pads, strict=True
        )
    }


def pooled_shape(shape: tuple[int, ...], axes: dict[int, Axis]) -> tuple[int, ...]:
    return tuple(axes[at].out if at in axes else size for at, size in enumerate(shape))


def _spread(field: str, value: Any, count: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * count
    if len(value) != count:
        raise ParameterMismatch(
            f"{field} has {len(value)} entries, but {count} axes are pooled; "
            "give one number, or one entry for each pooled axis"
        )
    return value
