"""Runs the jobs of a claimed request on this worker's device."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolq_shared.devices import parse_device
from poolq_shared.errors import NetworkNotRead, NotAllocated, PoolqError, Unexpected
from poolq_shared.launch import WorkerSettings
from poolq_shared.ledger.attempts import Attempt, Finished
from poolq_shared.ledger.server import Server
from poolq_shared.ledger.stores import read_jobs
from poolq_shared.messages import JobSpec, Result, decode_request, describe, failure
from poolq_shared.plan import can_stack, plan_for, stacked
from poolq_shared.pooling import Pooling
from poolq_shared.profile import Stage, Stopwatch
from poolq_shared.status import StatusCode
from poolq_shared.tensors import Inputs
from poolq_worker.engine import Tuning, engine_for
from poolq_worker.logs import log


class Loaded(NamedTuple):
    spec: JobSpec
    inputs: Inputs
    load: Stage


class Runner:
    def __init__(self, server: Server, settings: WorkerSettings) -> None:
        self.settings = settings
        self._server = server
        self._device = parse_device(settings.device)

    def run(self, attempt: Attempt) -> list[Finished]:
        """A result for each job. It raises only when Redis is out of reach."""
        try:
            pooling, specs = _read_request(attempt)
        except PoolqError as error:
            return [Finished(failure(job, error)) for job in attempt.jobs]

        finished = []
        alike: dict[object, list[Loaded]] = defaultdict(list)
        wanted = [(spec.index, spec.tensors()) for spec in specs]
        watch = Stopwatch()
        found = read_jobs(self._server, attempt.inputs, wanted)
        load = watch.stage("load", "redis").shared_by(max(len(specs), 1))
        for spec, arrays in zip(specs, found, strict=True):
            if isinstance(arrays, PoolqError):
                finished.append(_failed(spec, arrays))
            else:
                alike[spec.x, spec.mask, spec.indices].append(
                    Loaded(spec, spec.inputs(arrays), load)
                )
        for jobs in alike.values():
            finished += self._run_alike(pooling, jobs)
        return finished

    def _run_alike(self, pooling: Pooling, jobs: Sequence[Loaded]) -> list[Finished]:
        """Pools jobs of one shape in one call. If that fails, each job is tried alone."""
        try:
            return self._pool(pooling, jobs)
        except PoolqError as error:
            fault = error
        except MemoryError as error:
            fault = NotAllocated(f"the worker is out of memory: {error}")
        except Exception as error:
            log.exception("a job met a bug")
            fault = Unexpected(f"{error!r}; the log of {self.settings.name} has the traceback")
        if len(jobs) == 1:
            return [_failed(jobs[0].spec, fault)._replace(stages=[jobs[0].load])]
        return [finished for job in jobs for finished in self._run_alike(pooling, [job])]

    def _pool(self, pooling: Pooling, jobs: Sequence[Loaded]) -> list[Finished]:
        resolved, inputs = plan_for(pooling, *jobs[0].inputs), jobs[0].inputs
        if len(jobs) > 1:
            if not can_stack(resolved):
                return [finished for job in jobs for finished in self._run_alike(pooling, [job])]
            resolved = stacked(resolved, len(jobs))
            columns = zip(*(job.inputs for job in jobs), strict=True)
            inputs = Inputs._make(None if c[0] is None else np.array(c) for c in columns)
        pooled = engine_for(self._device).run(resolved, inputs, Tuning(self.settings.nthreads))
        stages = (jobs[0].load, *(stage.shared_by(len(jobs)) for stage in pooled.stages))
        outputs = (
            list(zip(*pooled.arrays, strict=True)) if len(jobs) > 1 else [tuple(pooled.arrays)]
        )
        tensors = tuple(map(describe, outputs[0]))
        return [
            Finished(Result(spec.index, StatusCode.OK, "", tensors, spec.target), arrays, stages)
            for (spec, _, _), arrays in zip(jobs, outputs, strict=True)
        ]


def _read_request(attempt: Attempt) -> tuple[Pooling, list[JobSpec]]:
    request = decode_request(attempt.description)
    specs = {spec.index: spec for spec in request.jobs if spec.x is not None}
    try:
        return Pooling(**request.pooling), [specs[job] for job in attempt.jobs]
    except (TypeError, KeyError) as error:
        raise NetworkNotRead(f"the request cannot be read: {error!r}") from error


def _failed(spec: JobSpec, error: PoolqError) -> Finished:
    if spec.source:
        error = type(error)(f"{os.fsdecode(spec.source)}: {error.message}")
    return Finished(failure(spec.index, error))
