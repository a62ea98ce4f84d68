"""`prepare`: decides how a job will run, from its input's header and its settings.

The client, the command line and `poolq plan` all call it, before anything is queued.
"""

import hashlib
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Box
from poolq_shared.arrays.dtypes import Array, native
from poolq_shared.arrays.inputs import as_host_array
from poolq_shared.config.devices import CPU
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import OutOfBounds, ParameterMismatch, PoolqError, Unsupported
from poolq_shared.formats.interface import Source
from poolq_shared.formats.metadata import AxisScale, Metadata, pooled_metadata
from poolq_shared.host import threads
from poolq_shared.host.memory import LEAST_MEMORY, request_memory
from poolq_shared.jobs.arguments import Arguments, extras_of, is_file
from poolq_shared.limits import (
    MAX_FILE_BYTES,
    MAX_TENSOR_BYTES,
    MAX_TINY_CHUNKS,
    MIN_STORED_SHARE,
    TINY_CHUNK,
)
from poolq_shared.outputs import records
from poolq_shared.outputs.stack import Stack
from poolq_shared.outputs.target import Target, stored_path
from poolq_shared.pooling.plan import Plan, plan_for
from poolq_shared.pooling.pooling import Pooling, pooling_to_dict
from poolq_shared.storage import check_unchanged, real_of, remote_store, store_of
from poolq_shared.storage.interface import OBJECT, UNLISTED, UNVERSIONED, Version, require_free
from poolq_shared.storage.locations import Location, Url, private
from poolq_shared.tiling.blueprint import Blueprint, for_pyramid, make_blueprint, plans_of
from poolq_shared.tiling.sizing import TILE_BYTES, fits, untiled_bytes
from poolq_shared.tiling.tiles import Grid, TileSource
from poolq_shared.wire.messages import encode

# A file beyond this is cut even if it fits: it spreads over the fleet, and resumes after a kill.
_LARGE_FILE_BYTES = 2 * TILE_BYTES


class Runners(Protocol):
    """The processes that will pool a job."""

    @property
    def memory(self) -> int:
        """What one request may take in the smallest of them."""

    @property
    def most_room(self) -> float:
        """The bytes of Redis that one job may take."""

    def can_open(self, real: str) -> bool: ...

    def can_write(self, path: Location, real: str) -> bool: ...


class ThisProcess(NamedTuple):
    """Runs a job with no queue, so it hands no path to anyone."""

    memory: int
    most_room: float = math.inf

    def can_open(self, real: str) -> bool:
        return False

    def can_write(self, path: Location, real: str) -> bool:
        return False


class File(NamedTuple):
    """An input that has a path or a URL."""

    place: str | Url
    real: str
    version: Version

    def is_open_to(self, runners: Runners) -> bool:
        """A signed URL stays here, as does one that redirects to where the runners may not go."""
        if isinstance(self.place, Url) and (
            self.place.is_signed or not runners.can_open(str(self.place))
        ):
            return False
        return runners.can_open(self.real)


@dataclass(slots=True)
class PreparedJob:
    """A job that can run. Its `source` can be read only within its `prepare`."""

    arguments: Arguments
    config: ModelConfig
    plans: list[Plan]  # One; or a pyramid's copy of the source, and then its levels.
    source: Source
    mask: Array | None
    indices: Array | None
    file: File | None
    target: Target | None = None
    is_done: bool = False  # Whether its output is up to date.
    reads: bool = False  # Whether workers read the input by its path.
    writes: bool = False  # Whether they write the output.
    tile_memory: int = 0  # What one tile may take, if the job is cut.

    @property
    def pooling(self) -> Pooling:
        """With the layout and the ceil mode that its file and its levels imply."""
        return self.plans[-1].pooling

    @property
    def input_bytes(self) -> int:
        return math.prod(self.source.shape) * self.source.dtype.itemsize

    @property
    def room(self) -> int:
        """About the bytes that pass through Redis for it."""
        if self.writes:
            return 0
        return (0 if self.reads else self.input_bytes) + self.plans[0].output_bytes

    @property
    def metadata(self) -> Metadata:
        """That of its output, or of a pyramid's level 0."""
        metadata, rank = self.source.metadata, len(self.source.shape)
        if self.arguments.levels and not metadata.scales:
            metadata = msgspec.structs.replace(metadata, scales=(AxisScale(),) * rank)
        return pooled_metadata(metadata, self.plans[0])

    @property
    def decodes_whole(self) -> bool:
        """Whether every tile would decode all of the file."""
        return self.source.chunks == self.source.shape

    def tile_source(self) -> TileSource:
        """Gives its arrays in native byte order."""
        read, dtype = self.source.read, self.plans[0].problem.dtype
        return TileSource(
            self.source.shape,
            lambda box: read(box).astype(dtype, copy=False),
            self.mask,
            self.indices,
        )

    def check_unchanged(self) -> None:
        """Call it after the last read of the input, and before anything is published."""
        # Each read of an object shows its version, so one that is read at once needs no more.
        if self.file is not None and (self.tile_memory or self.file.version.inode != OBJECT):
            place = self.file.place
            check_unchanged(place if isinstance(place, Url) else self.file.real, self.file.version)

    def blueprint(self) -> Blueprint:
        """How it is cut, if it has a `tile_memory`."""
        out, shape = self.arguments.own_file, self.source.shape
        chunks = None if self.decodes_whole else self.source.chunks
        chunked = bool(self.arguments.levels) or (out is not None and formats.is_zarr(out))
        blueprint = make_blueprint(self.plans, shape, chunks, self.tile_memory, chunked=chunked)
        if self.writes and self.decodes_whole:  # One worker decodes it once, and cuts it itself.
            steps = tuple(max(size, 1) for size in self.plans[0].output_shape)
            blueprint.grids[0] = Grid(steps, blueprint.grids[0].chunks)
        return blueprint


