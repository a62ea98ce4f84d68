"""Reads and checks one job's input, before anything is queued."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from poolq_shared import formats
from poolq_shared.dtypes import Array
from poolq_shared.errors import ParameterMismatch
from poolq_shared.messages import Target
from poolq_shared.plan import Plan, plan
from poolq_shared.pooling import Pooling
from poolq_shared.tensors import as_host_array


class Order(NamedTuple):
    """One job, as the user gave it."""

    x: Any
    pooling: Pooling
    out: Path | None = None
    overwrite: bool = False


class Checked(NamedTuple):
    """A job that can run."""

    plan: Plan
    x: Array
    target: Target | None


def path_of(x: object) -> Path | None:
    return Path(os.fsdecode(x)).absolute() if isinstance(x, str | os.PathLike) else None


def check(order: Order) -> Checked:
    """Loads the input. Raises whatever its shape, its dtype or the output's name rules out."""
    if isinstance(order.x, str | os.PathLike):
        with formats.reading(os.fsdecode(order.x)), Path(order.x).open("rb") as file:
            return _check_file(order, file)
    if hasattr(order.x, "read"):
        with formats.reading(getattr(order.x, "name", "the open file")):
            return _check_file(order, formats.seekable(order.x))
    x = as_host_array(order.x)
    resolved = plan(order.pooling, x.shape, x.dtype)
    return Checked(resolved, x.astype(resolved.problem.dtype, copy=False), _target(order, resolved))


def _check_file(order: Order, file: BinaryIO) -> Checked:
    source, pooling = formats.open_source(file), order.pooling
    if pooling.layout is None and source.layout is not None:
        pooling = replace(pooling, layout=source.layout)
    resolved = plan(pooling, source.shape, source.dtype)
    target = _target(order, resolved)
    return Checked(resolved, source.read().astype(resolved.problem.dtype, copy=False), target)


def _target(order: Order, resolved: Plan) -> Target | None:
    out = order.out
    if out is None:
        return None
    source = path_of(order.x)
    if source is not None and os.path.realpath(source) == os.path.realpath(out):
        raise ParameterMismatch(f"the output {out} is the input itself; choose another")
    layout = resolved.pooling.layout
    dtypes = [resolved.problem.out_dtype]
    formats.format_for(out).check(out.suffix.lower(), resolved.output_shape, dtypes, layout)
    formats.check_free(out, overwrite=order.overwrite)
    return Target(os.fsencode(out), order.overwrite)
