"""The producer's way into the ledger: reserve room in Redis, store the inputs, record a request."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec

from poolq_shared.config.model_config import ModelConfig, config_to_dict
from poolq_shared.config.routing import routing_of
from poolq_shared.errors import InferCancelled, NotFound, RequestBusy
from poolq_shared.ledger.connection import Full, Server
from poolq_shared.ledger.keys import batch_of_store
from poolq_shared.ledger.stores import Field, writes
from poolq_shared.pooling.pooling import Pooling, pooling_to_dict
from poolq_shared.status import StatusCode
from poolq_shared.wire.messages import (
    FORMAT,
    JobSpec,
    Report,
    Request,
    Result,
    encode,
    encode_report,
    tally_of,
)

# A request this small is reserved, stored and recorded in one round trip. If there turns out to be
# no room, its bytes are dropped again.
_HOPEFUL_BYTES = 2**18


@dataclass(frozen=True)
class NewRequest:
    """A request to record. Its jobs are those of `batch` from number `first` on."""

    batch: str
    first: int
    jobs: list[JobSpec]
    pooling: Pooling | None  # None only if it has no job.
    config: ModelConfig
    gate: str  # Names the requests that share one `max_async_requests`.
    fields: Sequence[Field] = ()  # The jobs' tensors.
    settled: Sequence[Result] = ()  # The jobs that the producer refused, or found done already.
    tensor_room: int = 0  # Bytes that the jobs' inputs and outputs will take.
    growing: bool = False  # Whether more requests may follow, until the batch is sealed.
    parent: str = ""  # The request that it is a tile of.
    later: int = 0  # The tiles of that job that are still to come.
    format: int = FORMAT  # Tiles have that of their job, so whoever can run it can run them.

    @property
    def id(self) -> str:
        return f"{self.batch}:{self.first}"

    @property
    def indices(self) -> range:
        followers = sum([len(job.followers.files) for job in self.jobs if job.followers])
        return range(self.first, self.first + len(self.jobs) + followers)

    @cached_property
    def description(self) -> bytes:
        pooling = pooling_to_dict(self.pooling) if self.pooling else {}
        return encode(Request(self.format, pooling, config_to_dict(self.config), self.jobs))

    @property
    def room(self) -> int:
        """The bytes of Redis's memory that are reserved for it."""
        return self.tensor_room + len(self.description)


class NoRoom(NamedTuple):
    """Why a request must wait."""

    stalled: bool  # No request is in progress, or Redis itself is full.
    cursor: bytes  # The latest time that room was freed, for `await_room`.


def record(server: Server, new: NewRequest, budget: int, *, block: bool) -> NoRoom | None:
    """Records the request if there is room for it."""
    try:
        return server.persist(lambda: _record_once(server, new, budget, block))
    except Full:
        server.run(
            "release", server.keys.inputs(new.id), ""
        )  # Drops whatever part of it was stored.
        return NoRoom(stalled=True, cursor=b"$")


def seal(server: Server, batch: str) -> None:
    """Says that the batch has all its jobs."""
    server.call("HDEL", server.keys.batch(batch), "growing", lasting=True)


def await_room(server: Server, full: NoRoom, seconds: float) -> bool:
    """Blocks until some room is freed. Returns whether any was."""
    wait = max(1, int(seconds * 1000))
    return bool(server.call("XREAD", "BLOCK", wait, "STREAMS", server.keys.freed, full.cursor))


def room_taken(server: Server) -> int:
    return int(server.call("HGET", server.keys.room, "total") or 0)


def room_by_batch(server: Server) -> Counter[str]:
    """The bytes that each batch holds."""
    flat = server.call("HGETALL", server.keys.room)
    held: Counter[str] = Counter()
    for store, size in zip(flat[::2], flat[1::2], strict=True):
        if store != b"total":
            held[batch_of_store(store.decode())] += int(size)
    return held


def _record_once(server: Server, new: NewRequest, budget: int, block: bool) -> NoRoom | None:
    routing = routing_of(new.config)
    inputs = server.keys.inputs(new.id)
    fields = [("request", new.description), *new.fields]
    reserve = (new.batch, new.first, inputs, new.room, budget, new.gate)
    settled = {result.index for result in new.settled}
    refused = sum(result.status != StatusCode.OK for result in new.settled)
    indices = new.indices
    request = {
        "format": str(new.format),
        "id": new.id,
        "batch": new.batch,
        "inputs": inputs,
        "jobs": " ".join([str(index) for index in indices if index not in settled]),
        "gate": new.gate,
        "limit": str(routing.limit),
        "routes": " ".join(routing.routes),
        "ordered": str(int(routing.ordered)),
        "priority": routing.priority,
        "queue_timeout": f"{routing.queue_timeout:g}" if routing.queue_timeout else "",
        "time_limit": f"{routing.time_limit:g}",
    }
    tiling = new.jobs[0].tiling if new.jobs else None  # A tiled job has a request to itself.
    if tiling is not None:
        request["tiles"] = tiling.batch
    if new.parent:
        request["parent"] = new.parent
    counts = (new.first, len(indices), len(fields), len(settled), refused)
    flags = (int(tiling is not None and tiling.fed), int(new.growing))
    report = Report([*new.settled])
    tally = tally_of(report) if settled else ""
    submit = (
        msgspec.json.encode(request),
        *counts,
        encode_report(report),
        *flags,
        tally,
        new.later,
    )

    if block and sum([len(chunk) for _, chunk in fields]) <= _HOPEFUL_BYTES:
        hopeful = [
            ("EVALSHA", server.script("reserve").sha, 0, *reserve, 0),
            *writes(inputs, fields),
        ]
        if server.run_once("submit", *submit, after=hopeful, lasting=True) == b"recorded":
            return None
    while True:
        answer, *detail = server.run_once("reserve", *reserve, 0 if block else routing.limit)
        if answer == b"recorded":  # By a try whose reply was lost, so perhaps on no replica yet.
            answer = server.run_once("submit", *submit, lasting=True)
        elif answer == b"reserved":
            *earlier, last = writes(inputs, fields)
            for write in earlier:
                server.run_once("reserve", *reserve, 0, after=[write])
            answer = server.run_once("submit", *submit, after=[last], lasting=True)
        match answer:
            case b"recorded":
                return None
            case b"wait" | b"stalled":
                return NoRoom(answer == b"stalled", detail[0])
            case b"gate":
                raise RequestBusy(
                    f"max_async_requests is {routing.limit}, and that many of this client's jobs "
                    "are unfinished; wait for one, or submit with block=True"
                )
            case b"stopped":
                raise InferCancelled(f"batch {new.batch} was cancelled while it was submitted")
            case b"lost":
                raise NotFound(f"Redis has lost batch {new.batch}; submit it again")
