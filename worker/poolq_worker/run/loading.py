"""Loads a job: from Redis or its file, and with a plan of its own if its producer has made none."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from poolq_shared.arrays import boxes
from poolq_shared.arrays.dtypes import Array
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.config.array_keys import NO_KEYS
from poolq_shared.formats import npy
from poolq_shared.formats.interface import Source
from poolq_shared.formats.metadata import NO_METADATA
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.jobs.input_files import File
from poolq_shared.jobs.job_input import JobInput
from poolq_shared.jobs.meaning import loss_notice
from poolq_shared.jobs.planning import check_format, plan_job
from poolq_shared.jobs.prepared import PreparedJob
from poolq_shared.jobs.run_here import run_into_file, run_into_memory
from poolq_shared.ledger.attempts import Finished
from poolq_shared.outputs.matrix import RowKind, require_alike
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from poolq_shared.storage.files import read_small
from poolq_shared.tiling.sizing import fits, untiled_bytes
from poolq_shared.wire.messages import JobSpec, Result, decode_poolings
from poolq_worker.run.endings import succeeded
from poolq_worker.run.files import SMALL_BYTES, check_source, check_target, open_input, real_folder
from poolq_worker.run.work import Work


class Loaded(NamedTuple):
    spec: JobSpec
    inputs: Inputs
    poolings: tuple[Pooling, ...]
    table: Array | None = None  # Of its regions.
    note: str = ""  # What its user should be told.

    @property
    def has_siblings(self) -> bool:
        """Whether it is for `pool_each`. A tile comes with the mask that its pooling leaves."""
        is_special = self.spec.poolings or self.table is not None or self.poolings[0].skip_first
        return bool(is_special) and self.spec.tile is None


def with_arrays(work: Work, spec: JobSpec, arrays: Sequence[Array]) -> Loaded:
    """Its `x` is None if that lies in its file."""
    poolings = decode_poolings(spec.poolings) if spec.poolings else (work.pooling,)
    return Loaded(spec, spec.inputs(arrays), poolings, arrays[-1] if spec.regions else None)


class Opener:
    """Does a worker's share of `prepare`, for the jobs of one request."""

    def __init__(self, work: Work) -> None:
        self._work = work
        # A bare array's plan depends on nothing else.
        self._known: dict[object, tuple[PreparedJob, tuple[Pooling, ...]]] = {}
        self._real_folder = cache(partial(real_folder, work.allow))
        self.checked: set[int] = set()  # The jobs whose files were unchanged after their last read.

    def load(self, spec: JobSpec) -> Loaded | Finished:
        """One that is too large to load is run here and now, in tiles."""
        work = self._work
        if self._known and (loaded := self._load_like_another(spec)):
            return loaded
        with open_input(work, spec) as source:
            is_bare = (
                source.metadata == NO_METADATA and source.lengths is None and spec.keys == NO_KEYS
            )
            kind = _kind_of(spec, source)
            if is_bare and kind in self._known:
                job, poolings = self._known[kind]
            else:
                job = self._plan(spec, source)
                poolings = tuple(each.pooling for each in job.siblings or job.plans)
                if not fits(max(map(untiled_bytes, job.siblings or job.plans)), work.memory):
                    return self._run_in_tiles(_aimed(spec, job), job)
                if is_bare:
                    self._known[kind] = job, poolings
            x = source.read(boxes.whole(source.shape)).astype(
                job.plans[0].problem.dtype, copy=False
            )
        return Loaded(
            _aimed(spec, job),
            Inputs(x, job.mask),
            poolings,
            job.table,
            "" if is_bare else loss_notice(job),
        )

    def _load_like_another(self, spec: JobSpec) -> Loaded | None:
        """Opening a small `.npy` as a source takes three times as long as reading it."""
        folder, _, name = spec.source.rpartition(b"/")
        if not name.endswith(b".npy") or spec.keys != NO_KEYS:
            return None
        version, real = spec.version, self._real_folder(folder)
        data = read_small(real + name, version) if real and version.size <= SMALL_BYTES else None
        if (x := npy.array_in(data) if data else None) is None:
            return None
        if (known := self._known.get(_kind_of(spec, x))) is None:
            return None
        job, poolings = known
        self.checked.add(spec.index)
        x = x.astype(job.plans[0].problem.dtype, copy=False)
        return Loaded(_aimed(spec, job), Inputs(x, job.mask), poolings, job.table)

    def _plan(self, spec: JobSpec, source: Source) -> PreparedJob:
        work, target = self._work, spec.target
        arguments = Arguments(
            os.fsdecode(spec.source),
            work.pooling,
            target.file if target and target.path else None,
            row=target.row if target else None,
            siblings=decode_poolings(spec.poolings),
            keys=spec.keys,
        )
        file = File(arguments.x, "", spec.version)
        found = JobInput(nullcontext(source), file, open_key=partial(open_input, work, spec))
        job = plan_job(arguments, work.config, source, found)
        check_format(job)
        return job

    def _run_in_tiles(self, spec: JobSpec, job: PreparedJob) -> Finished:
        work, target = self._work._replace(pooling=job.pooling), spec.target
        job.tile_memory = work.memory
        check = partial(check_source, spec, work.allow)
        if target and target.by_worker and not job.siblings:
            check_target(target, work.allow)
            stages = run_into_file(job, target, work.pooler, check)
            return Finished(Result(spec.index, StatusCode.OK, target=target), (), stages)
        arrays, more = run_into_memory(job, work.pooler)
        check()
        return succeeded(work, spec, arrays, more)


def _kind_of(spec: JobSpec, x: Source | Array) -> object:
    return x.shape, x.dtype, spec.poolings, spec.target and spec.target.path.rpartition(b".")[2]


def _aimed(spec: JobSpec, job: PreparedJob) -> JobSpec:
    """Completes its target, from the plan for a file that is like its own."""
    if (target := spec.target) is None:
        return spec
    if target.row is None or job.row is None:
        spec.target = replace(target, metadata=job.metadata)
        return spec
    row, own = target.row, job.row
    if (own.shape != row.shape or own.dtype != row.dtype) and not own.is_blank:
        require_alike(row, RowKind(own.shape, own.dtype), RowKind(row.shape, row.dtype))
    if own.count != 1 or own.ids:
        spec.target = replace(target, row=replace(row, count=own.count, ids=own.ids))
    return spec
