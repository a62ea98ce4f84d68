"""`poolq wait`, `cancel` and `retry`, which act on a batch from any shell."""

import json
import math

import click

from poolq.batch import Batch
from poolq.cli import options
from poolq.cli.display.summary import announce, summarize
from poolq.cli.display.terminal import say
from poolq.cli.display.watching import watching
from poolq.collect.collector import Tracker
from poolq.collect.outcome_reader import deadline_after
from poolq.job import parse_id
from poolq.monitor.batch_status import SILENT_SECONDS, Standing, Survey
from poolq.submit.session import Session
from poolq_shared.errors import InferCancelled, ResultNotReady
from poolq_shared.ledger import batches
from poolq_shared.ledger.address import resolve_url
from poolq_shared.ledger.connection import Server

_batch_options = options.together(click.argument("id"), options.redis_option, options.json_option)


@click.command()
@_batch_options
@click.option("--timeout", type=click.FloatRange(0), help="Seconds after which to give up.")
def wait(id: str, redis: str | None, as_json: bool, timeout: float | None) -> int:
    """Wait for a batch or a job, and write the files that its workers could not.

    Ctrl-C leaves it running.
    """
    with options.as_usage_error():
        deadline = deadline_after(timeout)
    return _wait(Server(resolve_url(redis)), id, deadline, as_json)


@click.command()
@_batch_options
def cancel(id: str, redis: str | None, as_json: bool) -> None:
    """Cancel what is unfinished of a batch or a job."""
    server = Server(resolve_url(redis))
    batch, index = parse_id(id)
    _look_up(server, id)
    if index is None:
        count = batches.cancel_batch(server, batch)
    else:
        count = int(batches.cancel_job(server, batch, index))
    print(
        json.dumps({"batch": batch, "cancelled": count}) if as_json else f"Cancelled {count} jobs"
    )


@click.command()
@_batch_options
@click.option("--detach", is_flag=True, help="Print the new batch's id and exit.")
def retry(id: str, redis: str | None, as_json: bool, detach: bool) -> int:
    """Run a batch's failed jobs again as a new batch, and wait for that."""
    session = Session(resolve_url(redis))
    batch, index = parse_id(id)
    standing = _look_up(session.server, id)
    if standing.size > 1 and index is not None:
        raise click.UsageError(f"retry takes a whole batch: {batch}")
    if standing.state not in ("finished", "abandoned"):
        raise ResultNotReady(f"batch {batch} has not finished; wait for it, or cancel it")
    if not standing.failed:
        if standing.cancelled:
            raise InferCancelled("cancelled jobs are not retried; run their command again")
        say("No job has failed.")
        return (
            announce(batch, as_json=as_json)
            if detach
            else _wait(session.server, batch, math.inf, as_json)
        )
    again = Batch(session, Tracker(session.server, batch)).retry_failed()
    if detach:
        return announce(again.id, as_json=as_json)
    say(f"Retrying {len(again)} jobs as batch {again.id}")
    return _wait(session.server, again.id, math.inf, as_json)


def _look_up(server: Server, id: str) -> Standing:
    server.info()
    return Survey(server).look_up(*parse_id(id), id)


def _wait(server: Server, id: str, deadline: float, as_json: bool) -> int:
    batch, index = parse_id(id)
    size, tracker, written = _look_up(server, id).size, Tracker(server, batch), 0

    def finished() -> bool:
        nonlocal written
        tracker.write_files(tracker.arrivals[written:])
        written = len(tracker.arrivals)
        return len(tracker.records) >= tracker.size if index is None else index in tracker.records

    with watching(server, batch, size):
        is_recorded = index is not None or tracker.await_all_recorded(deadline, id)
        if not is_recorded or not tracker.wait(finished, deadline, id):
            raise ResultNotReady(f"{id} has not finished yet; it goes on")
    indices = range(tracker.size) if index is None else [index]
    code = summarize([tracker.glance(each) for each in indices], batch, as_json=as_json)
    if index is None:
        batches.note(server, batch, "uncollected", "")
    if index is None and _look_up(server, id).state == "abandoned":
        say(
            f"Its producer has been silent for over {SILENT_SECONDS} s, and may not have submitted "
            "every input. If it has died, run its command again."
        )
        return 1
    return code
