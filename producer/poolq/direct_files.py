"""Runs a command's jobs in this process, with no queue."""

import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import cast

from poolq.direct import pooler_for
from poolq.outcome import Outcome
from poolq.progress import progress_bar
from poolq_shared.arrays.dtypes import Array
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import PoolqError, naming
from poolq_shared.host.memory import request_memory
from poolq_shared.host.selection import local_devices
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.jobs.look_ahead import look_ahead
from poolq_shared.jobs.prepare import prepare
from poolq_shared.jobs.prepared import PreparedJob
from poolq_shared.jobs.row_vote import matrix_for, voters_of
from poolq_shared.jobs.run_here import Pooler, run_into_file, run_into_memory
from poolq_shared.jobs.runners import ThisProcess
from poolq_shared.outputs import records
from poolq_shared.outputs.records import UP_TO_DATE
from poolq_shared.outputs.row_list import Listed, RowList
from poolq_shared.outputs.rows import RowStore
from poolq_shared.outputs.stack import Stack
from poolq_shared.outputs.target import Target
from poolq_shared.profile import Stage, Stopwatch, profile_of, totals
from poolq_shared.status import StatusCode

# A stack's rows are saved in bulk, so a kill may cost this much work.
_SAVE_SECONDS, _SAVE_BYTES = 0.5, 2**22


def run_direct(
    jobs: Sequence[Arguments], config: ModelConfig, on_prepared: Callable[[PreparedJob], None]
) -> list[Outcome]:
    stack = cast(Stack | None, matrix_for(voters_of(jobs)[0], config))
    outcomes, targets, rows = [], [], _UnsavedRows(stack.rows) if stack else None
    here, pooler = cache(_this_process), cache(pooler_for)
    with progress_bar(len(jobs), shown=sys.stderr.isatty()) as advance:
        for index, arguments in enumerate(look_ahead(jobs, ThisProcess(0))):
            try:
                own = arguments.config or config
                with prepare(arguments, own, here(own), stack) as job:
                    assert job.target is not None
                    on_prepared(job)
                    stages = [] if job.is_done else _run(job, job.target, pooler(own), rows)
                message, profile = UP_TO_DATE if job.is_done else "", profile_of(*stages)
                outcome = Outcome(index, StatusCode.OK, message, job.target.output, profile=profile)
                targets.append(job.target)
            except PoolqError as error:
                outcome = Outcome(
                    index, error.status, naming(error, arguments.x, arguments.matched_key).message
                )
            outcomes.append(outcome)
            advance(index + 1, "")
    if stack and rows and targets:
        try:
            rows.save()
            stack.finish(targets[0], RowList(map(Listed.of, targets)), len(jobs))
        except PoolqError as error:
            return [
                o if o.status else Outcome(o.index, error.status, error.message) for o in outcomes
            ]
    return outcomes


class _UnsavedRows:
    def __init__(self, store: RowStore) -> None:
        self._store, self._jobs = store, list[tuple[Target, Sequence[Array]]]()
        self._bytes, self._saved_at = 0, time.monotonic()

    def add(self, target: Target, arrays: Sequence[Array]) -> None:
        """If they are due and cannot be saved, the earlier ones stay, and this one fails."""
        size = self._bytes + sum(array.nbytes for array in arrays)
        if size >= _SAVE_BYTES or time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save((target, arrays))
        else:
            self._jobs.append((target, arrays))
            self._bytes = size

    def save(self, *more: tuple[Target, Sequence[Array]]) -> None:
        if jobs := [*self._jobs, *more]:
            self._store.save(jobs)
        self._jobs, self._bytes, self._saved_at = [], 0, time.monotonic()


def _this_process(config: ModelConfig) -> ThisProcess:
    return ThisProcess(request_memory(local_devices(config)[0], 1))


def _run(
    job: PreparedJob, target: Target, pooler: Pooler, rows: _UnsavedRows | None
) -> list[Stage]:
    if job.tile_memory and rows is None:
        stages = run_into_file(job, target, pooler, job.check_unchanged)
    else:
        arrays, more = run_into_memory(job, pooler)
        job.check_unchanged()
        watch = Stopwatch()
        if rows is not None:
            rows.add(target, arrays)
        else:
            records.write(target, arrays)
        stages = [*more, watch.stage("store", "file")]
    return totals([Stage("load", exec_type="file"), *stages])
