"""Turns the command line's inputs and output into orders."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from poolq.cli.options import together
from poolq.intake import Order
from poolq.naming import orders_into, without_clashes
from poolq_shared import formats
from poolq_shared.errors import NotFound, ParameterMismatch
from poolq_shared.pooling import Pooling

input_options = together(
    click.argument("inputs", nargs=-1, required=True),
    click.option("--key", help="The array to read, in a file that holds several."),
    click.option(
        "--mask", type=Path, metavar="FILE", help="An array that is 0 where to leave out."
    ),
    click.option(
        "--indices", type=Path, metavar="FILE", help="For backward: a .npy, or --save-index's .npz."
    ),
)


def order_like(pooling: Pooling, flags: dict[str, Any]) -> Order:
    """What the orders of a command have in common."""
    mask = flags["mask"] and formats.load(flags["mask"])
    indices = flags["indices"] and formats.load(flags["indices"], "indices")
    return Order(None, pooling, None, flags.get("overwrite", False), mask, indices, flags["key"])


def expand(arguments: Iterable[str]) -> list[Path]:
    """The files that names, folders and patterns stand for. A missing name fails as a job."""
    paths: list[Path] = []
    for argument in arguments:
        path = Path(argument)
        if os.path.isdir(path):  # noqa: PTH112 (pathlib raises for a name that is too long.)
            found = [p for p in path.iterdir() if formats.is_known(p) and p.name[0] != "."]
        elif os.path.lexists(path) or glob.escape(argument) == argument:
            found = [path]
        else:
            found = [Path(name) for name in glob.glob(argument, recursive=True)]  # noqa: PTH207
        if not found:
            raise NotFound(f"{argument} holds or matches no file that poolq reads")
        paths += sorted(found)
    return paths


def make_orders(paths: list[Path], out: str, like: Order) -> list[Order]:
    """An order for each path. `out` is a file if it ends like one, and otherwise a folder."""
    target = Path(out).absolute()
    orders: Iterable[Order] = (like._replace(x=path) for path in paths)
    if out.endswith(os.sep) or os.path.isdir(target) or not target.suffix:  # noqa: PTH112
        orders = orders_into(target, orders)
    elif len(paths) == 1:
        formats.format_for(target)
        orders = [like._replace(x=paths[0], out=target)]
    else:
        raise ParameterMismatch(f"there are {len(paths)} inputs, so -o must be a folder: {out}/")
    return list(without_clashes(orders))
