"""Reading a batch from the ledger, cancelling it, and freeing what it keeps."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from poolq_shared.config.routing import start_a_worker
from poolq_shared.errors import InferNotStarted, NotFound, PoolqError, ResultNotReady
from poolq_shared.ledger.connection import Server
from poolq_shared.wire.messages import Report, check_format, decode_report

# Requests that one script cancels, so that Redis is never held for long.
_CANCEL_STEP = 100

Note = Literal[
    "growing",  # When its producer last added to it. Sealing the batch removes this.
    "trimmed",  # It is a stream, whose reader has dropped outcomes.
    "stacked",  # The recipe of the matrix that it wrote. No later look at it writes that again.
    "retried",  # The batch that took over its failed jobs.
    "uncollected",  # It was detached, and `poolq wait` is still to write its files.
]


class Entry(NamedTuple):
    """One entry of a batch's stream: the outcomes that one step of the ledger recorded."""

    position: tuple[int, int]
    report: Report
    request: str
    inputs: str
    outputs: str
    attempts: int
    worker: str | None
    device: str | None
    started: float | None
    finished: float
    encoded: bytes  # Its report.


def unknown(name: str) -> NotFound:
    return NotFound(f"{name:.100} is not in Redis: the id is wrong or expired, or Redis lost it")


def size_of(server: Server, batch: str) -> int | None:
    """How many jobs of the batch are recorded, or None if the batch is not."""
    version, size = server.call("HMGET", server.keys.batch(batch), "format", "size")
    if size is None:
        return None
    check_format(int(version))
    return int(size)


def read_entries(server: Server, batch: str, after: tuple[int, int], block: float) -> list[Entry]:
    """The entries after a position, blocking up to `block` seconds for the first."""
    wait = ("BLOCK", max(1, round(block * 1000))) if block > 0 else ()
    stream = ("STREAMS", server.keys.outcomes(batch), "{}-{}".format(*after))
    reply = server.call("XREAD", "COUNT", 256, *wait, *stream, lasting=True)
    return [_entry(*item) for item in reply[0][1]] if reply else []


def pending_reason(server: Server, batch: str, index: int) -> PoolqError | None:
    """Why a job has no outcome, or None if it has one."""
    state, detail = (part.decode() for part in server.run("job_state", batch, index))
    job = f"job {batch}-{index}"
    match state:
        case "unknown":
            return unknown(job)
        case "running":
            return ResultNotReady(f"{job} is running on {detail}")
        case "tiled":
            return ResultNotReady(f"{job} is running as tiles, {detail} of which are done")
        case "queued":
            return InferNotStarted(f"{job} is queued")
        case "unserved":
            return InferNotStarted(f"{job} is queued, and {start_a_worker(detail.split())}")
    return None


def cancel_job(server: Server, batch: str, index: int) -> bool:
    return bool(server.run("cancel", batch, index, secrets.token_hex(8), lasting=True))


def cancel_batch(server: Server, batch: str) -> int:
    """Also stops the tiles of a job that its producer is still cutting."""
    total = _cancel_requests(server, batch)
    tiled = server.call("SMEMBERS", server.keys.tiled(batch))
    return total + sum(bool(_cancel_requests(server, tiles.decode())) for tiles in tiled)


def _cancel_requests(server: Server, batch: str) -> int:
    """From the last to the first, so that no held one is released meanwhile."""
    total = 0
    while True:
        requests = server.call("ZREVRANGE", server.keys.open_requests(batch), 0, -1)
        cancelled = sum(
            server.run(
                "cancel", batch, "", "", *requests[start : start + _CANCEL_STEP], lasting=True
            )
            for start in range(0, len(requests) or 1, _CANCEL_STEP)
        )
        if not cancelled:  # Otherwise a pack may have been split since it was listed.
            return total
        total += cancelled


def release(server: Server, store: str, jobs: Iterable[int], *, written_for: str = "") -> None:
    """Frees the tensors that a store keeps for these jobs, perhaps as files of a batch."""
    server.run("release", store, " ".join(map(str, jobs)), *filter(None, [written_for]))


def was_written(server: Server, batch: str, index: int) -> bool:
    """Whether some handle has written the job's output to its file."""
    return bool(server.call("GETBIT", server.keys.written(batch), index))


def note(server: Server, batch: str, name: Note, value: str) -> None:
    server.run("note", batch, name, value, lasting=True)


def noted(server: Server, batch: str, name: Note) -> str:
    """Empty if there is no such note."""
    return bytes(server.call("HGET", server.keys.batch(batch), name) or b"").decode()


def kept_for_retry(
    server: Server, store: str, jobs: Sequence[int]
) -> tuple[bytes | None, set[int]]:
    """A store's request, and those of these failed jobs that have not been retried."""
    description, *marks = server.call(
        "HMGET", store, "request", *(f"released:{job}" for job in jobs)
    )
    return description, {
        job for job, mark in zip(jobs, marks, strict=True) if description and not mark
    }


def trim(server: Server, batch: str, before: tuple[int, int]) -> None:
    """Drops outcomes that nobody will read again."""
    note(server, batch, "trimmed", "1")
    server.call("XTRIM", server.keys.outcomes(batch), "MINID", "{}-{}".format(*before))


def _entry(position: bytes, flat: list[bytes]) -> Entry:
    fields = dict(zip(flat[::2], flat[1::2], strict=True))
    milliseconds, number = position.split(b"-")
    return Entry(
        (int(milliseconds), int(number)),
        decode_report(fields[b"report"]),
        fields[b"request"].decode(),
        fields[b"inputs"].decode(),
        fields[b"outputs"].decode(),
        int(fields[b"attempts"]),
        fields[b"worker"].decode() or None,
        fields[b"device"].decode() or None,
        float(fields[b"started"]) if fields[b"started"] else None,
        float(fields[b"finished"]),
        fields[b"report"],
    )


def entries(server: Server, batch: str) -> Iterator[Entry]:
    position = (0, 0)
    while found := read_entries(server, batch, position, 0):
        yield from found
        position = found[-1].position


class Count(NamedTuple):
    recorded: int
    finished: int
    failed: int  # Or cancelled.


def count(server: Server, batch: str) -> Count:
    fields = ("size", "finished", "failed", "cancelled")
    size, finished, *bad = (
        int(n or 0) for n in server.call("HMGET", server.keys.batch(batch), *fields)
    )
    return Count(size, finished, sum(bad))


def all_kept(server: Server, batch: str) -> bool:
    """Whether Redis still holds the output of every tile."""
    stores = [entry.outputs for entry in entries(server, batch)]
    return bool(stores) and server.call("EXISTS", *stores) == len(stores)
