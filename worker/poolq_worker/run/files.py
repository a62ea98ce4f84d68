"""The files that a worker opens itself, when only their paths travel."""

import os
import socket
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.arrays.dtypes import Array, native
from poolq_shared.errors import OutOfBounds, PoolqError
from poolq_shared.formats.interface import Source
from poolq_shared.ledger.attempts import Attempt, Finished, still_wanted
from poolq_shared.ledger.connection import Server
from poolq_shared.outputs import records
from poolq_shared.outputs.disk_assembly import work_folder
from poolq_shared.outputs.target import Target
from poolq_shared.profile import Stopwatch
from poolq_shared.status import StatusCode
from poolq_shared.storage.paths import is_allowed, real_path
from poolq_shared.storage.versions import check_unchanged
from poolq_shared.wire.messages import JobSpec, Result, failure
from poolq_worker.run.work import Work


def allowed_path(name: bytes, folders: Sequence[str]) -> str:
    real = real_path(os.fsdecode(name))
    if not is_allowed(real, folders):
        raise OutOfBounds(
            f"{os.fsdecode(name)} is outside the folders of the worker on {socket.gethostname()} "
            f"({', '.join(folders) or 'none'}); start it with --allow"
        )
    return real


def check_target(target: Target, folders: Sequence[str], *, tiled: bool = False) -> None:
    allowed_path(target.path, folders)
    hidden = os.path.join(os.path.dirname(target.path), os.fsencode(records.HIDDEN))
    allowed_path(os.fsencode(work_folder(target)) if tiled else hidden, folders)


def check_source(spec: JobSpec, folders: Sequence[str]) -> None:
    """Call it after the last read of the job's file, and before anything is published."""
    check_unchanged(allowed_path(spec.source, folders), spec.version)


def open_input(work: Work, spec: JobSpec) -> AbstractContextManager[Source]:
    return formats.open_path(
        allowed_path(spec.source, work.allow),
        spec.key,
        labels=work.pooling.mode == "mode",
        within=work.allow,
        version=spec.version,
        memory=work.memory,
        mapped=True,  # If the file is cut short meanwhile, only this slot dies, and is replaced.
    )


def read_input(work: Work, spec: JobSpec) -> Array:
    with open_input(work, spec) as source:
        return source.read(boxes.whole(source.shape)).astype(native(source.dtype), copy=False)


def write_outputs(
    server: Server, attempt: Attempt, finished: list[Finished], folders: Sequence[str]
) -> list[Finished]:
    """Writes the outputs that are this worker's to write, in a way that a stale attempt cannot.

    An attempt writes a draft, checks that it is current, and renames the draft. Each first removes
    the drafts of earlier attempts, so one that froze after its check has nothing left to rename.
    """
    drafts: dict[int, tuple[Path, Target]] = {}
    results: dict[int, Result] = {}
    watch = Stopwatch()
    for result, arrays, _ in finished:
        if result.target is not None and result.target.by_worker:
            try:
                check_target(result.target, folders)
                *earlier, draft = _draft_names(result.target.file, attempt, result.index)
                records.write_draft(draft, result.target, arrays, replacing=earlier)
                drafts[result.index] = draft, result.target
            except PoolqError as error:
                results[result.index] = failure(result.index, error)
    if not drafts and not results:
        return finished

    wanted = still_wanted(server, attempt)
    for index, (draft, target) in drafts.items():
        try:
            if index in wanted:
                records.publish(draft, target)
            results[index] = Result(index, StatusCode.OK, target=target)
        except PoolqError as error:
            results[index] = failure(index, error)
        finally:
            records.remove(draft)
    store = watch.stage("store", "file").shared_by(len(results))
    stages = {id(job.stages): (*job.stages, store) for job in finished}
    return [
        Finished(results[job.result.index], (), stages[id(job.stages)])
        if job.result.index in results
        else job
        for job in finished
    ]


def _draft_names(path: Path, attempt: Attempt, job: int) -> list[Path]:
    batch = attempt.request.partition(":")[0]
    return [records.private(path, f"{batch}-{job}-{n + 1}.partial") for n in range(attempt.number)]