@contextmanager
def prepare(
    arguments: Arguments,
    config: ModelConfig,
    runners: Runners,
    stack: Stack | None = None,
    *,
    check_output: bool = True,
) -> Iterator[PreparedJob]:
    """Raises whatever the input's shape and dtype, or the output's name, rule out."""
    x, out = arguments.x, arguments.own_file
    name = os.fsdecode(x) if isinstance(x, str | os.PathLike) else x if isinstance(x, Url) else None
    if isinstance(name, Url) and isinstance(out, Url) and out.known is None and check_output:
        file, there = threads.together(partial(find, name), partial(records.existing, out))
    else:
        file, there = None if name is None else find(name), _NOT_ASKED
    with _open(arguments, name, file) as source:
        try:
            job, real_out = plan_job(arguments, config, source, file), real_of(out) if out else ""
            found = check_output and _check_output(job, real_out, there)
        except (PoolqError, OSError) as error:
            if not is_file(x):
                raise
            raise formats.named(name or getattr(x, "name", "the open file"), error) from error
        row = stack.admit(arguments.row, job.plans[0]) if stack and arguments.row else None
        _choose_route(job, runners, real_out)
        if arguments.out is not None:
            recipe = recipe_of(arguments, config, file, job.pooling, job.mask, job.indices)
            path, metadata = stored_path(arguments.out), _NO_METADATA if row else job.metadata
            job.target = Target(path, arguments.overwrite, job.writes, recipe, metadata, row)
            job.is_done = stack.holds(job.target) if stack else found == recipe
            if out is not None and job.is_done:
                records.clear_work(out)
            elif isinstance(out, Url) and not job.tile_memory and not formats.is_zarr(out):
                has_old_work = bool(store_of(out).children(private(out, "work")))
                job.target = msgspec.structs.replace(job.target, has_old_work=has_old_work)
        yield job


def find(name: str | Url) -> File | None:
    """None for a pipe, which only this process can read, and only once."""
    try:
        if isinstance(name, Url) and name.known is None and not formats.is_zarr(name):
            name = remote_store(name).look(name)
        version = store_of(name).version(name)
    except (OSError, ValueError) as error:
        raise formats.named(name, error) from error
    is_pipe = not version.size and isinstance(name, str) and Path(name).is_fifo()
    return None if is_pipe else File(name, real_of(name), version)


def _open(
    arguments: Arguments, name: str | Url | None, file: File | None
) -> AbstractContextManager[Source]:
    labels, memory = arguments.pooling.mode == "mode", _own_memory()
    if name is not None:
        return formats.open_path(
            file.place if file else name,
            arguments.key,
            labels=labels,
            version=file and file.version,
            memory=memory,
        )
    if is_file(arguments.x):
        return formats.open_file(arguments.x, arguments.key, labels=labels, memory=memory)
    array = as_host_array(arguments.x)

    def read(box: Box) -> Array:
        return array if boxes.shape_of(box) == array.shape else array[boxes.slices(box)]

    return nullcontext(Source(array.shape, array.dtype, read))


def plan_job(
    arguments: Arguments, config: ModelConfig, source: Source, file: File | None
) -> PreparedJob:
    pooling = for_pyramid(arguments.pooling) if arguments.levels else arguments.pooling
    if pooling.layout is None and source.metadata.layout is not None:
        pooling = replace(pooling, layout=source.metadata.layout)
    mask, indices = extras_of(arguments)
    _check_chunks(source, file)
    plans = [plan_for(pooling, source, mask, indices, _most_bytes(file))]
    if arguments.levels:
        if mask is not None or arguments.row is not None:
            raise ParameterMismatch("levels does not combine with mask or stack")
        plans = plans_of(pooling, source.shape, source.dtype, arguments.levels)
    if mask is not None:
        mask = np.array(mask, bool, copy=None, ndmin=len(plans[0].fine_shape))
    if indices is not None:
        indices = indices.astype(native(indices.dtype), copy=False)
    return PreparedJob(arguments, config, plans, source, mask, indices, file)


