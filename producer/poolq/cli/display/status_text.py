"""Lays out what `poolq status` has found."""

from collections.abc import Iterator
from typing import Any

from poolq.cli.display.terminal import human_bytes, human_seconds, printable, table
from poolq.monitor.batch_status import BatchStatus
from poolq_shared.config.routing import start_a_worker

_BATCHES_SHOWN = 30
_CAUSES_SHOWN = 5

View = dict[str, Any]


def sections(view: View) -> Iterator[str]:
    if "job" in view:
        yield printable("Job {id}: {status} {message}".format_map(view["job"])).rstrip()
    if "workers" in view:
        yield from _fleet_sections(view)
    if shown := view["batches"][:_BATCHES_SHOWN]:
        header = ("Batch", "State", "Done", "Tiles", "Failed", "Cancelled", "Jobs/s", "Left")
        yield table(header, map(_batch_row, shown))
    if len(view["batches"]) > len(shown):
        yield f"... and more; {view['batches_unfinished']} are unfinished"
    yield from filter(None, ("\n".join(map(printable, _remarks(each))) for each in shown))


def _fleet_sections(view: View) -> Iterator[str]:
    if view["workers"]:
        rows = [
            (
                w["name"],
                w["device"],
                w["pid"],
                f"{w['busy']}/{w['slots']}",
                human_bytes(w["memory"]),
                " ".join(w["allow"]),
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


def _batch_row(batch: BatchStatus) -> tuple[object, ...]:
    return (
        batch.batch,
        batch.state,
        f"{batch.finished}/{batch.size}",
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


def _remarks(batch: BatchStatus) -> Iterator[str]:
    if batch.unserved:
        yield f"{batch.batch} is waiting: {batch.unserved}"
    if batch.uncollected and batch.state == "finished":
        yield f"{batch.batch} has files to write; collect them with: poolq wait {batch.batch}"
    if batch.failed:
        yield f"{batch.batch} has failures:"
        for cause in (shown := batch.failures[:_CAUSES_SHOWN]):
            yield f"  {cause.count} x {cause.status}, such as: {cause.example}"
        if (others := batch.failed - sum(cause.count for cause in shown)) > 0:
            yield f"  {others} others, which poolq wait lists"
