"""`Cargo`: a job with what travels for it, in Redis or in shared memory."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from poolq_shared.arrays.dtypes import Array
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.host import shared_memory as segments
from poolq_shared.jobs.arguments import Order, name_of
from poolq_shared.jobs.prepare import Checked
from poolq_shared.jobs.recipe import stored_path
from poolq_shared.ledger.stores import PLACEHOLDER
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.wire.messages import JobSpec, Place, Target, describe, tensor_of
from poolq_shared.wire.precision import for_travel, may_halve

# An input, a mask or indices, an output and its indices.
_MOST_TENSORS = 4


@dataclass(slots=True)
class Cargo:
    """One job, ready for a request."""

    spec: JobSpec
    pooling: Pooling
    config: ModelConfig
    arrays: list[Array] = field(default_factory=list)  # What goes to Redis.
    input_bytes: int = 0
    output_bytes: int = 0
    room: int = 0  # What its inputs and outputs take in Redis.
    read_bytes: int = 0  # What its worker reads from a file.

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


def whole(spec: JobSpec, job: Checked, config: ModelConfig, *, by_path: bool) -> Cargo:
    """A job in one piece."""
    inputs = Inputs(None, job.mask, job.indices) if by_path else job.load()
    cargo = with_inputs(spec, job.pooling, config, inputs, job.plans[0].output_bytes)
    if by_path:
        spec.x, spec.stamp = tensor_of(job.source.shape, job.plans[0].problem.dtype), job.stamp
        cargo.read_bytes = job.input_bytes
    return cargo


def with_inputs(
    spec: JobSpec, pooling: Pooling, config: ModelConfig, inputs: Inputs, output_bytes: int
) -> Cargo:
    """Describes in `spec` those of the inputs that travel."""
    x, mask, indices = inputs
    if x is not None:
        spec.x, x = for_travel(x, may_halve(config, pooling))
    spec.mask, spec.indices = (None if a is None else describe(a) for a in (mask, indices))
    arrays = [array for array in (x, mask, indices) if array is not None]
    size = sum(array.nbytes for array in arrays)
    room = size + (0 if spec.target and spec.target.by_worker else output_bytes)
    return Cargo(spec, pooling, config, arrays, size, output_bytes, room)


def spec_of(index: int, order: Order, target: Target | None) -> JobSpec:
    spec = JobSpec(index, target=target, levels=order.levels)
    if path := name_of(order.x):
        spec.source, spec.key = stored_path(path), order.key
    return spec


def without_inputs(index: int, order: Order, target: Target | None, config: ModelConfig) -> Cargo:
    """What is recorded of a job whose arrays do not travel with it, for a retry."""
    spec = spec_of(index, order, target)
    if order.mask is not None or order.indices is not None:
        spec.source = b""  # They are not stored, so a retry must not run without them.
    return Cargo(spec, order.pooling, config)
