"""`poolq wait`, `cancel` and `retry`, which act on a batch from any shell."""

import json
import time

import click

from poolq.batch import Batch
from poolq.cli import options
from poolq.cli.summary import announce, summarize
from poolq.cli.terminal import say
from poolq.cli.watching import watching
from poolq.feed import deadline_after
from poolq.job import parse_id
from poolq.session import Session
from poolq.survey import Standing, Survey
from poolq.tracker import Tracker
from poolq_shared.errors import ResultNotReady
from poolq_shared.ledger import batches, overview
from poolq_shared.ledger.address import resolve_url
from poolq_shared.ledger.server import Server

_SUBMITTING_PAUSE = 0.2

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
    look_up(server, id)
    if index is not None:
        count = int(batches.cancel_job(server, batch, index))
    else:
        count = batches.cancel_batch(server, batch)
        for tiles in overview.tile_batches(server, batch):  # Its producer is still streaming them.
            count += bool(batches.cancel_batch(server, tiles))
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
    if look_up(session.server, id).jobs > 1 and index is not None:
        raise click.UsageError(f"retry takes a whole batch: {batch}")
    again = Batch(session, Tracker(session.server, batch)).retry_failed()
    if detach:
        return announce(again.id, as_json=as_json)
    say(f"Retrying {len(again)} jobs as batch {again.id}")
    return _wait(session.server, again.id, deadline_after(None), as_json)


def look_up(server: Server, id: str) -> Standing:
    """Raises NotFound unless Redis holds the batch or the job."""
    server.info()
    batch, index = parse_id(id)
    standing = Survey(server).of(batch)
    if standing is None or standing.id != batch or (index is not None and index >= standing.jobs):
        raise batches.unknown(id)
    return standing


def _wait(server: Server, id: str, deadline: float, as_json: bool) -> int:
    batch, index = parse_id(id)
    standing, tracker, written = look_up(server, id), Tracker(server, batch), 0

    def finished() -> bool:
        nonlocal written
        tracker.write_files(tracker.arrivals[written:])
        written = len(tracker.arrivals)
        return len(tracker.records) >= tracker.size if index is None else index in tracker.records

    with watching(server, batch, standing.jobs):
        while standing.state == "submitting" and index is None and time.monotonic() < deadline:
            time.sleep(_SUBMITTING_PAUSE)
            standing = look_up(server, id)
        tracker.confirm(id)
        is_whole = index is not None or standing.state != "submitting"
        if not is_whole or not tracker.wait(finished, deadline, id):
            raise ResultNotReady(f"{id} has not finished yet; it goes on")
    indices = range(tracker.size) if index is None else [index]
    code = summarize([tracker.glance(each) for each in indices], batch, as_json=as_json)
    if standing.state == "abandoned" and index is None:
        say("Its producer stopped before it had submitted every input; run that command again.")
        return 1
    return code
