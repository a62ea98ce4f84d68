"""`poolq plan`."""

import json
import os
from collections.abc import Sequence
from typing import Any

import click

from poolq.cli import options
from poolq.cli.inputs import expand, input_options, order_like
from poolq.cli.terminal import human_bytes, say, table
from poolq.client import connect
from poolq.intake import Checked, Order, check
from poolq.packing import Packer
from poolq_shared.config import ModelConfig
from poolq_shared.cores import slots_and_threads, usable_cores
from poolq_shared.errors import PoolqError, Unsupported
from poolq_shared.ledger.address import URL_VARIABLE
from poolq_shared.routing import able_devices
from poolq_shared.selection import usable_devices

_ROWS_SHOWN = 20


@click.command()
@input_options
@options.pooling_options
@options.config_options
@options.redis_option
@options.json_option
def plan(redis: str | None, as_json: bool, **flags: Any) -> int:
    """Say what a run would do, from the files' headers alone.

    The devices are those of the live workers if a Redis is named, and otherwise this host's.
    """
    pooling, config = options.settings_from(flags)
    with options.as_usage_error():
        like = order_like(pooling, flags)
        orders = [like._replace(x=path) for path in expand(flags["inputs"])]
    fleet = _fleet(redis)
    devices = able_devices(config, (device for device, _ in fleet))
    previews = [_preview(order) for order in orders]
    jobs = [_describe(*pair) for pair in zip(orders, previews, strict=True)]
    totals = {
        name: sum(job.get(name, 0) for job in jobs) for name in ("input_bytes", "output_bytes")
    }
    requests = _count_requests(previews, config, sum(n for device, n in fleet if device in devices))
    if as_json:
        print(json.dumps({"jobs": jobs, **totals, "requests": requests, "devices": devices}))
    else:
        _print_jobs(jobs)
        read, written = map(human_bytes, totals.values())
        print(f"Jobs: {len(jobs)}; requests: {requests}; input: {read}; output: {written}")
        print(f"Devices: {', '.join(devices) or f'none serves {config.device}'}")
    return int(any("error" in job for job in jobs))


def _fleet(redis: str | None) -> list[tuple[str, int]]:
    """Each worker's device and slots."""
    if redis or os.environ.get(URL_VARIABLE):
        with connect(redis) as client:
            return [(worker.device, worker.slots) for worker in client.workers()]
    return [(str(d), slots_and_threads(d.kind, usable_cores(), 0, 0)[0]) for d in usable_devices()]


def _preview(order: Order) -> Checked | PoolqError:
    try:
        return check(order, load=False)
    except PoolqError as error:
        return error


def _describe(order: Order, found: Checked | PoolqError) -> dict[str, Any]:
    if isinstance(found, PoolqError):
        return {"input": str(order.x), "error": str(found)}
    resolved = found.plan
    try:
        key = resolved.pooling.network_config(found.shape, resolved.problem.dtype)
    except Unsupported:
        key = None
    return {
        "input": str(order.x),
        "shape": found.shape,
        "dtype": resolved.problem.dtype.name,
        "output_shape": resolved.output_shape,
        "output_dtype": resolved.problem.out_dtype.name,
        "input_bytes": found.input_bytes,
        "output_bytes": resolved.output_bytes,
        "miopen_key": key,
    }


def _count_requests(
    previews: Sequence[Checked | PoolqError], config: ModelConfig, slots: int
) -> int:
    packer, requests, pooling = Packer(config, len(previews), slots), 0, None
    for found in previews:
        if isinstance(found, Checked):
            if found.plan.pooling != pooling:
                pooling = found.plan.pooling
                packer.reset()
            requests += not packer.jobs
            if packer.add(found.input_bytes, found.plan.output_bytes):
                packer.reset()
    return requests


def _print_jobs(jobs: Sequence[dict[str, Any]]) -> None:
    def tensor(shape: Sequence[int], dtype: str) -> str:
        return f"{'x'.join(map(str, shape))} {dtype}"

    rows = [
        (
            job["input"],
            tensor(job["shape"], job["dtype"]),
            tensor(job["output_shape"], job["output_dtype"]),
            job["miopen_key"] or "",
        )
        for job in jobs
        if "error" not in job
    ]
    print(table(("File", "Input", "Output", "MIOpen key"), rows[:_ROWS_SHOWN]))
    if len(rows) > _ROWS_SHOWN:
        print(f"... and {len(rows) - _ROWS_SHOWN} more, which --json lists")
    for job in jobs:
        if "error" in job:
            say(job["error"])
