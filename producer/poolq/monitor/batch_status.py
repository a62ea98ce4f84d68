"""How batches stand: their progress, rate and time left, and their failures by cause."""

import re
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from poolq_shared.config.routing import start_a_worker
from poolq_shared.ledger import batches, overview
from poolq_shared.ledger.connection import Server
from poolq_shared.ledger.overview import Progress
from poolq_shared.status import StatusCode
from poolq_shared.wire.messages import Result

# A producer that has added nothing to an unsealed batch for this long has most likely died.
SILENT_SECONDS = 60
# Reads of a batch's outcomes in one look. A later look carries on from there.
_MOST_READS = 8
# What differs between two failures of one cause: the file, and the numbers.
_PARTICULARS = re.compile(r"^.*?\.\w+(?=:? )|/\S+|\d[\d,]*", re.DOTALL)


def cause_of(status: StatusCode, message: str) -> tuple[StatusCode, str]:
    return status, _PARTICULARS.sub("", message)


class Cause(msgspec.Struct):
    status: str
    count: int
    example: str


class Standing(msgspec.Struct):
    """One batch. `rate` is in jobs a second, and counts the finished share of tiled ones."""

    batch: str
    state: str  # submitting, abandoned, queued, running or finished.
    size: int
    finished: int
    ok: int
    failed: int
    cancelled: int
    tiles: int  # Of the jobs that are running as tiles.
    tiles_finished: int
    progress: float  # `finished`, plus the finished shares of those jobs.
    rate: float | None
    seconds_left: float | None
    unserved: str | None  # What to do, if it waits for a device that no worker serves.
    uncollected: bool
    failures: list[Cause] = []


class Survey:
    """Remembers how far it has read, so that looking again is cheap."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._positions: dict[str, tuple[int, int]] = {}
        self._causes: dict[str, dict[object, Cause]] = defaultdict(dict)

    def of(self, batch: str) -> Standing | None:
        return next(iter(self._standings([batch])), None)

    def look_up(self, batch: str, index: int | None, id: str) -> Standing:
        """Raises NotFound unless Redis holds the batch, or that job of it."""
        standing = self.of(batch)
        if standing is None or (index is not None and index >= standing.size):
            raise batches.unknown(id)
        return standing

    def all(self, finished: int) -> list[Standing]:
        """The unfinished batches, then the last that finished."""
        listed = overview.unfinished_batches(self._server)
        listed += overview.finished_batches(self._server, finished)
        for gone in self._causes.keys() - listed:
            del self._causes[gone]
            self._positions.pop(gone, None)
        return self._standings(list(dict.fromkeys(listed)))

    def with_failures(self, standing: Standing) -> Standing:
        causes, batch = self._causes[standing.batch], standing.batch
        for _ in range(_MOST_READS):
            if sum(cause.count for cause in causes.values()) >= standing.failed:
                break
            position = self._positions.get(batch, (0, 0))
            for entry in batches.read_entries(self._server, batch, position, 0):
                self._positions[batch] = entry.position
                _count_failures(entry.report.results, causes)
        standing.failures = sorted(causes.values(), key=lambda cause: -cause.count)
        return standing

    def _standings(self, ids: Sequence[str]) -> list[Standing]:
        found = overview.progress_of(self._server, ids)
        return [
            _standing(own, tiles)
            for own, *tiles in found
            if tiles or (own.created and not own.parent)
        ]


def _count_failures(results: Sequence[Result], causes: dict[object, Cause]) -> None:
    for result in results:
        if result.status not in (StatusCode.OK, StatusCode.INFER_CANCELLED):
            first = Cause(result.status.name, 0, result.message)
            causes.setdefault(cause_of(result.status, result.message), first).count += 1


def _standing(own: Progress, tiles: list[Progress]) -> Standing:
    size = max([own.size, *(int(each.parent.split(":")[1]) + 1 for each in tiles)])
    progress = own.finished + sum(each.finished / (each.size + each.later) for each in tiles)
    started = min((each.started for each in (own, *tiles) if each.started), default=None)
    if size > own.size or own.grown:
        heard = max(own.grown or 0, *(each.latest or each.created or 0 for each in tiles), 0)
        is_idle = all(each.finished == each.size for each in (own, *tiles))
        state = "abandoned" if is_idle and own.now - heard > SILENT_SECONDS else "submitting"
    else:
        state = "finished" if own.finished >= size else "running" if started else "queued"
    ended = own.latest if own.finished >= size and own.latest else own.now
    pooled = progress - own.settled - own.cancelled
    rate = pooled / (ended - started) if started and ended > started and pooled > 0 else None
    routes = next((each.unserved for each in (own, *tiles) if each.unserved), None)
    return Standing(
        own.id,
        state,
        size,
        own.finished,
        own.finished - own.failed - own.cancelled,
        own.failed,
        own.cancelled,
        sum(each.size + each.later for each in tiles),
        sum(each.finished for each in tiles),
        progress,
        rate,
        (size - progress) / rate
        if rate and (state == "running" or (tiles and size == 1)) and not routes
        else None,
        (routes and start_a_worker(routes)) or None,
        own.uncollected,
    )
