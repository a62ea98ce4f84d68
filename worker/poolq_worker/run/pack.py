"""Runs the jobs of a claimed request on this worker's device."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from poolq_shared.arrays.inputs import Inputs
from poolq_shared.config.devices import CPU
from poolq_shared.errors import NotAllocated, PoolqError
from poolq_shared.host import shared_memory
from poolq_shared.host.shared_memory import Place
from poolq_shared.jobs.unopened import complete
from poolq_shared.ledger.attempts import Finished
from poolq_shared.ledger.stores import PLACEHOLDER, read_jobs
from poolq_shared.pooling.plan import Plan, can_stack, plan_for, stacked
from poolq_shared.profile import Stage, StageStatus, Stopwatch
from poolq_shared.status import StatusCode
from poolq_shared.storage.interface import OBJECT
from poolq_shared.wire.messages import JobSpec, Result
from poolq_shared.wire.tensors import describe, for_travel, tensor_of
from poolq_worker.engine import engine_for
from poolq_worker.run.faults import failed, fault_of
from poolq_worker.run.files import (
    check_source,
    fetch_small_objects,
    open_input,
    read_input,
    write_outputs,
)
from poolq_worker.run.tiles import exceeds_memory, run_all_in_tiles, run_in_tiles
from poolq_worker.run.work import Work

# What another device might not meet.
_DEVICE_FAULTS = (StatusCode.NOT_ALLOCATED, StatusCode.NETWORK_NOT_LOADED)
# A CPU pools them while they are still in its cache, and a GPU in as few calls as it can.
_GROUP_BYTES = {"CPU": 2**20, "GPU": 2**25}

Loaded = tuple[JobSpec, Inputs]


def run_pack(work: Work, specs: Sequence[JobSpec]) -> list[Finished]:
    """A result for each job, but for those that HETERO passes on."""
    # On the CPU, streams are threads that each take a part of the pack.
    count = min(work.tuning.streams, len(specs)) if work.device == CPU else 1
    if count > 1:
        tuning = work.tuning._replace(threads=max(1, work.tuning.threads // count))
        run = partial(_run_by_pooling, work._replace(tuning=tuning))
        parts = _streams(count).map(run, (specs[i::count] for i in range(count)))
        finished = [job for part in parts for job in part]
    else:
        finished = _run_by_pooling(work, specs)
    if work.attempt.can_pass_on:
        finished = [job for job in finished if job.result.status not in _DEVICE_FAULTS]
    return write_outputs(work.server, work.attempt, finished, work.allow)


def _run_by_pooling(work: Work, specs: Sequence[JobSpec]) -> list[Finished]:
    """Opens the jobs that their producer has not, whose files may each say their own layout."""
    fetch_small_objects(work, specs)
    finished, groups = [], defaultdict(list, {work.pooling: [s for s in specs if s.x is not None]})
    for spec in (spec for spec in specs if spec.x is None):
        try:
            with open_input(work, spec) as source:
                groups[complete(spec, work.pooling, work.config, source)].append(spec)
        except PoolqError as error:
            finished.append(failed(spec, error))
    for pooling, group in groups.items():
        finished += _Runner(work._replace(pooling=pooling)).run(group)
    return finished


def _is_to_check(spec: JobSpec) -> bool:
    """Each read of an object shows its version, and a tile's job is checked at its end."""
    return bool(spec.stamp) and spec.tile is None and (spec.history or (0, 0))[1] != OBJECT


