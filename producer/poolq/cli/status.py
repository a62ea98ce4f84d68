"""`poolq status`."""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import click
import msgspec

from poolq.cli import options
from poolq.cli.batch_commands import look_up
from poolq.cli.terminal import human_bytes, human_seconds, printable, table
from poolq.feed import Feed
from poolq.job import parse_id
from poolq.survey import Standing, Survey
from poolq_shared.ledger import batches, overview
from poolq_shared.ledger.address import resolve_url
from poolq_shared.ledger.fleet import live_workers
from poolq_shared.ledger.server import Server
from poolq_shared.routing import start_a_worker

_WATCH_SECONDS = 1.0
_FINISHED_SHOWN = 10
_BATCHES_SHOWN = 30
_CAUSES_SHOWN = 5

View = dict[str, Any]


@click.command()
@click.argument("id", required=False)
@click.option("--watch", is_flag=True, help="Look each second; with an ID, until it has finished.")
@options.redis_option
@options.json_option
def status(id: str | None, watch: bool, redis: str | None, as_json: bool) -> None:
    """Show the workers, the queues and the batches; or one batch or job."""
    server = Server(resolve_url(redis))
    server.info()
    survey = Survey(server)
    while True:
        view = _fleet(server, survey) if id is None else _one(server, survey, id)
        if watch and not as_json and sys.stdout.isatty():
            click.clear()
        text = json.dumps(msgspec.to_builtins(view)) if as_json else "\n\n".join(_sections(view))
        print(text, flush=True)
        if not watch or (id is not None and view["batches"][0].state in ("finished", "abandoned")):
            return
        time.sleep(_WATCH_SECONDS)


def _fleet(server: Server, survey: Survey) -> View:
    workers, load = live_workers(server), overview.load_of(server)
    devices = [
        {
            "device": device,
            "workers": len(own := [worker for worker in workers if worker.device == device]),
            "slots": sum(worker.slots for worker in own),
            "busy": sum(worker.busy for worker in own),
        }
        for device in sorted({worker.device for worker in workers})
    ]
    return {
        "workers": workers,
        "devices": devices,
        "queues": [queue._asdict() for queue in load.queues],
        "requests": {"unfinished": load.unfinished, "running": load.running},
        "room_bytes": load.room,
        "batches": [survey.with_failures(each) for each in survey.all(_FINISHED_SHOWN)],
    }


def _one(server: Server, survey: Survey, id: str) -> View:
    view: View = {"batches": [survey.with_failures(look_up(server, id))]}
    batch, index = parse_id(id)
    if index is not None:
        view["job"] = {"id": id, **_job(Feed(server, batch), index)}
    return view


def _job(feed: Feed, index: int) -> dict[str, str]:
    """Looks without collecting anything."""
    if reason := batches.pending_reason(feed.server, feed.batch, index):
        return {"status": reason.status.name, "message": reason.message}
    while index not in feed.records:
        if not feed.refresh():
            raise batches.unknown(f"the outcome of job {index}")
    result, _ = feed.records[index]
    return {"status": result.status.name, "message": result.message}


def _sections(view: View) -> Iterator[str]:
    if "job" in view:
        yield printable("Job {id}: {status} {message}".format_map(view["job"])).rstrip()
    if "workers" in view:
        yield from _fleet_sections(view)
    if shown := view["batches"][:_BATCHES_SHOWN]:
        header = ("Batch", "State", "Done", "Tiles", "Failed", "Cancelled", "Jobs/s", "Left")
        yield table(header, map(_batch_row, shown))
    if more := len(view["batches"]) - len(shown):
        yield f"... and {more} more, which --json lists"
    yield from filter(None, ("\n".join(map(printable, _remarks(each))) for each in shown))


def _fleet_sections(view: View) -> Iterator[str]:
    if view["workers"]:
        rows = [
            (
                w.name,
                w.device,
                w.pid,
                f"{w.busy}/{w.slots}",
                human_bytes(w.memory),
                " ".join(w.allow),
            )
            for w in view["workers"]
        ]
        yield table(("Worker", "Device", "Pid", "Busy", "Memory a slot", "Allows"), rows)
        yield table(("Device", "Workers", "Slots", "Busy"), (d.values() for d in view["devices"]))
    else:
        yield "No worker is live."
    if view["queues"]:
        queues = [
            (
                q["device"],
                q["priority"],
                q["depth"],
                "" if q["served"] else start_a_worker([q["device"]]),
            )
            for q in view["queues"]
        ]
        yield table(("Queue", "Priority", "Requests", ""), queues)
    counts = "Requests: {unfinished} unfinished, {running} running".format_map(view["requests"])
    yield f"{counts}; {human_bytes(view['room_bytes'])} reserved in Redis"


def _batch_row(batch: Standing) -> tuple[object, ...]:
    return (
        batch.id,
        batch.state,
        f"{batch.finished}/{batch.jobs}",
        f"{batch.tiles_finished}/{batch.tiles}" if batch.tiles else "",
        batch.failed,
        batch.cancelled,
        ""
        if batch.rate is None
        else f"{batch.rate:,.0f}"
        if batch.rate > 99
        else f"{batch.rate:.3g}",
        "" if batch.seconds_left is None else human_seconds(batch.seconds_left),
    )


def _remarks(batch: Standing) -> Iterator[str]:
    if batch.unserved:
        yield f"{batch.id} is waiting: {batch.unserved}"
    if batch.failed:
        yield f"{batch.id} has failures:"
        for cause in (shown := batch.failures[:_CAUSES_SHOWN]):
            yield f"  {cause.count} x {cause.status}, such as: {cause.example}"
        if (others := batch.failed - sum(cause.count for cause in shown)) > 0:
            yield f"  {others} others, which poolq wait lists"
