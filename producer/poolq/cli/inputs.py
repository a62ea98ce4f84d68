"""Turns the command line's inputs and output into orders."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from poolq.cli import manifest
from poolq.cli.options import settings_from, together
from poolq.intake import Order, blank_order
from poolq.naming import orders_into, orders_onto, without_clashes
from poolq_shared import formats
from poolq_shared.errors import NotFound, ParameterMismatch
from poolq_shared.limits import MAX_LEVELS
from poolq_shared.pooling import Pooling

# A manifest gives each row its own.
_ANY_POOLING = Pooling("max", 1)

input_options = together(
    click.argument("inputs", nargs=-1),
    click.option(
        "--manifest",
        type=Path,
        metavar="FILE",
        help="CSV or JSON Lines with a row for each input, and perhaps its output and settings.",
    ),
    click.option("--key", help="The array to read, in a file that holds several."),
    click.option(
        "--levels",
        type=click.IntRange(0, MAX_LEVELS),
        default=0,
        metavar="N",
        help="Write an OME-Zarr pyramid: the source, and N levels below it.",
    ),
    click.option(
        "--mask", type=Path, metavar="FILE", help="An array that is 0 where to leave out."
    ),
    click.option(
        "--indices", type=Path, metavar="FILE", help="For backward: a .npy, or --save-index's .npz."
    ),
)


def read_orders(flags: dict[str, Any]) -> list[Order]:
    """An order for each input. Only a manifest's may have an output yet."""
    listed, named = flags["manifest"], flags["inputs"]
    if bool(listed) == bool(named):
        raise click.UsageError("Give either INPUTS or --manifest.")
    pooling = _ANY_POOLING if listed else settings_from(flags)[0]
    like = blank_order(pooling, flags["key"], flags["levels"], flags.get("overwrite", False))
    like = like._replace(
        mask=flags["mask"] and formats.load(flags["mask"]),
        indices=flags["indices"] and formats.load(flags["indices"], "indices"),
    )
    if listed:
        return manifest.read(listed, flags, like)
    return [like._replace(x=path) for path in expand(named)]


def expand(arguments: Iterable[str]) -> list[Path]:
    """The files that names, folders and patterns stand for. A missing name fails as a job."""
    paths: list[Path] = []
    for argument in arguments:
        path = Path(argument)
        is_folder = os.path.isdir(path)
        if is_folder and not formats.is_zarr(path) and not formats.is_zarr_folder(path):
            found = [p for p in path.iterdir() if formats.is_known(p) and p.name[0] != "."]
        elif os.path.lexists(path) or glob.escape(argument) == argument:
            found = [path]
        else:
            found = [Path(name) for name in glob.glob(argument, recursive=True)]  # noqa: PTH207
        if not found:
            raise NotFound(f"{argument} holds or matches no file that poolq reads")
        paths += sorted(found)
    return paths


def with_outputs(orders: list[Order], out: str | None, *, stack: bool) -> list[Order]:
    """`out` is a file if it ends like one, and otherwise a folder."""
    lacking = [order for order in orders if order.out is None]
    if out is None:
        if lacking or stack:
            raise click.UsageError("Missing option '-o' / '--out'.")
        return list(without_clashes(orders))
    target = Path(out).absolute()
    is_folder = out.endswith(os.sep) or os.path.isdir(target) or not target.suffix
    named: Iterable[Order]
    if stack:
        if len(lacking) < len(orders):
            raise ParameterMismatch("--stack writes one file, so the manifest may name no outputs")
        named = orders_onto(target, orders)
    elif is_folder and not formats.is_zarr(target):
        named = orders_into(target, orders)
    elif len(lacking) <= 1:
        formats.format_for(target)
        named = (order._replace(out=order.out or target) for order in orders)
    else:
        raise ParameterMismatch(
            f"there are {len(lacking)} inputs, so -o must be a folder, or one file with --stack"
        )
    return list(without_clashes(named))
