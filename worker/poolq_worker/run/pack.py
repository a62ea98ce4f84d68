"""Runs the jobs of a claimed request on this worker's device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from poolq_shared.arrays.dtypes import Array
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.config.devices import CPU
from poolq_shared.errors import NotAllocated, PoolqError
from poolq_shared.host import shared_memory
from poolq_shared.host.memory import LEAST_MEMORY
from poolq_shared.host.shared_memory import Place
from poolq_shared.ledger.attempts import Finished
from poolq_shared.ledger.connection import LedgerError
from poolq_shared.ledger.stores import PLACEHOLDER, read_jobs
from poolq_shared.outputs.matrix import as_rows
from poolq_shared.pooling.effort import first_of
from poolq_shared.pooling.plan import Plan, can_stack, plan_for, stacked
from poolq_shared.pooling.regions import regions_of
from poolq_shared.profile import Stage, StageStatus, Stopwatch
from poolq_shared.status import StatusCode
from poolq_shared.storage.interface import OBJECT
from poolq_shared.wire.messages import JobSpec, Result
from poolq_shared.wire.tensors import describe, tensor_of
from poolq_worker.engine import engine_for
from poolq_worker.run.endings import failed, fault_of, succeeded
from poolq_worker.run.files import (
    check_source,
    fetch_small_objects,
    read_input,
)
from poolq_worker.run.loading import Loaded, Opener, with_arrays
from poolq_worker.run.tiles import exceeds_memory, run_all_in_tiles, run_in_tiles
from poolq_worker.run.work import Work
from poolq_worker.run.writing import write_outputs

# What another device might not meet.
_DEVICE_FAULTS = (StatusCode.NOT_ALLOCATED, StatusCode.NETWORK_NOT_LOADED)
# A CPU pools them while they are still in its cache, and a GPU in as few calls as it can.
_GROUP_BYTES = {"CPU": 2**20, "GPU": 2**25}


def run_pack(work: Work, specs: Sequence[JobSpec]) -> list[Finished]:
    """A result for each job, but for those that HETERO passes on."""
    # On the CPU, streams are threads that each take a part of the pack.
    count = min(work.tuning.streams, len(specs)) if work.device == CPU else 1
    if count > 1:
        tuning = work.tuning._replace(threads=max(1, work.tuning.threads // count))
        run = _Runner(work._replace(tuning=tuning)).run
        parts = _streams(count).map(run, (specs[i::count] for i in range(count)))
        finished = [job for part in parts for job in part]
    else:
        finished = _Runner(work).run(specs)
    if work.attempt.can_pass_on:
        finished = [job for job in finished if job.result.status not in _DEVICE_FAULTS]
    return write_outputs(work, finished)


def _is_to_check(spec: JobSpec) -> bool:
    """Each read of an object shows its version, and a tile's job is checked at its end."""
    return bool(spec.stamp) and spec.tile is None and (spec.history or (0, 0))[1] != OBJECT


