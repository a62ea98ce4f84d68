"""Runs one tile of a job, or a whole job that this worker has to cut for itself."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

from poolq_shared.arrays import boxes
from poolq_shared.arrays.dtypes import DTYPES
from poolq_shared.config.devices import CPU
from poolq_shared.host import threads
from poolq_shared.host.cores import with_cores
from poolq_shared.host.memory import LEAST_MEMORY
from poolq_shared.jobs.input_files import open_image
from poolq_shared.jobs.run_tile import run_tile
from poolq_shared.ledger.attempts import Finished
from poolq_shared.limits import MAX_FILE_BYTES
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.outputs.target import Target
from poolq_shared.pooling.effort import first_of
from poolq_shared.pooling.plan import Plan, plan
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.pooling.regions import regions_of
from poolq_shared.profile import Stage, totals
from poolq_shared.status import StatusCode
from poolq_shared.storage.locations import Url
from poolq_shared.tiling.blueprint import Image
from poolq_shared.tiling.levels import with_halo
from poolq_shared.tiling.sizing import TILE_BYTES, fits, untiled_bytes
from poolq_shared.tiling.tiles import TileSource, source_of, source_of_tile, whole_tile
from poolq_shared.wire.messages import JobSpec, Result
from poolq_worker.run.endings import failed, fault_of, succeeded
from poolq_worker.run.files import check_target, of_part, open_input
from poolq_worker.run.loading import Loaded
from poolq_worker.run.work import Work

# Enough for one to be pooled while the others read and sync. Waiting for a store takes no core,
# but local files do, so there a slot with few threads runs fewer.
_MOST_AT_ONCE, _FEWEST_AT_ONCE = 4, 3
# After this long, the rest of a pack of tiles goes back to the queue. So a claim takes as many as
# its worker's speed allows, and a cancel or a higher priority never waits for long.
_TURN_SECONDS = 2.0
# A pack that will end within this many turns goes on: alone, its last tiles would overlap nothing.
_MOST_TURNS = 1.5


def exceeds_memory(work: Work, job: Loaded) -> bool:
    """Its producer cuts a job for the workers that are live, but a smaller one may join later."""
    assert job.spec.x is not None
    if job.spec.x.nbytes < LEAST_MEMORY:
        return False
    return not fits(max(map(untiled_bytes, _plans(job))), work.memory)


def is_remote(spec: JobSpec) -> bool:
    return isinstance(spec.place, Url) or (
        spec.target is not None and isinstance(spec.target.file, Url)
    )


def run_all_in_tiles(work: Work, jobs: Sequence[Loaded], load: Stage) -> list[Finished]:
    """Tiles that wait for a store or a disk run a few at once, and take turns at a CPU's engine."""
    find = cache(DiskAssembly.find)
    count, spec, cores = 1, jobs[0][0] if jobs else None, work.tuning.threads
    if spec is not None and spec.tile is not None and len(jobs) > 1:
        local = min(_MOST_AT_ONCE, max(_FEWEST_AT_ONCE, cores // 2))
        most = _MOST_AT_ONCE if is_remote(spec) else local
        size = (
            math.prod(boxes.shape_of(spec.tile.box)) * DTYPES[spec.x.dtype].itemsize
            if spec.x
            else 0
        )
        count = min(most, max(1, work.memory // (4 * max(size, TILE_BYTES))))
        work = work._replace(memory=work.memory // count)
        if work.device == CPU:
            work = work._replace(turn=threading.RLock())
        else:  # Each fills its own pinned memory, on its share of the threads.
            work = work._replace(tuning=work.tuning._replace(threads=-(-cores // count)))

    started, turn = time.monotonic(), min(_TURN_SECONDS, work.config.time_limit / 4)
    is_over = threading.Event()

    def run(at: int) -> Finished:
        job, turns = jobs[at], (time.monotonic() - started) / turn
        if at and turns > 1 and turns * len(jobs) / at > _MOST_TURNS:
            is_over.set()
        if at and job.spec.tile is not None and is_over.is_set():
            return Finished(Result(job.spec.index, StatusCode.INFER_NOT_STARTED))
        with with_cores(cores if len(jobs) > 1 else 0), first_of(len(jobs) - at):
            return run_in_tiles(work, job, load, find)

    return threads.gather(run, range(len(jobs)), count)


def run_in_tiles(
    work: Work,
    job: Loaded,
    load: Stage,
    find: Callable[[Target], DiskAssembly] = DiskAssembly.find,
) -> Finished:
    spec, inputs = job.spec, job.inputs
    try:
        if spec.tile is not None and spec.target is not None:
            check_target(spec.target, work.allow)
            into = find(spec.target).twin()
            plans, source = into.plans_of(spec.tile), partial(open_source, work, spec, None)
            # Two that share one core would end together, and leave it idle while both sync.
            turn = work.turn if work.tuning.threads == 1 and not is_remote(spec) else None
            _, stages = run_tile(plans, spec.tile, source, work.pooler.tile, into, turn=turn)
            return Finished(Result(spec.index, StatusCode.OK), (), totals([load, *stages]))
        plans = _plans(job)
        if job.has_siblings:
            regions = None if job.table is None else regions_of(job.table, plans)
            with open_source(work, spec, source_of(inputs), None) as whole:
                made, more = work.pooler.siblings(plans, regions, whole)
            return succeeded(work, spec, made, totals([load, *more]), job.note)
        for pooling in spec.deeper:
            above = plans[-1]
            plans.append(
                plan(Pooling(**pooling), above.output_shape, above.output_dtypes[0], MAX_FILE_BYTES)
            )
        tile, held = spec.tile or whole_tile(plans[0]), source_of(inputs)
        if spec.tile is not None:
            held = source_of_tile(plans[0], with_halo(plans, tile), spec.full_shape, inputs)
        source = partial(open_source, work, spec, held)
        arrays, stages = run_tile(plans, tile, source, work.pooler.tile)
    except Exception as error:
        return failed(spec, fault_of(error, work.device))
    return succeeded(work, spec, arrays, totals([load, *stages]), job.note)


@contextmanager
def open_source(
    work: Work, spec: JobSpec, held: TileSource | None, image: Image | None
) -> Iterator[TileSource]:
    """The job's file, if its `x` did not travel, with what `held` has of a mask or indices."""
    if held is not None and not spec.stamp:
        yield held
        return
    with open_image(image, lambda part, key: open_input(work, of_part(spec, part, key))) as file:
        extras = () if held is None else (held.mask, held.indices, held.within)
        yield TileSource(file.shape, file.read, *extras)._replace(file=file)


def _plans(job: Loaded) -> list[Plan]:
    x, spec = job.inputs.x, job.spec
    shape, dtype = (
        (spec.x.shape, DTYPES["float32" if spec.x.halved else spec.x.dtype])
        if spec.x
        else (x.shape, x.dtype)
    )
    return [plan(each, spec.full_shape or shape, dtype, MAX_FILE_BYTES) for each in job.poolings]
