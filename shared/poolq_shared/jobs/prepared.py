"""`PreparedJob`: a job that has been checked and planned, and can run."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from msgspec.structs import replace

from poolq_shared import formats
from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import NAMES, Array, native
from poolq_shared.config.devices import CPU
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.formats.chunking import asked_chunking
from poolq_shared.formats.dataset import Dataset
from poolq_shared.formats.interface import Source
from poolq_shared.formats.metadata import Metadata
from poolq_shared.formats.pooled_metadata import pooled_metadata
from poolq_shared.host.memory import request_memory
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.jobs.input_files import File
from poolq_shared.jobs.pyramid import Pyramid, blueprint_of
from poolq_shared.outputs.target import Row, Target
from poolq_shared.pooling.plan import Plan
from poolq_shared.pooling.pooling import Pooling, pooling_to_dict
from poolq_shared.pooling.regions import Regions, output_shape
from poolq_shared.storage.interface import OBJECT
from poolq_shared.storage.locations import Url
from poolq_shared.tiling.blueprint import Blueprint, Image, Output
from poolq_shared.tiling.rounds import Reading
from poolq_shared.tiling.siblings import image_of
from poolq_shared.tiling.sizing import choose_grid, chunks_for, grid_for
from poolq_shared.tiling.tiles import Grid, TileSource


@dataclass(slots=True)
class PreparedJob:
    """A job that can run. Its `source` can be read only within its `prepare`."""

    arguments: Arguments
    config: ModelConfig
    pooling: Pooling  # With the settings that its file and its levels imply.
    plans: list[Plan]  # One; or a pyramid's copy of the source, and then its levels.
    source: Source
    file: File | None
    mask: Array | None = None
    indices: Array | None = None
    # Set for a list of poolings, regions or skip_first. Such outputs are made in memory.
    siblings: Sequence[Plan] = ()
    table: Array | None = None  # The starts and stops of its regions, as they travel.
    regions: Regions | None = None
    regions_by_row: Array | None = None  # How many each row of the batch has listed.
    row: Row | None = None
    pyramids: Sequence[Pyramid] = ()  # With levels, one for each image. `source` is the first's.
    dataset: Dataset | None = None
    sources: Mapping[str, Source] = field(default_factory=dict)  # A dataset's images, by key.
    slice_axes: int = 0  # How many of its first axes count files.
    mask_shape: Shape | None = None  # As it was given.
    target: Target | None = None
    is_done: bool = False  # Whether its output is up to date.
    reads: bool = False  # Whether workers read the input by its path.
    writes: bool = False  # Whether they write the output.
    is_streamed: bool = False  # Whether its tiles travel through Redis.
    tile_memory: int = 0  # What one tile may take, if the job is cut.

    @property
    def input_bytes(self) -> int:
        sources = [each.source for each in self.pyramids] or [self.source]
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in sources)

    @property
    def room(self) -> int:
        """About the bytes that pass through Redis for it."""
        if self.writes:
            return 0
        return (0 if self.reads else self.input_bytes) + (
            self.input_bytes if self.pyramids else self.output_bytes
        )

    @property
    def output_bytes(self) -> int:
        if not self.siblings:
            return self.plans[0].output_bytes
        return sum(
            math.prod(output_shape(each, self.regions)) * each.problem.out_dtype.itemsize
            for each in self.siblings
        )

    @property
    def metadata(self) -> Metadata:
        """That of its output, or of a pyramid's level 0."""
        if self.pyramids:
            return self.pyramids[0].metadata[0]
        if self.siblings:
            return Metadata(array_names=_names_of(self.arguments.siblings))
        return pooled_metadata(self.source.metadata, self.plans[0])

    @property
    def decodes_whole(self) -> bool:
        """Whether every tile would decode all of the file."""
        return self.source.chunks == self.source.shape

    def tile_source(self, source: Source | None = None) -> TileSource:
        """Gives its arrays in native byte order."""
        file = source or self.source
        dtype = native(file.dtype)
        return TileSource(
            file.shape,
            lambda box: file.read(box).astype(dtype, copy=False),
            self.mask,
            self.indices,
            None,
            file,
        )

    def open(self, image: Image | None) -> AbstractContextManager[TileSource]:
        """One image of its blueprint."""
        return nullcontext(self.tile_source(self.sources.get(image.key) if image else None))

    def check_unchanged(self) -> None:
        """Call it after the last read of the input, and before anything is published."""
        # Each read of an object shows its version, so one that is read at once needs no more.
        if self.file is not None and (self.tile_memory or self.file.version.inode != OBJECT):
            self.file.check_unchanged()

    def blueprint(self) -> Blueprint:
        """How it is cut, if it has a `tile_memory`."""
        # One worker decodes such a file once, and cuts it itself.
        at_once = self.writes and self.decodes_whole and self.dataset is None
        chunks = None if self.decodes_whole else self.source.chunks
        if self.pyramids:
            is_remote = Url in (type(self.arguments.out), type(self.file and self.file.place))
            reading = Reading(self.tile_memory, chunks, self.is_streamed, at_once, is_remote)
            dataset = None if self.arguments.is_to_one_file else self.dataset
            blueprint = blueprint_of(self.pyramids, dataset, self.arguments.options, reading)
        elif self.siblings:
            blueprint = Blueprint(
                [image_of(self.siblings, self.regions, self.source.shape, self.tile_memory, chunks)]
            )
        else:
            first, grid = self.plans[0], self._grid(None if self.pooling.color != "RAW" else chunks)
            if at_once:
                steps = tuple(max(size, 1) for size in first.output_shape)
                grid = Grid(steps, grid.chunks, None, grid.shards)
            outputs = [Output(pooling_to_dict(self.pooling), grid)]
            blueprint = Blueprint([Image(self.source.shape, NAMES[first.problem.dtype], outputs)])
        if self.writes and self.file and (parts := [part.as_part() for part in self.file.parts]):
            blueprint.images[:] = (
                replace(
                    image,
                    parts=parts if self.slice_axes else [parts[at]],
                    slice_axes=self.slice_axes,
                )
                for at, image in enumerate(blueprint.images)
            )
        return blueprint

    def _grid(self, source_chunks: Shape | None) -> Grid:
        out, first, memory = self.arguments.own_file, self.plans[0], self.tile_memory
        if out is None or not formats.is_zarr(out):
            return choose_grid(first, first.output_shape, memory, None, source_chunks)
        arranged = self.metadata if formats.suffix_of(out) == ".ome.zarr" else None
        if asked := asked_chunking(self.arguments.options, chunks_for(first), arranged):
            return grid_for(first, memory, asked, source_chunks)
        return choose_grid(first, first.output_shape, memory, chunks_for(first), source_chunks)


def _names_of(poolings: Sequence[Pooling]) -> tuple[str, ...]:
    """Their modes, with their numbers in the list if a mode comes twice."""
    modes = tuple(each.mode for each in poolings)
    return (
        modes if len(set(modes)) == len(modes) else tuple(f"{m}_{at}" for at, m in enumerate(modes))
    )


def own_memory() -> int:
    return request_memory(CPU, 1)
