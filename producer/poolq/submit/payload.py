"""Describes a job for the wire, and picks the arrays that travel with it."""

from collections.abc import Sequence

from msgspec.structs import replace

from poolq_shared.arrays.dtypes import Array
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.host import shared_memory
from poolq_shared.host.shared_memory import Place
from poolq_shared.jobs.arguments import Arguments, name_of
from poolq_shared.jobs.prepare import PreparedJob
from poolq_shared.ledger.stores import PLACEHOLDER
from poolq_shared.outputs.target import Target, stored_path
from poolq_shared.wire.messages import JobSpec
from poolq_shared.wire.tensors import describe, for_travel, may_halve, tensor_of


def spec_of(index: int, arguments: Arguments, target: Target | None) -> JobSpec:
    spec = JobSpec(index, target=target, levels=arguments.levels)
    if path := name_of(arguments.x):
        spec.source, spec.key = stored_path(path), arguments.key
    return spec


def bare_spec(index: int, arguments: Arguments, target: Target | None) -> JobSpec:
    """What is recorded, for a retry, of a job whose arrays do not travel with it."""
    spec = spec_of(index, arguments, target)
    if arguments.mask is not None or arguments.indices is not None:
        spec.source = b""  # They are not stored, so a retry must not run without them.
    return spec


def attach(spec: JobSpec, job: PreparedJob, inputs: Inputs) -> list[Array]:
    """Describes `inputs` in `spec`, and returns those that travel. No `x` means by path."""
    x, mask, indices = inputs
    if x is None:
        spec.x = tensor_of(job.source.shape, job.plans[0].problem.dtype)
        spec.stamp = job.file.stamp if job.file else None
    else:
        spec.x, x = for_travel(x, may_halve(job.config, job.pooling))
    spec.mask, spec.indices = (None if a is None else describe(a) for a in (mask, indices))
    return [array for array in (x, mask, indices) if array is not None]


def move_to(segment: str, spec: JobSpec, arrays: Sequence[Array]) -> list[Array]:
    """Copies the arrays into shared memory, and leaves the outputs the rest of it."""
    place, left = Place(segment, 0), iter(arrays)
    for name in ("x", "mask", "indices"):
        if (tensor := getattr(spec, name)) is not None:
            setattr(spec, name, placed := replace(tensor, place=place))
            shared_memory.copy(placed.shared(), next(left))
            place = place.after(placed.nbytes)
    spec.output_at = place
    return [PLACEHOLDER] * len(arrays)
