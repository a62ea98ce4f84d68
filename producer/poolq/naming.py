"""Names the files that a batch's outputs go to."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from poolq.intake import Order, path_of
from poolq_shared import formats
from poolq_shared.errors import ParameterMismatch
from poolq_shared.pooling import Pooling


def orders_into(
    folder: Path, inputs: Iterable[Any], pooling: Pooling, *, overwrite: bool
) -> Iterable[Order]:
    """One order for each input. A file keeps its name, and an array is called by its index."""
    for index, x in enumerate(inputs):
        source = path_of(x)
        if source is None:
            name = Path(f"{index}.npy")
        else:
            name = Path(source.name if formats.is_known(source) else f"{source.name}.npy")
        yield Order(x, pooling, folder / name, overwrite)


def without_clashes(orders: Iterable[Order]) -> Iterable[Order]:
    """Passes orders on, and raises at one that would write over another's input or output."""
    outputs: dict[str, object] = {}
    inputs: set[str] = set()
    for index, order in enumerate(orders):
        source = path_of(order.x)
        if source is not None:
            inputs.add(real_source := os.path.realpath(source))
            if real_source in outputs:
                raise ParameterMismatch(
                    f"{source} is an input and an output; choose another output"
                )
        if order.out is not None:
            real, name = os.path.realpath(order.out), source or f"input {index}"
            if real in outputs:
                raise ParameterMismatch(
                    f"{outputs[real]} and {name} would both be written to {order.out}; "
                    "rename one, or give them different outputs"
                )
            if real in inputs:
                raise ParameterMismatch(
                    f"{order.out} is an input and an output; choose another output"
                )
            outputs[real] = name
        yield order
