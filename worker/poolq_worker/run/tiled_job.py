"""The request of a tiled job: it hands out the missing tiles, and at last records the outcome.

It runs once for each round of tiles, and keeps nothing in between, so any worker can carry it on.
"""

import math
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from poolq_shared.errors import NetworkNotRead, error_for
from poolq_shared.formats.metadata import NO_METADATA
from poolq_shared.host import threads
from poolq_shared.jobs.run_tile import run_rounds
from poolq_shared.ledger import batches, recording
from poolq_shared.ledger.attempts import Finished, still_wanted
from poolq_shared.ledger.connection import LedgerError
from poolq_shared.ledger.fleet import live_workers
from poolq_shared.limits import MAX_REQUEST_BYTES
from poolq_shared.outputs import records
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.outputs.target import Target
from poolq_shared.profile import Stage, Stopwatch, totals
from poolq_shared.status import StatusCode
from poolq_shared.tiling.tiles import Tile
from poolq_shared.wire.messages import JobSpec, Result, Tiling, encode
from poolq_worker.run.endings import failed, fault_of
from poolq_worker.run.files import allowed, check_source, check_target
from poolq_worker.run.tiles import is_remote, open_source
from poolq_worker.run.work import Work

# Tiles that are recorded in one round. Cancelling the job cancels them all in one script.
_MOST_TILES = 2048
_MOST_PACKED, _MOST_PACKED_REMOTE = 256, 32
# A small tile takes about as long as Redis does for this many requests.
_REQUESTS_PER_TILE = 24
_FULL_PAUSE = 0.2
_READ_FILE = Stage("load", exec_type="file")


def coordinate(work: Work, spec: JobSpec, tiling: Tiling) -> Finished | None:
    """The job's result, or None while it has tiles to wait for."""
    try:
        if tiling.fed:
            stages = _stages_of_tiles(work, tiling)
            if spec.history is not None:  # Workers have read its tiles by path.
                check_source(spec, work.allow)
            return Finished(
                Result(
                    spec.index,
                    StatusCode.OK,
                    target=spec.target,
                    tiling=tiling,
                    is_list=bool(spec.poolings),
                ),
                (),
                stages,
            )
        if spec.target is None:
            raise NetworkNotRead("the request cannot be read: its tiles have no output")
        return _carry_on(work, spec, tiling, spec.target)
    except LedgerError:
        raise
    except Exception as error:
        return failed(spec, fault_of(error, work.device))


def _carry_on(work: Work, spec: JobSpec, tiling: Tiling, target: Target) -> Finished | None:
    check_target(target, work.allow)
    done = Result(spec.index, StatusCode.OK, target=target)
    stages: list[Stage] | None = []
    with records.unless_done(target):
        stages = _run_rounds(work, spec, tiling, target)
    return None if stages is None else Finished(done, (), stages)


def _run_rounds(work: Work, spec: JobSpec, tiling: Tiling, target: Target) -> list[Stage] | None:
    count = batches.count(work.server, tiling.batch)
    if count.failed:
        _stages_of_tiles(work, tiling)
    if count.finished < count.recorded:  # An earlier attempt died after handing them out.
        return None
    check = partial(check_source, spec, work.allow)
    begin = partial(DiskAssembly.begin, target, bytes(tiling.blueprint), audit=not count.recorded)
    if count.recorded and is_remote(spec):
        assembly, _ = threads.together(begin, check)
    else:
        if isinstance(spec.place, Path):  # Is it shared with this host?
            allowed(next((part.name for part in tiling.decoded().parts), spec.source), work.allow)
            check()
        assembly = begin()

    def hand_out(pending: list[Tile]) -> bool:
        if len(pending) > 1:
            _hand_out(work, spec, tiling, count.recorded, pending, assembly.left())
        return len(pending) > 1

    stages = run_rounds(
        assembly, partial(open_source, work, spec, None), work.pooler.tile, hand_out, _MOST_TILES
    )
    if stages is None:
        return None
    watch = Stopwatch()
    if still_wanted(work.server, work.attempt):
        assembly.publish(check if stages or not count.recorded else lambda: None)
    stages.append(watch.stage("store", "file"))
    return totals([*_stages_of_tiles(work, tiling), _READ_FILE, *stages])


def _stages_of_tiles(work: Work, tiling: Tiling) -> list[Stage]:
    """Raises the error of the first tile that failed."""
    stages: list[Stage] = []
    for entry in batches.entries(work.server, tiling.batch):
        for result in entry.report.results:
            if result.status != StatusCode.OK:
                raise error_for(result.status, result.message)
        stages = totals([*stages, *(stage for each in entry.report.profiles for stage in each)])
    return stages


def _hand_out(
    work: Work, spec: JobSpec, tiling: Tiling, first: int, pending: Sequence[Tile], left: int
) -> None:
    if (
        spec.target is not None and work.format > 1
    ):  # A tile has no use for it, and it may be large.
        spec = replace(spec, target=replace(spec.target, metadata=NO_METADATA))
    jobs = [
        replace(spec, index=index, tiling=None, tile=tile)
        for index, tile in enumerate(pending, first)
    ]
    slots = sum(worker.slots for worker in live_workers(work.server)) or 1
    size = _pack_size(spec, len(jobs), slots)
    for at in range(0, len(jobs), size):
        pack = jobs[at : at + size]
        new = recording.NewRequest(
            batch=tiling.batch,
            first=first + at,
            jobs=pack,
            pooling=work.pooling,
            config=work.config,
            gate=tiling.gate,
            parent=work.attempt.request,
            later=left - at - len(pack),
            format=work.format,
        )
        # They hold no tensors, and only they can free the job's room: no budget applies.
        while recording.record(work.server, new, sys.maxsize, block=True):
            if not still_wanted(work.server, work.attempt):
                return
            time.sleep(_FULL_PAUSE)


def _pack_size(spec: JobSpec, tiles: int, slots: int) -> int:
    """Tiles overlap their waits only within a request, so each slot gets as few as may be.

    A slow slot hands its own back. In a large fleet, Redis must not take longer than the slots.
    """
    most = _MOST_PACKED_REMOTE if is_remote(spec) else _MOST_PACKED
    least = min(math.isqrt(tiles // _REQUESTS_PER_TILE), 2 * slots // _REQUESTS_PER_TILE)
    waves = math.ceil(tiles / (slots * most))
    size = max(math.ceil(tiles / (waves * slots)), 0 if is_remote(spec) else least)
    return max(1, min(size, MAX_REQUEST_BYTES // 2 // len(encode(spec))))
