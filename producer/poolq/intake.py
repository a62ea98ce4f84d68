"""Reads and checks one job's input, before anything is queued."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from poolq_shared import formats
from poolq_shared.dtypes import Array, native
from poolq_shared.errors import ParameterMismatch
from poolq_shared.formats.interface import Source
from poolq_shared.plan import Plan, plan_for
from poolq_shared.pooling import Pooling
from poolq_shared.tensors import Inputs, as_host_array

T = TypeVar("T")
_PATHS = (str, os.PathLike)


class Order(NamedTuple):
    """One job, as the user gave it."""

    x: Any
    pooling: Pooling
    out: Path | None = None
    overwrite: bool = False
    mask: Any = None
    indices: Any = None
    key: str | None = None


class Checked(NamedTuple):
    """A job that can run. Its arrays are in native byte order."""

    order: Order
    plan: Plan
    inputs: Inputs
    shape: tuple[int, ...]  # Of the input, which need not be loaded.

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shape) * self.plan.problem.dtype.itemsize


def path_of(x: object) -> Path | None:
    return Path(os.fsdecode(x)).absolute() if isinstance(x, _PATHS) else None


def check(order: Order, *, load: bool = True) -> Checked:
    """Raises whatever the input's shape and dtype, or the output's name, rule out."""

    def use(source: Source) -> Checked:
        resolved, mask, indices = _plan(order, source)
        x = source.read().astype(resolved.problem.dtype, copy=False) if load else None
        return Checked(order, resolved, Inputs(x, mask, indices), source.shape)

    return _with_source(order, use)


def _with_source(order: Order, use: Callable[[Source], T]) -> T:
    if isinstance(order.x, _PATHS):
        with formats.reading(os.fsdecode(order.x)), Path(order.x).open("rb") as file:
            return use(formats.open_source(file, order.key))
    if hasattr(order.x, "read"):
        with formats.reading(getattr(order.x, "name", "the open file")):
            return use(formats.open_source(formats.seekable(order.x), order.key))
    x = as_host_array(order.x)
    return use(Source(x.shape, x.dtype, None, lambda: x))


def _plan(order: Order, source: Source) -> tuple[Plan, Array | None, Array | None]:
    """The plan, and the mask and indices in the form in which they travel."""
    pooling = order.pooling
    if pooling.layout is None and source.layout is not None:
        pooling = replace(pooling, layout=source.layout)
    mask = None if order.mask is None else as_host_array(order.mask, "mask")
    indices = None if order.indices is None else as_host_array(order.indices, "indices")
    resolved = plan_for(pooling, source, mask, indices)
    if order.out is not None:
        _check_output(order, order.out, resolved)
    return (
        resolved,
        None if mask is None else np.array(mask, bool, copy=None, ndmin=len(resolved.fine_shape)),
        None if indices is None else indices.astype(native(indices.dtype), copy=False),
    )


def _check_output(order: Order, out: Path, resolved: Plan) -> None:
    source = path_of(order.x)
    if source is not None and os.path.realpath(source) == os.path.realpath(out):
        raise ParameterMismatch(f"the output {out} is the input itself; choose another")
    formats.format_for(out).check(
        out.suffix.lower(), resolved.output_shape, resolved.output_dtypes, resolved.layout
    )
    formats.check_free(out, overwrite=order.overwrite)
