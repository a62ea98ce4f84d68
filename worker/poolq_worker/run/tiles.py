"""Runs one tile of a job, or a whole job that this worker has to cut for itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from poolq_shared.arrays import boxes
from poolq_shared.arrays.dtypes import DTYPES, Array
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.host.memory import LEAST_MEMORY
from poolq_shared.ledger.attempts import Finished
from poolq_shared.limits import MAX_FILE_BYTES
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.pooling.plan import Plan, plan
from poolq_shared.profile import Stage, Stopwatch, totals
from poolq_shared.status import StatusCode
from poolq_shared.tiling.sizing import fits, whole_weight
from poolq_shared.tiling.tiles import Supply, Tile, held_by, supply_of
from poolq_shared.wire.messages import JobSpec, Result, Target
from poolq_shared.wire.precision import for_travel
from poolq_worker.engine import engine_for, pool_tile
from poolq_worker.engine.interface import Profiled
from poolq_worker.run.faults import failed, fault_of
from poolq_worker.run.files import check_target, open_input
from poolq_worker.run.work import Work


def exceeds_memory(work: Work, spec: JobSpec) -> bool:
    """Its producer cuts a job for the workers that are live, but a smaller one may join later."""
    assert spec.x is not None
    if spec.x.nbytes < LEAST_MEMORY:
        return False
    return not fits(whole_weight(_plan(work, spec)), work.memory)


def run_in_tiles(work: Work, spec: JobSpec, inputs: Inputs, load: Stage) -> Finished:
    try:
        if spec.tile is not None and spec.target is not None:
            stages = _into_file(work, spec, spec.target, spec.tile)
            return Finished(Result(spec.index, StatusCode.OK), (), totals([load, *stages]))
        arrays, stages = _into_memory(work, spec, inputs)
    except Exception as error:
        return failed(spec, fault_of(error, work.device))
    stays = (spec.tile and spec.tile.piece) or (spec.target and spec.target.by_worker)
    tensors, arrays = zip(*(for_travel(a, work.halve and not stays) for a in arrays), strict=True)
    result = Result(spec.index, StatusCode.OK, "", tensors, spec.target, tile=spec.tile)
    return Finished(result, arrays, totals([load, *stages]))


def put_tile(work: Work, spec: JobSpec, assembly: DiskAssembly, tile: Tile) -> list[Stage]:
    """Pools a tile of the job's file, or of a level that is finished, into the output."""
    whole = assembly.steps[tile.step].plan
    if tile.step:
        arrays, stages = _pool(work, whole, tile, assembly.supply(tile.step))
    else:
        with open_input(spec, work.pooling, work.allow) as source:
            arrays, stages = _pool(work, whole, tile, Supply(source.shape, source.read))
    watch = Stopwatch()
    assembly.put(tile, arrays)
    return [*stages, watch.stage("store", "file")]


def _into_file(work: Work, spec: JobSpec, target: Target, tile: Tile) -> Sequence[Stage]:
    check_target(target, work.allow, tiled=True)
    return put_tile(work, spec, DiskAssembly.find(target), tile)


def _into_memory(work: Work, spec: JobSpec, inputs: Inputs) -> Profiled:
    whole = _plan(work, spec)
    tile = spec.tile or Tile(boxes.whole(whole.output_shape))
    with _supply(work, spec, whole, tile, inputs) as supply:
        first, stages = _pool(work, whole, tile, supply)
    arrays: list[Array] = [*first]
    for _ in range(tile.deeper):
        level = plan(work.pooling, arrays[-1].shape, arrays[-1].dtype)
        tile = Tile(boxes.whole(level.output_shape))
        (array,), more = _pool(work, level, tile, supply_of(Inputs(arrays[-1])))
        arrays, stages = [*arrays, array], [*stages, *more]
    return Profiled(arrays, stages)


@contextmanager
def _supply(work: Work, spec: JobSpec, whole: Plan, tile: Tile, inputs: Inputs) -> Iterator[Supply]:
    supply = supply_of(inputs) if spec.tile is None else held_by(whole, tile, spec.whole, inputs)
    if inputs.x is not None:
        yield supply
        return
    with open_input(spec, work.pooling, work.allow) as source:
        yield supply._replace(shape=source.shape, read=source.read)


def _plan(work: Work, spec: JobSpec) -> Plan:
    assert spec.x is not None
    dtype = DTYPES["float32" if spec.x.halved else spec.x.dtype]
    return plan(work.pooling, spec.whole or spec.x.shape, dtype, MAX_FILE_BYTES)


def _pool(work: Work, whole: Plan, tile: Tile, supply: Supply) -> Profiled:
    return pool_tile(engine_for(work.device), work.tuning, whole, tile, supply, work.memory)
