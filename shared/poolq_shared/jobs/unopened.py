"""Jobs on small objects, which only their worker opens, so that each object is fetched once."""

import math
from contextlib import nullcontext
from typing import NamedTuple

from msgspec.structs import replace

from poolq_shared import formats
from poolq_shared.arrays.dtypes import DTYPES
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.volume_options import NO_OPTIONS
from poolq_shared.formats.interface import Source
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.jobs.input_files import File, find
from poolq_shared.jobs.job_input import JobInput
from poolq_shared.jobs.planning import check_format, plan_job
from poolq_shared.jobs.recipe import recipe_of
from poolq_shared.jobs.runners import Runners
from poolq_shared.outputs import records
from poolq_shared.outputs.stack import Stack, require_alike
from poolq_shared.outputs.target import Target, stored_path
from poolq_shared.pooling.pooling import AUTO, Pooling
from poolq_shared.storage import real_of
from poolq_shared.storage.interface import Version
from poolq_shared.storage.locations import Url
from poolq_shared.wire.messages import JobSpec
from poolq_shared.wire.tensors import tensor_of

# A job on a larger object may have to be cut, which takes its header.
_LARGEST_BYTES = 2**25


class UnopenedJob(NamedTuple):
    version: Version
    target: Target | None
    is_done: bool
    output_bytes: int  # A guess, unless it is a row.


def can_stay_unopened(arguments: Arguments, runners: Runners) -> bool:
    url = arguments.x
    if not isinstance(url, Url) or not url.known or url.known.version.size > _LARGEST_BYTES:
        return False
    is_plain = (
        arguments.mask is None
        and arguments.indices is None
        and not arguments.levels
        and arguments.options == NO_OPTIONS
        and arguments.pooling.kernel != AUTO
    )
    return is_plain and File(url, url.known.real, url.known.version).is_open_to(runners)


def unopened_job(
    arguments: Arguments, config: ModelConfig, runners: Runners, stack: Stack | None
) -> UnopenedJob | None:
    """None if the producer has to `prepare` it."""
    if not can_stay_unopened(arguments, runners) or (file := find(arguments.x)) is None:
        return None
    out, size = arguments.out, file.version.size
    if out is None:
        return UnopenedJob(file.version, None, False, size)
    recipe = recipe_of(arguments, config, file, arguments.pooling)
    target = Target(stored_path(out), arguments.overwrite, recipe=recipe)
    if stack is None or arguments.row is None:
        formats.format_for(out)
        is_done = records.check_free(out, overwrite=arguments.overwrite) == recipe
        target = replace(target, by_worker=runners.can_write(out, real_of(out)))
        return UnopenedJob(file.version, target, is_done, size)
    if (row := stack.expect(arguments.row)) is None:
        return None
    size = math.prod(row.shape) * DTYPES[row.dtype].itemsize
    return UnopenedJob(file.version, replace(target, row=row), stack.holds(target), size)


def complete(spec: JobSpec, pooling: Pooling, config: ModelConfig, source: Source) -> Pooling:
    """A worker's share of `prepare`: it fills in `spec`, and gives the pooling with its layout."""
    target = spec.target
    arguments = Arguments(
        None, pooling, target.file if target else None, row=target.row if target else None
    )
    job = plan_job(
        arguments, config, source, JobInput(nullcontext(source), File("", "", spec.version))
    )
    check_format(job)
    if target is not None and (row := target.row) is not None:
        require_alike(row, job.plans[0], row.shape, DTYPES[row.dtype], b"the first input")
    elif target is not None:
        spec.target = replace(target, metadata=job.metadata)
    spec.x = tensor_of(source.shape, job.plans[0].problem.dtype)
    return job.pooling
