"""`poolq run` and `poolq submit`."""

from typing import Any

import click

from poolq.cli import options
from poolq.cli.execution import run_direct, run_queued
from poolq.cli.inputs import expand, input_options, make_orders, order_like
from poolq.cli.summary import summarize
from poolq.cli.terminal import say
from poolq.intake import Order
from poolq.local_fleet import find_redis_server, local
from poolq_shared.config import ModelConfig, config_to_dict
from poolq_shared.cores import slots_and_threads, usable_cores
from poolq_shared.ledger.address import resolve_url
from poolq_shared.selection import local_devices

_DIRECT_SETTINGS = {"device", "num_threads", "num_streams"}

_job_options = options.together(
    input_options,
    click.option("-o", "--out", required=True, help="A file for one input, or a folder."),
    click.option("--overwrite", is_flag=True, help="Replace outputs that exist."),
    options.pooling_options,
    options.config_options,
    click.option("--profile", is_flag=True, help="Show where the time went, stage by stage."),
    options.json_option,
)


@click.command()
@_job_options
@click.option("--direct", is_flag=True, help="Pool in this process, with no queue.")
def run(direct: bool, as_json: bool, profile: bool, **flags: Any) -> int:
    """Pool files on this host, through a private Redis and workers.

    INPUTS are files, folders or quoted patterns.
    """
    orders, config = _read_flags(flags)
    devices = local_devices(config)
    if not direct and find_redis_server() is None:
        say("No Redis 7 or later is installed, so this runs direct, with no queue.")
        direct = True
    if direct:
        if unused := sorted(config_to_dict(config).keys() - _DIRECT_SETTINGS):
            say(f"With no queue, these settings do nothing: {', '.join(unused)}.")
        return summarize(run_direct(orders, config), None, as_json=as_json, profile=profile)
    # Slots that would stay idle are better spent as threads, and need not be started.
    devices = devices[: len(orders)]
    busy = min(len(orders), config.max_async_requests or len(orders))
    fewest = min(slots_and_threads(device.kind, usable_cores(), 0, 0)[0] for device in devices)
    with local(map(str, devices), nireq=busy if busy < fewest else 0) as client:
        batch, outcomes = run_queued(client.url, orders, config)
    return summarize(outcomes, batch, as_json=as_json, profile=profile)


@click.command()
@_job_options
@options.redis_option
def submit(redis: str | None, as_json: bool, profile: bool, **flags: Any) -> int:
    """Pool files on the workers of a Redis, and wait for them.

    INPUTS are files, folders or quoted patterns.
    """
    batch, outcomes = run_queued(resolve_url(redis), *_read_flags(flags))
    return summarize(outcomes, batch, as_json=as_json, profile=profile)


def _read_flags(flags: dict[str, Any]) -> tuple[list[Order], ModelConfig]:
    pooling, config = options.settings_from(flags)
    with options.as_usage_error():
        return make_orders(
            expand(flags["inputs"]), flags["out"], order_like(pooling, flags)
        ), config
