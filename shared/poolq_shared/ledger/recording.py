"""The producer's way into the ledger: reserve room, store the inputs, record the request."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.routing import route_of
from poolq_shared.errors import InferCancelled, NotFound, RequestBusy
from poolq_shared.ledger.connection import Full, Server, script_id
from poolq_shared.ledger.stores import Field, writes
from poolq_shared.ledger.tally import tally_of
from poolq_shared.status import StatusCode
from poolq_shared.wire.messages import Report, Result, Tiling, encode

# A request this small is reserved, stored and recorded in one round trip. If there turns out to be
# no room, its bytes are dropped again.
_HOPEFUL_BYTES = 2**16


@dataclass(frozen=True, slots=True)
class Draft:
    """A request that is ready to record: jobs `first` to `first + count - 1` of a batch."""

    batch: str
    first: int
    count: int
    gate: str  # Names the requests that share one `max_async_requests`.
    config: ModelConfig
    description: bytes  # The encoded `Request`.
    fields: list[Field]
    settled: list[Result]  # The jobs that the producer refused, or found done already.
    room: int  # Bytes that its inputs and outputs will take.
    growing: bool = False  # Whether more requests may follow, until the batch is sealed.
    tiling: Tiling | None = None  # That of its one job, if that is tiled.
    parent: str = ""  # The request that it is a tile of.
    later: int = 0  # The tiles of that job that are still to come.


class NoRoom(NamedTuple):
    """Why a request must wait."""

    stalled: bool  # No request is in progress, or Redis itself is full.
    cursor: bytes  # The latest time that room was freed, for `await_room`.


def record(server: Server, draft: Draft, budget: int, *, block: bool) -> NoRoom | None:
    """Records the request if there is room for it."""
    try:
        return server.persist(lambda: _record_once(server, draft, budget, block))
    except Full:
        server.run("release", _inputs(draft), "")  # Drops whatever part of it was stored.
        return NoRoom(stalled=True, cursor=b"$")


def seal(server: Server, batch: str) -> None:
    """Says that the batch has all its jobs."""
    server.call("HDEL", f"poolq:batch:{batch}", "growing")


def await_room(server: Server, full: NoRoom, seconds: float) -> bool:
    """Blocks until some room is freed. Returns whether any was."""
    wait = max(1, int(seconds * 1000))
    return bool(server.call("XREAD", "BLOCK", wait, "STREAMS", "poolq:freed", full.cursor))


def room_taken(server: Server) -> int:
    return int(server.call("HGET", "poolq:room", "total") or 0)


def room_by_batch(server: Server) -> Counter[str]:
    """The bytes that each batch holds."""
    flat = server.call("HGETALL", "poolq:room")
    held: Counter[str] = Counter()
    for store, size in zip(flat[::2], flat[1::2], strict=True):
        if store != b"total":
            held[store.decode().split(":")[2]] += int(size)
    return held


def _inputs(draft: Draft) -> str:
    return f"poolq:inputs:{draft.batch}:{draft.first}"


def _record_once(server: Server, draft: Draft, budget: int, block: bool) -> NoRoom | None:
    route = route_of(draft.config)
    inputs = _inputs(draft)
    fields = [("request", draft.description), *draft.fields]
    reserve = (draft.batch, draft.first, inputs, draft.room, budget, draft.gate)
    settled = {result.index for result in draft.settled}
    refused = sum(result.status != StatusCode.OK for result in draft.settled)
    jobs = (job for job in range(draft.first, draft.first + draft.count) if job not in settled)
    request = {
        "id": f"{draft.batch}:{draft.first}",
        "batch": draft.batch,
        "inputs": inputs,
        "jobs": " ".join(map(str, jobs)),
        "gate": draft.gate,
        "limit": str(route.limit),
        "routes": " ".join(route.routes),
        "ordered": str(int(route.ordered)),
        "priority": route.priority,
        "queue_timeout": f"{route.queue_timeout:g}" if route.queue_timeout else "",
        "time_limit": f"{route.time_limit:g}",
    }
    if draft.tiling is not None:
        request["tiles"] = draft.tiling.batch
    if draft.parent:
        request["parent"] = draft.parent
    counts = (draft.first, draft.count, len(fields), len(settled), refused)
    flags = (int(draft.tiling is not None and draft.tiling.fed), int(draft.growing))
    report = Report(draft.settled)
    tally = tally_of(report) if settled else ""
    submit = (msgspec.json.encode(request), *counts, encode(report), *flags, tally, draft.later)

    if draft.room <= _HOPEFUL_BYTES and block:
        hopeful = [("EVALSHA", script_id("reserve"), 0, *reserve, 0), *writes(inputs, fields)]
        if server.run_once("submit", *submit, after=hopeful) == b"recorded":
            return None
    while True:
        answer, *detail = server.run_once("reserve", *reserve, 0 if block else route.limit)
        if answer == b"reserved":
            *earlier, last = writes(inputs, fields)
            for write in earlier:
                server.run_once("reserve", *reserve, 0, after=[write])
            answer = server.run_once("submit", *submit, after=[last])
        match answer:
            case b"recorded":
                return None
            case b"wait" | b"stalled":
                return NoRoom(answer == b"stalled", detail[0])
            case b"gate":
                raise RequestBusy(
                    f"max_async_requests is {route.limit}, and that many of this client's jobs "
                    "are unfinished; wait for one, or submit with block=True"
                )
            case b"stopped":
                raise InferCancelled(f"batch {draft.batch} was cancelled while it was submitted")
            case b"lost":
                raise NotFound(f"Redis has lost batch {draft.batch}; submit it again")
