"""`poolq health`."""

import socket

import click

from poolq.cli import options
from poolq.client import connect
from poolq_shared.errors import NotFound


@click.command()
@click.option("--pid", type=int, help="That of the worker, where a host runs several.")
@options.redis_option
def health(pid: int | None, redis: str | None) -> None:
    """Exit 0 if a worker of this host is live: Redis has heard from it within its lease."""
    host = socket.gethostname()
    with connect(redis) as client:
        here = [worker for worker in client.workers() if worker.name.endswith(f"@{host}")]
    names = [worker.name for worker in here if pid in (None, worker.pid)]
    if not names:
        which = "no worker" if pid is None else f"no worker with pid {pid}"
        raise NotFound(f"{which} on {host} is live; see its log")
    print(*names, sep="\n")
