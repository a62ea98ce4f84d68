"""Names the files that a batch's outputs go to."""

import os
from collections.abc import Iterable
from pathlib import Path

from poolq.intake import Order, path_of
from poolq_shared import formats
from poolq_shared.errors import ParameterMismatch

# These modes give a type that no picture holds.
_WIDENING = ("sum", "lp", "gem")


def orders_into(folder: Path, orders: Iterable[Order]) -> Iterable[Order]:
    """Gives each order an output. A file keeps its name, and an array is called by its index."""
    for index, order in enumerate(orders):
        name = Path((path_of(order.x) or Path(f"{index}.npy")).name)
        if not formats.is_known(name):
            name = Path(f"{name}.npy")
        if order.pooling.save_index and order.pooling.input_shape is None:
            name = name.with_suffix(".npz")
        elif order.pooling.mode in _WIDENING and formats.is_picture(name):
            name = name.with_suffix(".npy")
        yield order._replace(out=folder / name)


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
