"""Runs the jobs of a claimed request on this worker's device."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolq_shared.devices import parse_device
from poolq_shared.dtypes import Array
from poolq_shared.errors import NetworkNotRead, NotAllocated, PoolqError, Unexpected
from poolq_shared.launch import WorkerSettings
from poolq_shared.ledger.attempts import Attempt, Finished
from poolq_shared.ledger.server import Server
from poolq_shared.ledger.stores import read_jobs
from poolq_shared.messages import JobSpec, Result, Tensor, decode_request, describe, failure
from poolq_shared.plan import plan, stacked
from poolq_shared.pooling import Pooling
from poolq_shared.status import StatusCode
from poolq_worker.engine import engine_for
from poolq_worker.logs import log


class Loaded(NamedTuple):
    spec: JobSpec
    arrays: list[Array]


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
        alike: dict[Tensor | None, list[Loaded]] = defaultdict(list)
        wanted = [(spec.index, spec.tensors()) for spec in specs]
        for spec, arrays in zip(
            specs, read_jobs(self._server, attempt.inputs, wanted), strict=True
        ):
            if isinstance(arrays, PoolqError):
                finished.append(_failed(spec, arrays))
            else:
                alike[spec.x].append(Loaded(spec, arrays))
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
            return [_failed(jobs[0].spec, fault)]
        return [finished for job in jobs for finished in self._run_alike(pooling, [job])]

    def _pool(self, pooling: Pooling, jobs: Sequence[Loaded]) -> list[Finished]:
        first = jobs[0].arrays[0]
        resolved = stacked(plan(pooling, first.shape, first.dtype), len(jobs))
        x = first[None] if len(jobs) == 1 else np.array([job.arrays[0] for job in jobs])
        pooled = engine_for(self._device).pool(resolved, x, None, self.settings.nthreads)
        tensors = (describe(pooled.output[0]),)
        return [
            Finished(Result(spec.index, StatusCode.OK, "", tensors, spec.target), (output,))
            for (spec, _), output in zip(jobs, pooled.output, strict=True)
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
