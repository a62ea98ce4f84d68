"""The request of a tiled job: it hands out the missing tiles, and at last records the outcome.

It keeps nothing between its turns, so each may fall to any worker.
"""

import sys
import time
from collections.abc import Sequence

from msgspec.structs import replace

from poolq_shared.config.model_config import config_to_dict
from poolq_shared.errors import NetworkNotRead, PoolqError, error_for
from poolq_shared.ledger import recording, tiles
from poolq_shared.ledger.attempts import Finished, still_wanted
from poolq_shared.ledger.connection import Unreachable
from poolq_shared.outputs import records as outputs
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.pooling.pooling import pooling_to_dict
from poolq_shared.profile import Stage, Stopwatch, totals
from poolq_shared.status import StatusCode
from poolq_shared.tiling.tiles import Tile
from poolq_shared.wire.messages import FORMAT, JobSpec, Request, Result, Target, Tiling, encode
from poolq_worker.run.faults import failed, fault_of
from poolq_worker.run.files import check_target, unchanged_source
from poolq_worker.run.tiles import put_tile
from poolq_worker.run.work import Work

# Tiles that are recorded in one turn. Cancelling the job cancels them all in one script.
_MOST_TILES = 2048
_FULL_PAUSE = 0.2
_READ_FILE = Stage("load", exec_type="file")


def coordinate(work: Work, spec: JobSpec, tiling: Tiling) -> Finished | None:
    """The job's result, or None while it has tiles to wait for."""
    try:
        if tiling.fed:
            result = Result(spec.index, StatusCode.OK, target=spec.target, tiling=tiling)
            return Finished(result, (), _stages_of_tiles(work, tiling))
        if spec.target is None:
            raise NetworkNotRead("the request cannot be read: its tiles have no output")
        return _carry_on(work, spec, tiling, spec.target)
    except Unreachable:
        raise
    except Exception as error:
        return failed(spec, fault_of(error, work.device))


def _carry_on(work: Work, spec: JobSpec, tiling: Tiling, target: Target) -> Finished | None:
    """An earlier attempt, or another run of the same job, may finish the output at any moment."""
    check_target(target, work.allow, tiled=True)
    done = Result(spec.index, StatusCode.OK, target=target)
    try:
        stages = [] if outputs.is_current(target) else _take_turn(work, spec, tiling, target)
    except PoolqError:
        if not outputs.is_current(target):
            raise
        stages = []
    return None if stages is None else Finished(done, (), stages)


def _take_turn(work: Work, spec: JobSpec, tiling: Tiling, target: Target) -> list[Stage] | None:
    count = tiles.count(work.server, tiling.batch)
    if count.failed:
        _stages_of_tiles(work, tiling)
    if count.finished < count.recorded:  # An earlier attempt died after handing them out.
        return None
    unchanged_source(spec, work.allow)
    assembly, stages = DiskAssembly.begin(target, tiling.blueprint), [_READ_FILE]
    while pending := assembly.pending(_MOST_TILES):
        if len(pending) > 1:
            _hand_out(work, spec, tiling, count.recorded, pending, assembly.left(pending[0].step))
            return None
        stages += put_tile(work, spec, assembly, pending[0])
    watch = Stopwatch()
    if still_wanted(work.server, work.attempt):
        assembly.publish()
    stages.append(watch.stage("store", "file"))
    return totals([*_stages_of_tiles(work, tiling), *stages])


def _stages_of_tiles(work: Work, tiling: Tiling) -> list[Stage]:
    """Raises the error of the first tile that failed."""
    stages: list[Stage] = []
    for entry in tiles.entries(work.server, tiling.batch):
        for result in entry.report.results:
            if result.status != StatusCode.OK:
                raise error_for(result.status, result.message)
        stages = totals([*stages, *(stage for each in entry.report.profiles for stage in each)])
    return stages


def _hand_out(
    work: Work, spec: JobSpec, tiling: Tiling, first: int, pending: Sequence[Tile], left: int
) -> None:
    pooling, config = pooling_to_dict(work.pooling), config_to_dict(work.config)
    for index, tile in enumerate(pending, first):
        job = replace(spec, index=index, tiling=None, tile=tile)
        description = encode(Request(FORMAT, pooling, config, [job]))
        draft = recording.Draft(
            batch=tiling.batch,
            first=index,
            count=1,
            gate=tiling.gate,
            config=work.config,
            description=description,
            fields=[],
            settled=[],
            room=len(description),
            parent=work.attempt.request,
            later=left - (index - first + 1),
        )
        # They hold no tensors, and only they can free the job's room: no budget applies.
        while recording.record(work.server, draft, sys.maxsize, block=True):
            if not still_wanted(work.server, work.attempt):
                return
            time.sleep(_FULL_PAUSE)