def _most_bytes(file: File | None) -> int:
    """Only a file may be larger than memory, and not one that holds next to nothing."""
    stored = int(file.version.size / MIN_STORED_SHARE) if file else 0
    # Rounded, so that files of different sizes share their plans.
    return min(max(1 << stored.bit_length(), MAX_TENSOR_BYTES), MAX_FILE_BYTES)


def _check_chunks(source: Source, file: File | None) -> None:
    """Each chunk costs time, stored or not, so a few bytes of header could ask for hours."""
    if file is None or source.chunks is None or 0 in source.shape:
        return
    count, size = boxes.count(source.shape, source.chunks), math.prod(source.chunks)
    if count > max(MAX_TINY_CHUNKS, file.version.size) and size < TINY_CHUNK:
        raise OutOfBounds(
            f"it states {count:,} chunks of {source.chunks} in {file.version.size:,} bytes; "
            "save it with larger chunks"
        )


def _check_output(job: PreparedJob, real_out: str, there: Any) -> str | None:
    """Returns the recipe of what is there."""
    check_format(job)
    if (out := job.arguments.own_file) is None:
        return None
    if job.file is not None:
        one, other = f"{job.file.real or job.file.place}/", f"{real_out}/"
        if one.startswith(other) or other.startswith(one):
            raise ParameterMismatch(f"the output {out} is the input itself; choose another")
    found = records.existing(out) if there is _NOT_ASKED else there
    require_free(out, found, job.arguments.overwrite)
    return found.recipe if found else None


def check_format(job: PreparedJob) -> None:
    """Raises unless the job's output fits where it goes."""
    first, out, levels = job.plans[0], job.arguments.own_file, job.arguments.levels
    if out is None:
        if levels:
            raise ParameterMismatch("levels needs out, a name that ends in .ome.zarr")
        if first.output_bytes > MAX_TENSOR_BYTES:
            raise OutOfBounds(f"its output of {first.output_bytes:,} bytes needs a file; give out")
        return
    if levels and not formats.is_zarr(out):
        raise Unsupported(f"{out}: levels are written as OME-Zarr; end the name with .ome.zarr")
    suffix = ".ome.zarr" if levels else formats.suffix_of(out)
    formats.format_for(out).code.check(
        suffix, first.output_shape, first.output_dtypes, job.metadata
    )


def _choose_route(job: PreparedJob, runners: Runners, real_out: str) -> None:
    """Decides how a job travels: as paths or as arrays, and whole or in tiles."""
    size, out, levels = untiled_bytes(job.plans[0]), job.arguments.own_file, job.arguments.levels
    job.reads = job.file is not None and job.file.is_open_to(runners)
    job.writes = job.reads and out is not None and runners.can_write(out, real_out)
    if size < LEAST_MEMORY and not levels:  # No need to ask what the workers have.
        return
    # Nothing that is large leaves a worker that reads a file and returns a small output.
    moved = size if job.writes or not job.reads else job.plans[0].output_bytes
    is_large = moved > _LARGE_FILE_BYTES and is_file(job.arguments.x)
    if levels or is_large or job.room > runners.most_room or not fits(size, runners.memory):
        job.tile_memory = runners.memory
        if not job.writes or job.mask is not None or job.indices is not None:
            job.reads, job.writes = job.reads and not job.decodes_whole, False
            job.tile_memory = int(min(job.tile_memory, runners.most_room))


def recipe_of(
    arguments: Arguments,
    config: ModelConfig,
    file: File | None,
    pooling: Pooling,
    *extras: Array | None,
) -> str:
    """A digest of all that the output depends on, which its record keeps.

    If a release changes it, outputs are made again, but stay poolq's own.
    """
    if file is None or file.version.inode in (UNVERSIONED, UNLISTED):
        return secrets.token_hex(16)  # Nothing tells whether it is the one from last time.
    real, version = file.real, file.version
    if isinstance(file.place, Url):  # Its recipe is needed before its header is read.
        real, pooling = str(file.place), arguments.pooling
    source = os.fsencode(real), version.stamp, version.touched_ns, arguments.key
    settings = _described(pooling), arguments.levels, config.precision
    digest = hashlib.blake2b(encode((source, settings)), digest_size=16)
    for array in extras:
        if array is not None:
            digest.update(encode(array.shape))
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


_described = lru_cache(maxsize=256)(pooling_to_dict)
_NO_METADATA, _NOT_ASKED = Metadata(), object()
_own_memory = cache(lambda: request_memory(CPU, 1))