class _Runner(NamedTuple):
    work: Work

    def run(self, specs: Sequence[JobSpec]) -> list[Finished]:
        """Files may add up to more than memory, so a few of like shape are read at a time."""
        work, finished, size = self.work, [], 0
        fetch_small_objects(work, specs)
        most, opener = min(work.memory // 4, _GROUP_BYTES[work.device.kind]), Opener(work)
        if specs and specs[0].stamp:
            specs = sorted(specs, key=lambda spec: spec.stamp[0] if spec.stamp else 0)
        wanted = [(spec.index, spec.tensors()) for spec in specs]
        group, watch = list[Loaded](), Stopwatch()
        is_lone_array = len(specs) == 1 and not specs[0].stamp
        found = read_jobs(
            work.server,
            work.attempt.inputs,
            wanted,
            borrow=True,
            fetched=work.attempt.lone_chunk,
            most=max(work.memory, LEAST_MEMORY) if is_lone_array else math.inf,
        )
        for spec, arrays in zip(specs, found, strict=True):
            try:
                if isinstance(arrays, PoolqError):
                    raise arrays
                job = self._load(spec, arrays) if spec.x else opener.load(spec)
            except LedgerError:
                raise
            except Exception as error:
                job = failed(spec, fault_of(error, work.device))
            if isinstance(job, Finished):
                finished.append(job)
                continue
            group.append(job)
            size += job.inputs.x.nbytes if spec.stamp and job.inputs.x is not None else 0
            if size >= most:
                with first_of((len(specs) - len(finished)) // len(group)):
                    finished += self._run_group(group, watch)
                group, size, watch = [], 0, Stopwatch()
        finished += self._run_group(group, watch) if group else []
        read = {
            spec.index: spec
            for spec in specs
            if spec.index not in opener.checked and _is_to_check(spec)
        }
        return [self._if_unchanged(job, read.get(job.result.index)) for job in finished]

    def _load(self, spec: JobSpec, arrays: Sequence[Array]) -> Loaded:
        job = with_arrays(self.work, spec, arrays)
        if spec.stamp and spec.tile is None and not exceeds_memory(self.work, job):
            return job._replace(inputs=job.inputs._replace(x=read_input(self.work, spec)))
        return job

    def _run_group(self, jobs: Sequence[Loaded], watch: Stopwatch) -> list[Finished]:
        finished, large = [], []
        alike: dict[object, list[Loaded]] = defaultdict(list)
        for job in jobs:
            spec, (x, mask, _), poolings, table, _ = job
            if (
                spec.tile is not None
                or x is None
                or (not spec.stamp and exceeds_memory(self.work, job))
            ):
                large.append(job)
            else:
                extras = mask is None or mask.shape, spec.indices, table is None or spec.index
                alike[x.shape, x.dtype, *map(id, poolings), extras].append(job)
        routes = {
            "file" if s.stamp else "shared memory" if s.output_at else "redis" for s, *_ in jobs
        }
        load = watch.stage("load", " and ".join(sorted(routes))).shared_by(len(jobs))
        for some in alike.values():
            finished += self._run_alike(some, load)
        return finished + run_all_in_tiles(self.work, large, load) if large else finished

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
            return [run_in_tiles(self.work, jobs[0], load)]
        return [failed(jobs[0][0], fault)._replace(stages=[load])]

    def _run_apart(self, jobs: Sequence[Loaded], load: Stage) -> list[Finished]:
        return [finished for job in jobs for finished in self._run_alike([job], load)]

    def _pool(self, jobs: Sequence[Loaded], load: Stage) -> list[Finished]:
        first, count = jobs[0], len(jobs)
        work = self.work._replace(pooling=first.poolings[0])
        inputs, stages = first.inputs, [load]
        plans = [plan_for(pooling, *inputs) for pooling in first.poolings]
        if count == 1 and (place := first.spec.output_at) and not first.has_siblings:
            return [self._pool_in_place(first.spec, plans[0], inputs, place, load)]
        if count > 1:
            if not can_stack(plans[0]):
                return self._run_apart(jobs, load)
            plans = [stacked(each, count) for each in plans]
            columns = zip(*(job.inputs for job in jobs), strict=True)
            inputs = Inputs._make(None if c[0] is None else np.array(c) for c in columns)
        engine = engine_for(work.device)
        if first.has_siblings:
            regions = None if first.table is None else regions_of(first.table, plans)
            arrays, more = engine.run_each(plans, inputs, regions, work.tuning)
            row = first.spec.target and first.spec.target.row
            # Otherwise the producer joins each job's outputs, one job at a time.
            if row and row.count and count > 1 and not work.halve:
                rows = as_rows(replace(row, count=count * row.count), arrays)
                arrays = [rows.reshape(count, row.count, *row.shape)]
        else:
            arrays, more = engine.run(plans[0], inputs, work.tuning)
        stages += (stage.shared_by(count) for stage in more)
        outputs = list(zip(*arrays, strict=True)) if count > 1 else [tuple(arrays)]
        tensors = tuple(map(describe, outputs[0]))
        return [
            succeeded(work, job.spec, own, stages, job.note, tensors)
            for job, own in zip(jobs, outputs, strict=True)
        ]

    def _pool_in_place(
        self, spec: JobSpec, resolved: Plan, inputs: Inputs, place: Place, load: Stage
    ) -> Finished:
        """Pools from shared memory into it. Later attempts store their outputs in Redis."""
        engine = engine_for(self.work.device)
        for each in filter(None, (place, spec.x.place if spec.x else None)):
            engine.keep_near(shared_memory.mapped(each.segment))
        if self.work.attempt.number > 1:
            arrays, stages = engine.run(resolved, inputs, self.work.tuning)
            return succeeded(self.work, spec, arrays, (load, *stages))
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
