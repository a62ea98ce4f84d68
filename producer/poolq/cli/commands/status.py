"""`poolq status`, `metrics` and `health`, which look at a fleet."""

import json
import signal
import socket
import sys
import time

import click
import msgspec

from poolq.cli import options
from poolq.cli.display.status_text import View, sections
from poolq.cli.display.terminal import say
from poolq.client import connect
from poolq.job import PENDING, parse_id
from poolq.monitor.batch_status import Monitor
from poolq_shared.errors import GeneralError, NotFound
from poolq_shared.status import StatusCode

_WATCH_SECONDS = 1.0


@click.command()
@click.argument("id", required=False)
@click.option("--watch", is_flag=True, help="Look each second; with an ID, until it has finished.")
@options.redis_option
@options.json_option
def status(id: str | None, watch: bool, redis: str | None, as_json: bool) -> None:
    """Show the workers, the queues and the batches; or one batch or job."""
    monitor = Monitor(redis)
    while True:
        view = monitor.fleet() if id is None else _one(monitor, id)
        if watch and not as_json and sys.stdout.isatty():
            click.clear()
        text = _as_json(view) if as_json else "\n\n".join(sections(view))
        print(text, flush=True)
        if not watch or (id is not None and _is_over(view)):
            return
        time.sleep(_WATCH_SECONDS)


def _one(monitor: Monitor, id: str) -> View:
    batch, index = parse_id(id)
    view: View = {"batches": [monitor.with_failures(monitor.look_up(batch, index, id))]}
    if index is not None:
        job = monitor.job(batch, index)
        view["job"] = {"id": id, "status": job.status.name, "message": job.message}
    return view


def _is_over(view: View) -> bool:
    if "job" in view:
        return StatusCode[view["job"]["status"]] not in PENDING
    return view["batches"][0].state in ("finished", "abandoned")


def _as_json(view: View) -> str:
    plain = msgspec.to_builtins(view)
    for batch in plain["batches"]:
        del batch["progress"]  # It only moves a progress bar.
    return json.dumps(plain)


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=9808, show_default=True, help="0 picks one."
)
@options.redis_option
def metrics(host: str, port: int, redis: str | None) -> None:
    """Serve the whole fleet's Prometheus metrics, until SIGTERM or Ctrl-C."""
    from poolq.monitor.metrics import serve

    stops = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    try:
        port = serve(redis, host, port)
    except (OSError, UnicodeError) as error:
        raise GeneralError(f"cannot listen on {host}:{port}: {error}") from error
    say(f"Serving http://{host}:{port}/metrics")
    signal.sigwait(stops)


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
