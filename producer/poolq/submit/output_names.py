"""Names the files that a batch's outputs go to."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from poolq_shared import formats
from poolq_shared.errors import ParameterMismatch
from poolq_shared.jobs.arguments import PATHS, Order, name_of, path_of
from poolq_shared.jobs.recipe import stored_path
from poolq_shared.outputs.stack import check_stack
from poolq_shared.storage.paths import real_path
from poolq_shared.wire.messages import Row

# These modes give a type that no picture holds.
_WIDENING = ("sum", "lp", "gem")


def orders_into(folder: Path, orders: Iterable[Order]) -> Iterable[Order]:
    """Gives each order an output, if it has none."""
    for index, order in enumerate(orders):
        yield order if order.out else order._replace(out=folder / _name_for(index, order))


def orders_onto(stack: Path, orders: Iterable[Order]) -> Iterable[Order]:
    """Gives each order a row. Its id is its name, or its path as given, or its index."""
    check_stack(stack)
    for index, order in enumerate(orders):
        name = order.name or (order.x if isinstance(order.x, PATHS) else str(index))
        yield order._replace(out=stack, row=Row(index, stored_path(name)))


def without_clashes(orders: Iterable[Order]) -> Iterable[Order]:
    """Passes orders on, and raises at one that would write over another's input or output."""
    outputs: dict[str, object] = {}
    inputs: set[str] = set()
    is_new_stack, real_folder = False, cache(real_path)

    def resolve(path: Path | str) -> str:
        """Nothing runs until all are checked, so each folder is resolved only once."""
        folder, name = os.path.split(path)
        if name in ("", ".", "..") or os.path.islink(path):
            return real_path(path)
        return os.path.join(real_folder(folder), name)

    for index, order in enumerate(orders):
        if order.row is not None and order.out is not None and not index:
            is_new_stack = not os.path.lexists(order.out)
        if is_new_stack:  # Its one output is no file yet, and so no input.
            yield order
            continue
        source = name_of(order.x)
        if source is not None:
            inputs.add(real_source := resolve(source))
            if real_source in outputs:
                raise _both(source)
        if order.out is not None and (order.row is None or not outputs):
            real, name = resolve(order.out), source or f"input {index}"
            if real in outputs:
                raise ParameterMismatch(
                    f"{outputs[real]} and {name} would both be written to {order.out}; "
                    "rename one, or give them different outputs"
                )
            if real in inputs:
                raise _both(order.out)
            outputs[real] = name
        yield order


def _name_for(index: int, order: Order) -> str:
    """A file keeps its name if its format holds the result, and an array is called by its index."""
    path = order.x if isinstance(order.x, Path) else path_of(order.x) or Path(f"{index}.npy")
    suffix = formats.suffix_of(path) if formats.is_known(path) else ""
    stem, pooling = path.name[: len(path.name) - len(suffix)], order.pooling
    if order.levels:
        return f"{stem}.ome.zarr"
    if pooling.save_index and pooling.input_shape is None:
        return f"{stem}.npz"
    if not suffix or (pooling.mode in _WIDENING and formats.is_picture(path)):
        return f"{stem}.npy"
    return path.name


def _both(path: Path | str) -> ParameterMismatch:
    return ParameterMismatch(f"{path} is an input and an output; choose another output")
