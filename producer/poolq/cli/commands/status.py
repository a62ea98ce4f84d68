"""`poolq status`."""

import json
import sys
import time

import click
import msgspec

from poolq.cli import options
from poolq.cli.display.status_text import View, sections
from poolq.collect.outcome_reader import Feed
from poolq.job import PENDING, parse_id
from poolq.monitor.batch_status import Survey
from poolq_shared.ledger import batches, overview
from poolq_shared.ledger.address import resolve_url
from poolq_shared.ledger.connection import Server
from poolq_shared.ledger.fleet import live_workers
from poolq_shared.status import StatusCode

_WATCH_SECONDS = 1.0
_FINISHED_SHOWN = 10
_WORKER_FIELDS = ("name", "device", "pid", "slots", "busy", "memory", "allow")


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
        text = _as_json(view) if as_json else "\n\n".join(sections(view))
        print(text, flush=True)
        if not watch or (id is not None and _is_over(view)):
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
        "workers": [{name: getattr(each, name) for name in _WORKER_FIELDS} for each in workers],
        "devices": devices,
        "queues": [queue._asdict() for queue in load.queues],
        "requests": {"unfinished": load.unfinished, "running": load.running},
        "batches_unfinished": overview.count_unfinished(server),
        "room_bytes": load.room,
        "batches": [survey.with_failures(each) for each in survey.all(_FINISHED_SHOWN)],
    }


def _one(server: Server, survey: Survey, id: str) -> View:
    batch, index = parse_id(id)
    view: View = {"batches": [survey.with_failures(survey.look_up(batch, index, id))]}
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


def _is_over(view: View) -> bool:
    if "job" in view:
        return StatusCode[view["job"]["status"]] not in PENDING
    return view["batches"][0].state in ("finished", "abandoned")


def _as_json(view: View) -> str:
    plain = msgspec.to_builtins(view)
    for batch in plain["batches"]:
        del batch["progress"]  # It only moves a progress bar.
    return json.dumps(plain)
