"""`poolq worker`, and `poolq devices`, which lists what one can run on."""

import json
import os
import signal
from pathlib import Path
from typing import Any

import click

from poolq.cli import options
from poolq.cli.display.terminal import human_bytes, say, table
from poolq_shared.config.devices import CUPY_FIX, parse_device
from poolq_shared.config.worker_settings import (
    DEFAULT_LEASE,
    WORKER_COMMAND,
    WorkerSettings,
    resolve_url,
    worker_environment,
)
from poolq_shared.errors import ParameterMismatch
from poolq_shared.host.cores import cpu_name, usable_cores
from poolq_shared.host.gpus import list_gpus
from poolq_shared.host.memory import parse_bytes
from poolq_shared.host.selection import has_cupy
from poolq_shared.storage import remote_store
from poolq_shared.storage.locations import is_allowed, locate


def _allowed(text: str) -> str:
    place = locate(text)
    if isinstance(place, Path):
        return str(click.Path(exists=True, file_okay=False, resolve_path=True)(place))
    with options.as_usage_error():
        remote_store(place)
        if place.is_signed or not is_allowed(str(place), [str(place)]):
            raise ParameterMismatch(f"{place}: --allow takes no credentials, query or ..")
    return str(place) if place.host else f"{place.scheme}://"


@click.command()
@click.option("-d", "--device", default="", help="CPU (default), GPU or GPU.1.")
@click.option(
    "--match", multiple=True, help="Pick the GPU whose name or UUID holds this. Repeatable."
)
@click.option(
    "--nireq",
    type=click.IntRange(0, 1024),
    default=0,
    help="How many requests run at once. Default: the best for the device.",
)
@click.option(
    "--nthreads",
    type=click.IntRange(0, 1024),
    default=0,
    help="Threads for each request. Default: its share of the cores.",
)
@click.option("--cores", default="", metavar="LIST", help="The cores to run on, such as 0-3,8.")
@click.option(
    "--affinity",
    type=click.Choice(["none", "big", "little"]),
    default="none",
    help="The kind of core to take first.",
)
@click.option(
    "--memory",
    type=parse_bytes,
    metavar="SIZE",
    help="For all its requests, such as 4GB; larger jobs are tiled. Default: half the host's.",
)
@click.option(
    "--allow",
    multiple=True,
    type=_allowed,
    metavar="FOLDER",
    help="A folder or a URL whose files it may read and write itself. Repeatable. Default: none.",
)
@click.option(
    "--lease",
    type=click.FloatRange(0.2, 3600),
    default=DEFAULT_LEASE,
    show_default=True,
    help="Seconds of silence after which its requests run elsewhere.",
)
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    help="Of its log on standard error, which has a line for each request.",
)
@options.redis_option
def worker(redis: str | None, memory: int | None, **flags: Any) -> None:
    """Run jobs on one device, until SIGTERM or Ctrl-C."""
    with options.as_usage_error():
        parse_device(flags["device"] or "CPU")
    settings = WorkerSettings(**flags, memory=memory or 0)
    # The worker replaces this process, so signals reach it and no password stays in its arguments.
    environment = worker_environment(resolve_url(redis), settings)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # It waits for the worker.
    os.execve(WORKER_COMMAND[0], WORKER_COMMAND, environment)


@click.command()
@options.json_option
def devices(as_json: bool) -> None:
    """List this host's devices, by the names that `poolq worker -d` takes."""
    name, cores, gpus, usable = cpu_name(), usable_cores(), list_gpus(), has_cupy()
    if as_json:
        cpu = {"device": "CPU", "name": name, "cores": cores, "usable": True}
        rest = ({"device": f"GPU.{gpu.number}", **gpu._asdict(), "usable": usable} for gpu in gpus)
        print(json.dumps([cpu, *rest]))
        return
    rows = [(f"GPU.{gpu.number}", gpu.name, human_bytes(gpu.memory), gpu.uuid) for gpu in gpus]
    print(table(("Device", "Name", "Size", "UUID"), [("CPU", name, f"{cores} cores", ""), *rows]))
    if gpus and not usable:
        say(f"The GPUs need CuPy; {CUPY_FIX}")
