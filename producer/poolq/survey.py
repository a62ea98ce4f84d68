"""How batches stand: their progress, rate and time left, and their failures by cause."""

import re
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from poolq_shared.ledger import batches, overview
from poolq_shared.ledger.overview import Progress
from poolq_shared.ledger.server import Server
from poolq_shared.routing import start_a_worker
from poolq_shared.status import StatusCode

# A producer that has added nothing to an unsealed batch for this long has most likely died.
SILENT_SECONDS = 60
# Reads of a batch's outcomes in one look. A later look carries on from there.
_MOST_READS = 8
# What differs between two failures of one cause: the file, and the numbers.
_PARTICULARS = re.compile(r"^.*?\.\w+(?=:? )|/\S+|\d[\d,]*", re.DOTALL)


class Cause(msgspec.Struct):
    status: str
    count: int
    example: str


class Standing(msgspec.Struct):
    """One batch. `rate` is in jobs a second, and counts the finished share of tiled ones."""

    id: str
    state: str  # submitting, abandoned, queued, running or finished.
    jobs: int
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
    failures: list[Cause] = []


class Survey:
    """Remembers how far it has read, so that looking again is cheap."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._positions: dict[str, tuple[int, int]] = {}
        self._causes: dict[str, dict[object, Cause]] = defaultdict(dict)

    def of(self, batch: str) -> Standing | None:
        return next(
            iter(self._standings([batch, *overview.tile_batches(self._server, batch)])), None
        )

    def all(self, finished: int) -> list[Standing]:
        """The unfinished batches, then the last that finished."""
        listed = overview.unfinished_batches(self._server)
        return self._standings([*listed, *overview.finished_batches(self._server, finished)])

    def with_failures(self, standing: Standing) -> Standing:
        causes, batch = self._causes[standing.id], standing.id
        for _ in range(_MOST_READS):
            if sum(cause.count for cause in causes.values()) >= standing.failed:
                break
            for entry in batches.read_entries(
                self._server, batch, self._positions.get(batch, (0, 0)), 0
            ):
                self._positions[batch] = entry.position
                for result in entry.report.results:
                    if result.status not in (StatusCode.OK, StatusCode.INFER_CANCELLED):
                        kind = result.status, _PARTICULARS.sub("", result.message)
                        causes.setdefault(
                            kind, Cause(result.status.name, 0, result.message)
                        ).count += 1
        standing.failures = sorted(causes.values(), key=lambda cause: -cause.count)
        return standing

    def _standings(self, ids: Sequence[str]) -> list[Standing]:
        records: dict[str, Progress | None] = {}
        tiles = defaultdict(list)
        for each in overview.progress_of(self._server, list(dict.fromkeys(ids))):
            if (
                each.parent
            ):  # A producer records a job after its tiles, so its batch may be missing.
                batch = each.parent.partition(":")[0]
                records.setdefault(batch, None)
                tiles[batch].append(each)
            else:
                records[each.id] = each
        missing = [batch for batch, record in records.items() if record is None]
        records |= {each.id: each for each in overview.progress_of(self._server, missing)}
        return [_standing(batch, record, tiles[batch]) for batch, record in records.items()]


def _standing(batch: str, record: Progress | None, tiles: list[Progress]) -> Standing:
    own = record or Progress(batch, 0, 0, 0, 0, 0, 0, 0, None, None, None, "", [], tiles[0].now)
    size = max([own.size, *(int(each.parent.split(":")[1]) + 1 for each in tiles)])
    progress = own.finished + sum(each.finished / (each.size + each.later) for each in tiles)
    started = min((each.started for each in (own, *tiles) if each.started), default=None)
    if size > own.size or own.grown:
        is_silent = not tiles and own.now - (own.grown or own.now) > SILENT_SECONDS
        state = "abandoned" if is_silent and own.finished == size else "submitting"
    else:
        state = "finished" if own.finished >= size else "running" if started else "queued"
    ended = own.latest if own.finished >= size and own.latest else own.now
    pooled = progress - own.settled - own.cancelled
    rate = pooled / (ended - started) if started and ended > started and pooled > 0 else None
    routes = next((each.unserved for each in (own, *tiles) if each.unserved), None)
    return Standing(
        batch,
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
        (size - progress) / rate if rate and own.finished < size and not routes else None,
        (routes and start_a_worker(routes)) or None,
    )
