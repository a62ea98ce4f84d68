"""Writes the outputs that need not travel through Redis."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from poolq_shared.errors import PoolqError
from poolq_shared.ledger.attempts import Attempt, Finished, still_wanted
from poolq_shared.outputs import records
from poolq_shared.outputs.rows import RowStore
from poolq_shared.outputs.target import Target
from poolq_shared.profile import Stopwatch
from poolq_shared.status import StatusCode
from poolq_shared.storage.locations import Location, private
from poolq_shared.storage.paths import remove
from poolq_shared.wire.messages import Result, failure
from poolq_worker.run.files import allowed, check_target
from poolq_worker.run.work import Work


def write_outputs(work: Work, finished: list[Finished]) -> list[Finished]:
    watch = Stopwatch()
    if not (results := _save_rows(work, finished) or _write_files(work, finished)):
        return finished
    store = watch.stage("store", "file").shared_by(len(results))
    stages = {id(job.stages): job.stages for job in finished}
    stages = {key: (*each, store) for key, each in stages.items()}
    return [
        Finished(results[result.index], (), stages[id(own)])
        if result.index in results
        else Finished(result, arrays, own)
        for result, arrays, own in finished
    ]


def _save_rows(work: Work, finished: Sequence[Finished]) -> Mapping[int, Result]:
    """Rows are known by their recipes, so those of a stale attempt do no harm.

    Those that this worker cannot save go to the producer, which has to write the stack anyway.
    """
    rows = {
        result.index: (result.target, arrays)
        for result, arrays, _ in finished
        if arrays and result.target and result.target.row
    }
    if not rows or work.halve or not (first := rows[min(rows)][0]).path.startswith(b"/"):
        return {}
    try:
        check_target(first, work.allow)
        if not (store := RowStore(first.file)).invites(_batch_of(work.attempt)):
            return {}
        store.save(list(rows.values()))
    except PoolqError:
        return {}
    return {
        result.index: Result(result.index, StatusCode.OK, result.message, (), result.target)
        for result, _, _ in finished
        if result.index in rows
    }


def _write_files(work: Work, finished: Sequence[Finished]) -> Mapping[int, Result]:
    """Writes those that are this worker's to write, in a way that a stale attempt cannot.

    An attempt writes a draft, checks that it is current, and renames the draft. Each first removes
    the drafts of earlier attempts, so one that froze after its check has nothing left to rename.
    """
    drafts: dict[int, tuple[Path, Target]] = {}
    results: dict[int, Result] = {}
    check = cache(allowed)  # Outputs share folders.
    for result, arrays, _ in finished:
        if result.target is not None and result.target.by_worker and arrays:
            try:
                check_target(result.target, tuple(work.allow), check)
                *earlier, draft = _draft_names(result.target.file, work.attempt, result.index)
                for name in earlier:
                    if isinstance(name, Path):
                        remove(name)
                drafts[result.index] = (
                    records.write_draft(result.target, arrays, draft),
                    result.target,
                )
            except PoolqError as error:
                results[result.index] = failure(result.index, error)
    if not drafts:
        return results

    wanted = still_wanted(work.server, work.attempt)
    notes = {job.result.index: job.result.message for job in finished}
    for index in drafts.keys() - wanted:
        remove(drafts[index][0])
    errors = records.publish_all({index: each for index, each in drafts.items() if index in wanted})
    for index, (_, target) in drafts.items():
        done = Result(index, StatusCode.OK, notes[index], target=target)
        results[index] = failure(index, errors[index]) if index in errors else done
    return results


def _draft_names(path: Location, attempt: Attempt, job: int) -> list[Location]:
    batch = _batch_of(attempt)
    return [private(path, f"{batch}-{job}-{n + 1}.partial") for n in range(attempt.number)]


def _batch_of(attempt: Attempt) -> str:
    return attempt.request.partition(":")[0]
