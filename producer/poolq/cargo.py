"""Chooses a job's route: its arrays travel in Redis or shared memory, or only its path does."""

import os
from dataclasses import dataclass, field

from msgspec.structs import replace

from poolq.audience import Audience
from poolq.intake import Checked, Order, check, path_of
from poolq_shared import formats, segments
from poolq_shared.access import stamp_of
from poolq_shared.config import ModelConfig
from poolq_shared.dtypes import Array
from poolq_shared.ledger.stores import PLACEHOLDER
from poolq_shared.messages import JobSpec, Place, Target, describe, tensor_of
from poolq_shared.pooling import Pooling
from poolq_shared.precision import for_travel, may_halve

# No system opens a longer path, and cutting one keeps a full pack within MAX_REQUEST_BYTES.
_LONGEST_PATH = 4200
# An input, a mask or indices, an output and its indices.
_MOST_TENSORS = 4


@dataclass(slots=True)
class Cargo:
    """One job, ready for a request."""

    spec: JobSpec
    pooling: Pooling
    arrays: list[Array] = field(default_factory=list)  # What goes to Redis.
    input_bytes: int = 0
    output_bytes: int = 0
    room: int = 0  # What its inputs and outputs take in Redis.

    @property
    def segment_bytes(self) -> int:
        return self.room + _MOST_TENSORS * segments.ALIGNMENT

    def move_to(self, segment: str) -> None:
        """Copies the arrays into shared memory, and leaves the outputs the rest of it."""
        place, arrays = Place(segment, 0), iter(self.arrays)
        for name in ("x", "mask", "indices"):
            if (tensor := getattr(self.spec, name)) is not None:
                placed = replace(tensor, place=place)
                setattr(self.spec, name, placed)
                segments.copy(segments.view(placed), next(arrays))
                place = segments.after(placed)
        self.spec.output_at = place
        self.arrays, self.room = [PLACEHOLDER] * len(self.arrays), 0


def load(index: int, order: Order, config: ModelConfig, audience: Audience) -> Cargo:
    """Raises the reason why the job cannot run."""
    if not audience.can_open(path_of(order.x)):
        job = check(order)
        spec = _spec(index, order, by_worker=False)
        spec.x, x = for_travel(job.inputs.x, may_halve(config, job.plan.pooling))
        return _cargo(spec, job, [x], x.nbytes)
    spec = _spec(index, order, by_worker=audience.can_open(order.out))
    with formats.reading(os.fsdecode(order.x)):
        spec.stamp = stamp_of(order.x)
    job = check(order, load=False)
    spec.x = tensor_of(job.shape, job.plan.problem.dtype)
    return _cargo(spec, job, [], job.input_bytes)


def refused(index: int, order: Order) -> Cargo:
    """What is recorded of a job that cannot run, for a retry."""
    spec = _spec(index, order, by_worker=False)
    if order.mask is not None or order.indices is not None:
        spec.source = b""  # They are not stored, so a retry must not run without them.
    return Cargo(spec, order.pooling)


def _spec(index: int, order: Order, *, by_worker: bool) -> JobSpec:
    spec = JobSpec(index)
    if path := path_of(order.x):
        spec.source, spec.key = os.fsencode(path)[:_LONGEST_PATH], order.key
    if order.out is not None:
        spec.target = Target(os.fsencode(order.out)[:_LONGEST_PATH], order.overwrite, by_worker)
    return spec


def _cargo(spec: JobSpec, job: Checked, arrays: list[Array], input_bytes: int) -> Cargo:
    _, mask, indices = job.inputs
    spec.mask, spec.indices = (None if a is None else describe(a) for a in (mask, indices))
    extras = [array for array in (mask, indices) if array is not None]
    arrays, output_bytes = arrays + extras, job.plan.output_bytes
    room = sum(array.nbytes for array in arrays)
    room += 0 if spec.target and spec.target.by_worker else output_bytes
    input_bytes += sum(array.nbytes for array in extras)
    return Cargo(spec, job.plan.pooling, arrays, input_bytes, output_bytes, room)
