"""Opens and checks one job's input, before anything is queued."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.arrays.dtypes import Array, native
from poolq_shared.arrays.inputs import Inputs, as_host_array
from poolq_shared.errors import OutOfBounds, ParameterMismatch, PoolqError
from poolq_shared.formats.interface import Source
from poolq_shared.formats.metadata import Meaning, Ruler, pooled_meaning
from poolq_shared.jobs.arguments import PATHS, Order, is_file
from poolq_shared.limits import MAX_FILE_BYTES, MAX_TENSOR_BYTES, MIN_STORED_SHARE
from poolq_shared.outputs import records as outputs
from poolq_shared.pooling.plan import Plan, plan_for
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.storage.paths import history_of, real_path
from poolq_shared.tiling.blueprint import for_pyramid, plans_of
from poolq_shared.tiling.sizing import whole_weight
from poolq_shared.tiling.tiles import Supply
from poolq_shared.wire.messages import Stamp


class File(NamedTuple):
    """An input that has a path."""

    real: str
    stamp: Stamp
    touched_ns: int


class Checked(NamedTuple):
    """A job that can run, known from its input's header alone."""

    order: Order
    plans: list[Plan]  # One; or a pyramid's copy of the source, and then its levels.
    source: Source
    mask: Array | None
    indices: Array | None
    file: File | None
    real_out: str  # Empty unless it has a file to itself.

    @property
    def pooling(self) -> Pooling:
        """With the layout and the ceil mode that its file and its levels imply."""
        return self.plans[-1].pooling

    @property
    def stamp(self) -> Stamp | None:
        return self.file.stamp if self.file else None

    @property
    def input_bytes(self) -> int:
        return math.prod(self.source.shape) * self.source.dtype.itemsize

    @property
    def weight(self) -> int:
        """The memory that it takes in one piece."""
        return whole_weight(self.plans[0])

    @property
    def meaning(self) -> Meaning:
        """That of its output, or of a pyramid's level 0."""
        meaning = self.source.meaning
        if self.order.levels and not meaning.rulers:
            meaning = msgspec.structs.replace(meaning, rulers=(Ruler(),) * len(self.source.shape))
        return pooled_meaning(meaning, self.plans[0])

    @property
    def supply(self) -> Supply:
        """Gives arrays in native byte order, for as long as the input is open."""
        read, dtype = self.source.read, self.plans[0].problem.dtype
        return Supply(
            self.source.shape,
            lambda box: read(box).astype(dtype, copy=False),
            self.mask,
            self.indices,
        )

    def load(self) -> Inputs:
        return Inputs(self.supply.read(boxes.whole(self.source.shape)), self.mask, self.indices)


@contextmanager
def opened(order: Order, *, check_output: bool = True) -> Iterator[Checked]:
    """Raises whatever the input's shape and dtype, or the output's name, rule out."""
    x, labels = order.x, order.pooling.mode == "mode"
    has_path = isinstance(x, PATHS)
    if not has_path and not is_file(x):
        array = as_host_array(x)
        source = Source(array.shape, array.dtype, lambda box: _part(array, box))
        checked = _check(order, source, None)
        _check_output(checked)
        yield checked
        return
    name = os.fsdecode(x) if has_path else getattr(x, "name", "the open file")
    opener = formats.open_path if has_path else formats.open_file
    with opener(name if has_path else x, order.key, labels=labels) as source:
        try:
            checked = _check(
                order, source, File(real_path(name), *history_of(name)) if has_path else None
            )
            if check_output:
                _check_output(checked)
        except (PoolqError, OSError) as error:
            raise formats.named(name, error) from error
        yield checked


def _part(array: Array, box: boxes.Box) -> Array:
    return array if boxes.shape_of(box) == array.shape else array[boxes.slices(box)]


def _most_bytes(file: File | None) -> int:
    """Only a file may be larger than memory, and not one that holds next to nothing."""
    stored = int(file.stamp[0] / MIN_STORED_SHARE) if file else 0
    # Rounded, so that files of different sizes share their plans.
    return min(max(1 << stored.bit_length(), MAX_TENSOR_BYTES), MAX_FILE_BYTES)


def _check(order: Order, source: Source, file: File | None) -> Checked:
    pooling = for_pyramid(order.pooling) if order.levels else order.pooling
    if pooling.layout is None and source.meaning.layout is not None:
        pooling = replace(pooling, layout=source.meaning.layout)
    mask = None if order.mask is None else as_host_array(order.mask, "mask")
    indices = None if order.indices is None else as_host_array(order.indices, "indices")
    plans = [plan_for(pooling, source, mask, indices, _most_bytes(file))]
    if order.levels:
        if mask is not None or order.row is not None:
            raise ParameterMismatch("levels does not combine with mask or stack")
        plans = plans_of(pooling, source.shape, source.dtype, order.levels)
    return Checked(
        order,
        plans,
        source,
        None if mask is None else np.array(mask, bool, copy=None, ndmin=len(plans[0].fine_shape)),
        None if indices is None else indices.astype(native(indices.dtype), copy=False),
        file,
        real_path(order.out) if order.out and order.row is None else "",
    )


def _check_output(job: Checked) -> None:
    first, out = job.plans[0], job.order.out
    if out is None or job.order.row is not None:
        if job.order.levels:
            raise ParameterMismatch("levels needs out, a name that ends in .ome.zarr")
        if first.output_bytes > MAX_TENSOR_BYTES:
            raise OutOfBounds(f"its output of {first.output_bytes:,} bytes needs a file; give out")
        return
    if job.file is not None:
        one, other = f"{job.file.real}/", f"{job.real_out}/"
        if one.startswith(other) or other.startswith(one):
            raise ParameterMismatch(f"the output {out} is the input itself; choose another")
    if job.order.levels:
        formats.check_pyramid(out, first.output_shape, first.output_dtypes[0], job.meaning)
    else:
        formats.check_output(out, first.output_shape, first.output_dtypes, job.meaning)
    outputs.check_free(out, overwrite=job.order.overwrite)
