"""`prepare`: decides how a job will run, from its input's header and its settings.

The client, the command line and `poolq plan` all call it, before anything is queued.
"""

import itertools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from posixpath import join
from typing import Any

import msgspec

from poolq_shared import formats
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import ParameterMismatch, PoolqError
from poolq_shared.formats.metadata import NO_METADATA
from poolq_shared.host import threads
from poolq_shared.host.memory import LEAST_MEMORY
from poolq_shared.jobs.arguments import Arguments, is_file, target_of
from poolq_shared.jobs.job_input import find_input
from poolq_shared.jobs.meaning import doubts_of
from poolq_shared.jobs.planning import check_format, plan_job
from poolq_shared.jobs.prepared import PreparedJob
from poolq_shared.jobs.recipe import recipes_of
from poolq_shared.jobs.runners import Runners, ThisProcess
from poolq_shared.outputs import in_place, records
from poolq_shared.outputs.matrix import Matrix
from poolq_shared.outputs.target import Target
from poolq_shared.storage import real_of, store_of
from poolq_shared.storage.interface import (
    Existing,
    require_free,
)
from poolq_shared.storage.locations import Url, private
from poolq_shared.tiling.sizing import TILE_BYTES, fits, untiled_bytes

# A file beyond this is cut even if it fits: it spreads over the fleet, and resumes after a kill.
_LARGE_FILE_BYTES = 2 * TILE_BYTES


@contextmanager
def prepare(
    arguments: Arguments,
    config: ModelConfig,
    runners: Runners,
    stack: Matrix | None = None,
    *,
    check_output: bool = True,
) -> Iterator[PreparedJob]:
    """Raises whatever the input's shape and dtype, or the output's name, rule out."""
    x, out, options = arguments.x, arguments.own_file, arguments.options
    is_remote = isinstance(x, Url) and isinstance(out, Url) and out.known is None
    if is_remote and out and check_output and not options.in_place:
        found_input, there = threads.together(
            partial(find_input, arguments), partial(records.existing, out)
        )
    else:
        found_input, there = find_input(arguments), _NOT_ASKED
    with found_input.opened as source:
        try:
            job, real_out = (
                plan_job(arguments, config, source, found_input),
                real_of(out) if out else "",
            )
            found = check_output and _check_output(job, real_out, there)
        except (PoolqError, OSError) as error:
            if not is_file(x):
                raise
            name = getattr(x, "name", "the open file") if hasattr(x, "read") else x
            raise formats.named(
                os.fsdecode(name) if isinstance(name, os.PathLike) else name, error
            ) from error
        if stack is not None and job.row is not None:
            stack.admit(job.row)
        for doubt in doubts_of(job):
            warnings.warn(doubt, stacklevel=1)
        _choose_route(job, runners, real_out)
        if arguments.out is not None or job.row is not None:
            _aim(job, stack, found or None, check_output=check_output)
        yield job


def _aim(job: PreparedJob, stack: Matrix | None, found: str | None, *, check_output: bool) -> None:
    """Gives it its target, and tells whether that is up to date. `found` is the recipe there."""
    recipes, out = recipes_of(job), job.arguments.own_file
    metadata = NO_METADATA if job.row else job.metadata
    targets = [
        target_of(
            job.arguments, recipe=recipe, by_worker=job.writes, metadata=metadata, row=job.row
        )
        for recipe in recipes
    ]
    done = [each for each in targets if (stack.held(each) if stack else each.recipe == found)]
    job.target, job.is_done = (done or targets)[0], bool(done)
    if job.arguments.options.in_place:
        job.is_done = check_output and _is_done_in_place(job, job.target)
    elif out is not None and job.is_done:
        records.clear_work(job.target)
    elif isinstance(out, Url) and not job.tile_memory and not formats.is_zarr(out):
        has_old_work = bool(store_of(out).children(private(out, "work")))
        job.target = msgspec.structs.replace(job.target, has_old_work=has_old_work)


def _check_output(job: PreparedJob, real_out: str, there: Any) -> str | None:
    """Returns the recipe of what is there."""
    check_format(job)
    if (out := job.arguments.own_file) is None or job.arguments.options.in_place:
        return None
    for file in () if job.file is None else job.file.parts or [job.file]:
        one, other = f"{file.real or file.place}/", f"{real_out}/"
        if one.startswith(other) or other.startswith(one):
            raise ParameterMismatch(
                f"the output {out} is the input, or one lies within the other; choose another"
            )
    found = records.existing(out) if there is _NOT_ASKED else there
    require_free(out, found, job.arguments.overwrite)
    return found.recipe if found else None


def _is_done_in_place(job: PreparedJob, target: Target) -> bool:
    """Raises if a new level would replace something that is no level, and not poolq's."""
    if records.is_done(target):
        return True
    assert job.dataset is not None
    root, own = job.dataset.root, in_place.own_paths(target.file)
    folders = {
        join(root, above)
        for key in job.dataset.others
        for above in itertools.accumulate(key.split("/"), join)
    }
    for step in job.blueprint().steps if folders and not target.overwrite else ():
        if step.output.array in folders - own:
            require_free(target.file / str(step.output.array), Existing(None), False)
    return False


def _choose_route(job: PreparedJob, runners: Runners, real_out: str) -> None:
    """Decides how a job travels: as paths or as arrays, and whole or in tiles."""
    size, out, levels = untiled_bytes(job.plans[0]), job.arguments.own_file, job.arguments.levels
    job.reads = job.file is not None and job.file.is_open_to(runners)
    job.writes = job.reads and out is not None and runners.can_write(out, real_out)
    has_parts = job.file is not None and bool(job.file.parts)
    if has_parts or levels:  # Only a blueprint lists parts, and level 0 needs no worker.
        job.reads = job.writes = job.writes and job.mask is job.indices is None
    must_cut = bool(levels) or (has_parts and job.writes)
    if job.siblings:
        size = max(map(untiled_bytes, job.siblings))
        if job.reads or isinstance(runners, ThisProcess):  # Whoever reads it cuts it.
            return
    if size < LEAST_MEMORY and not must_cut:  # No need to ask what the workers have.
        return
    # Nothing that is large leaves a worker that reads a file and returns a small output.
    moved = size if job.writes or not job.reads else job.plans[0].output_bytes
    is_large = moved > _LARGE_FILE_BYTES and is_file(job.arguments.x)
    if must_cut or is_large or job.room > runners.most_room or not fits(size, runners.memory):
        job.tile_memory = runners.memory
        if not job.writes or job.mask is not None or job.indices is not None:
            job.reads, job.writes = job.reads and not job.decodes_whole, False
            job.tile_memory = int(min(job.tile_memory, runners.most_room))
            job.is_streamed = not isinstance(runners, ThisProcess)


_NOT_ASKED = object()