class _Runner(NamedTuple):
    work: Work

    def run(self, specs: Sequence[JobSpec]) -> list[Finished]:
        """Files may add up to more than memory, so a few of like shape are read at a time."""
        finished, first, size = [], 0, 0
        most = min(self.work.memory // 4, _GROUP_BYTES[self.work.device.kind])
        if specs and specs[0].stamp:
            specs = sorted(specs, key=lambda spec: spec.x.shape if spec.x else ())
        for stop, spec in enumerate(specs, 1):
            size += spec.x.nbytes if spec.x and spec.stamp and not spec.tile else 0
            if size >= most or stop == len(specs):
                finished += self._run_group(specs[first:stop])
                first, size = stop, 0
        return finished

    def _run_group(self, specs: Sequence[JobSpec]) -> list[Finished]:
        work, watch = self.work, Stopwatch()
        wanted = [(spec.index, spec.tensors()) for spec in specs]
        found = read_jobs(
            work.server, work.attempt.inputs, wanted, borrow=True, fetched=work.attempt.lone_chunk
        )
        finished, large = [], []
        alike: dict[object, list[Loaded]] = defaultdict(list)
        for spec, arrays in zip(specs, found, strict=True):
            try:
                if isinstance(arrays, PoolqError):
                    raise arrays
                inputs = spec.inputs(arrays)
                if spec.tile is not None or exceeds_memory(work, spec):
                    large.append((spec, inputs))
                    continue
                if spec.stamp:
                    inputs = inputs._replace(x=read_input(work, spec))
            except PoolqError as error:
                finished.append(failed(spec, error))
            else:
                alike[inputs.x.shape, inputs.x.dtype, spec.mask, spec.indices].append(
                    (spec, inputs)
                )
        routes = {"file" if s.stamp else "shared memory" if s.output_at else "redis" for s in specs}
        load = watch.stage("load", " and ".join(sorted(routes))).shared_by(max(len(specs), 1))
        for jobs in alike.values():
            finished += self._run_alike(jobs, load)
        finished += run_all_in_tiles(work, large, load)
        read = {spec.index: spec for spec in specs if _is_to_check(spec)}
        return [self._if_unchanged(job, read.get(job.result.index)) for job in finished]

    def _if_unchanged(self, job: Finished, spec: JobSpec | None) -> Finished:
        if spec is not None and job.result.status != StatusCode.OUT_OF_BOUNDS:
            try:
                check_source(spec, self.work.allow)
            except PoolqError as error:
                return failed(spec, error)
        return job

    def _run_alike(self, jobs: Sequence[Loaded], load: Stage) -> list[Finished]:
        """Pools jobs of one shape in one call. If that fails, each job is tried alone."""
        try:
            return self._pool(jobs, load)
        except Exception as error:
            fault = fault_of(error, self.work.device)
        if len(jobs) > 1:
            return self._run_apart(jobs, load)
        if isinstance(fault, NotAllocated) and not self.work.attempt.can_pass_on:
            return [run_in_tiles(self.work, *jobs[0], load)]
        return [failed(jobs[0][0], fault)._replace(stages=[load])]

    def _run_apart(self, jobs: Sequence[Loaded], load: Stage) -> list[Finished]:
        return [finished for job in jobs for finished in self._run_alike([job], load)]

    def _pool(self, jobs: Sequence[Loaded], load: Stage) -> list[Finished]:
        inputs = jobs[0][1]
        resolved = plan_for(self.work.pooling, *inputs)
        if len(jobs) == 1 and (place := jobs[0][0].output_at):
            return [self._pool_in_place(jobs[0][0], resolved, inputs, place, load)]
        if len(jobs) > 1:
            if not can_stack(resolved):
                return self._run_apart(jobs, load)
            resolved = stacked(resolved, len(jobs))
            columns = zip(*(inputs for _, inputs in jobs), strict=True)
            inputs = Inputs._make(None if c[0] is None else np.array(c) for c in columns)
        pooled = engine_for(self.work.device).run(resolved, inputs, self.work.tuning)
        stages = (load, *(stage.shared_by(len(jobs)) for stage in pooled.stages))
        outputs = (
            list(zip(*pooled.arrays, strict=True)) if len(jobs) > 1 else [tuple(pooled.arrays)]
        )
        whole, finished = tuple(map(describe, outputs[0])), []
        for (spec, _), arrays in zip(jobs, outputs, strict=True):
            tensors = whole
            if self.work.halve and not (spec.target and spec.target.by_worker):
                tensors, arrays = zip(*(for_travel(array, True) for array in arrays), strict=True)
            result = Result(spec.index, StatusCode.OK, "", tensors, spec.target)
            finished.append(Finished(result, arrays, stages))
        return finished

    def _pool_in_place(
        self, spec: JobSpec, resolved: Plan, inputs: Inputs, place: Place, load: Stage
    ) -> Finished:
        """Pools from shared memory into it. Later attempts store their outputs in Redis."""
        engine = engine_for(self.work.device)
        engine.keep_near(shared_memory.mapped(place.segment))
        if self.work.attempt.number > 1:
            arrays, stages = engine.run(resolved, inputs, self.work.tuning)
            result = Result(
                spec.index, StatusCode.OK, "", tuple(map(describe, arrays)), spec.target
            )
            return Finished(result, arrays, (load, *stages))
        tensors = []
        for dtype in resolved.output_dtypes:
            tensors.append(tensor_of(resolved.output_shape, dtype, place))
            place = place.after(tensors[-1].nbytes)
        output, *indices = (tensor.shared() for tensor in tensors)
        arrays, stages = engine.run(resolved, inputs, self.work.tuning, output)
        for target, source in zip(indices, arrays[1:], strict=True):
            shared_memory.copy(target, source)
        result = Result(spec.index, StatusCode.OK, "", tuple(tensors), spec.target)
        stored = Stage("store", StageStatus.OPTIMIZED_OUT, "shared memory")
        return Finished(result, [PLACEHOLDER] * len(tensors), (load, *stages, stored))


@cache
def _streams(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, thread_name_prefix="poolq-stream")
