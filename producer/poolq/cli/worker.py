"""`poolq worker`."""

import os
from typing import Any

import click

from poolq.cli import options
from poolq_shared.devices import parse_device
from poolq_shared.launch import WORKER_COMMAND, WorkerSettings
from poolq_shared.ledger.address import URL_VARIABLE, resolve_url
from poolq_shared.ledger.fleet import DEFAULT_LEASE


@click.command()
@click.option("-d", "--device", default="CPU", help="CPU (default), GPU or GPU.1.")
@click.option(
    "--nireq",
    type=click.IntRange(0, 1024),
    default=0,
    help="How many requests run at once. Default: the best for the device.",
)
@click.option(
    "--lease",
    type=click.FloatRange(0.2, 3600),
    default=DEFAULT_LEASE,
    show_default=True,
    help="Seconds of silence after which its requests run elsewhere.",
)
@options.redis_option
def worker(redis: str | None, **flags: Any) -> None:
    """Run jobs on one device, until SIGTERM or Ctrl-C."""
    with options.as_usage_error():
        parse_device(flags["device"])
    settings = WorkerSettings(**flags)
    # The worker replaces this process, so signals reach it and no password stays in its arguments.
    environment = {**os.environ, URL_VARIABLE: resolve_url(redis), **settings.to_environment()}
    os.execve(WORKER_COMMAND[0], WORKER_COMMAND, environment)
