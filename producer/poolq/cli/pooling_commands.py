"""`poolq run` and `poolq submit`."""

from pathlib import Path
from typing import Any

import click

from poolq.cli import options
from poolq.cli.execution import run_direct, run_queued
from poolq.cli.inputs import expand, make_orders
from poolq.cli.summary import summarize
from poolq.cli.terminal import say
from poolq.intake import Order
from poolq.local_fleet import find_redis_server, local
from poolq_shared import formats
from poolq_shared.config import ModelConfig
from poolq_shared.ledger.address import resolve_url

_job_options = options.together(
    click.argument("inputs", nargs=-1, required=True),
    click.option("-o", "--out", required=True, help="A file for one input, or a folder."),
    click.option("--overwrite", is_flag=True, help="Replace outputs that exist."),
    click.option("--key", help="The array to read, in a file that holds several."),
    click.option(
        "--mask", type=Path, metavar="FILE", help="An array that is 0 where to leave out."
    ),
    click.option(
        "--indices", type=Path, metavar="FILE", help="For backward: a .npy, or --save-index's .npz."
    ),
    options.pooling_options,
    options.config_options,
    options.json_option,
)


@click.command()
@_job_options
@click.option("--direct", is_flag=True, help="Pool in this process, with no queue.")
def run(direct: bool, as_json: bool, **flags: Any) -> int:
    """Pool files on this host, through a private Redis and workers.

    INPUTS are files, folders or quoted patterns.
    """
    orders, config = _read_flags(flags)
    if not direct and find_redis_server() is None:
        say("No Redis 7 or later is installed, so this runs direct, with no queue.")
        direct = True
    if direct:
        return summarize(run_direct(orders, config), None, as_json=as_json)
    with local(None if config.device == "AUTO" else config.device) as client:
        batch, outcomes = run_queued(client.url, orders, config)
    return summarize(outcomes, batch, as_json=as_json)


@click.command()
@_job_options
@options.redis_option
def submit(redis: str | None, as_json: bool, **flags: Any) -> int:
    """Pool files on the workers of a Redis, and wait for them.

    INPUTS are files, folders or quoted patterns.
    """
    batch, outcomes = run_queued(resolve_url(redis), *_read_flags(flags))
    return summarize(outcomes, batch, as_json=as_json)


def _read_flags(flags: dict[str, Any]) -> tuple[list[Order], ModelConfig]:
    pooling, config = options.settings_from(flags)
    with options.as_usage_error():
        mask = flags["mask"] and formats.load(flags["mask"])
        indices = flags["indices"] and formats.load(flags["indices"], "indices")
        like = Order(None, pooling, None, flags["overwrite"], mask, indices, flags["key"])
        return make_orders(expand(flags["inputs"]), flags["out"], like), config
