"""`DiskAssembly`: a tiled output in the making, whose whole state lies in storage beside it.

So any worker can carry the job on, and so can a later run of the same command.
"""

import io
import socket
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import msgspec
import numpy as np

from poolq_shared import formats
from poolq_shared.arrays.boxes import Box
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import NotFound
from poolq_shared.formats.interface import ArraySpec
from poolq_shared.formats.metadata import pooled_metadata
from poolq_shared.outputs import records
from poolq_shared.outputs.partial_objects import PartialObjects
from poolq_shared.outputs.partial_output import PartialOutput
from poolq_shared.outputs.target import Target
from poolq_shared.storage import outputs_of, store_of
from poolq_shared.storage.interface import Work
from poolq_shared.storage.locations import Url
from poolq_shared.tiling.assembly import Assembly
from poolq_shared.tiling.blueprint import Blueprint, Step
from poolq_shared.tiling.merging import Partial
from poolq_shared.tiling.tiles import Tile


class DiskAssembly(Assembly):
    def __init__(self, target: Target, work: Work) -> None:
        self.blueprint = msgspec.msgpack.decode(work.blueprint, type=Blueprint)
        super().__init__(self.blueprint.steps())
        self.work, self._target, self._specs = work, target, _array_specs(target, self.steps)
        self._partial_output = (
            PartialOutput(work.folder, target)
            if isinstance(work.folder, Path)
            else PartialObjects(work, target, self._specs)
        )

    @classmethod
    def find(cls, target: Target) -> Self:
        """The work that was begun on this output."""
        with suppress(msgspec.DecodeError):
            if work := outputs_of(target.file).find_work(target.file, target.recipe):
                return cls(target, work)
        raise NotFound(
            f"the unfinished {target.file} is missing on {socket.gethostname()}: its folder is not "
            "shared with that host, or another run has taken it over"
        )

    @classmethod
    def begin(cls, target: Target, blueprint: Blueprint, *, audit: bool = True) -> Self:
        """Begins the work, or resumes it. Resumed work keeps the tiles that it began with."""
        outputs, steps = outputs_of(target.file), blueprint.steps()

        def create(folder: Path) -> None:
            for step in range(len(steps)):
                (folder / f"done-{step}").mkdir()
            PartialOutput(folder, target).create(
                _array_specs(target, steps), pyramid=len(steps) > 1
            )

        with records.writing(target.file):
            begin = partial(outputs.begin_work, target.file, target.recipe, target.overwrite)
            work = begin(encoded := msgspec.msgpack.encode(blueprint), create)
            if audit:
                work.audit()
            with suppress(msgspec.DecodeError):
                return cls(target, work)
            work.discard()
            return cls(target, begin(encoded, create))

    def twin(self) -> "DiskAssembly":
        """The same, for a tile on another thread."""
        work = self.work.twin()
        return self if work is self.work else DiskAssembly(self._target, work)

    def publish(self, check: Callable[[], None] = lambda: None) -> None:
        """Makes the complete work the output, unless `check` raises."""
        with records.unless_done(self._target), records.writing(self._target.file):
            if isinstance(self.work.folder, Url) and formats.is_zarr(self._target.file):
                cast(Any, self.work).commit(check)  # Its chunks are in place already.
                return
            check()
            self._partial_output.publish(self._specs)
        self.work.discard()

    def _write(self, step: int, box: Box, arrays: Sequence[Array]) -> None:
        # A pyramid has an array for each level, and no indices.
        for number, array in enumerate(arrays, step):
            with records.writing(self._target.file), self._partial_output.open(number) as writable:
                writable.write(box, array)

    def _read(self, step: int, box: Box) -> Array:
        with records.writing(self._target.file), self._partial_output.open(step) as writable:
            return writable.read(box)

    def _mark(self, tile: Tile) -> None:
        with records.writing(self._target.file):
            self.work.mark(_marker(tile))

    def _done(self, step: int) -> Collection[int]:
        with records.writing(self._target.file):
            names = self.work.marks(f"done-{step}")
        return {int(name) for name in names if name.isdecimal()}

    def _keep_partial(self, tile: Tile, partial: Partial) -> None:
        np.savez(archive := io.BytesIO(), *partial)
        with records.writing(self._target.file):
            self.work.mark(_marker(tile), archive.getvalue())

    def _partial(self, tile: Tile) -> Partial:
        place = self.work.folder / _marker(tile)
        with records.writing(self._target.file):
            if (data := store_of(place).read(place)) is None:
                raise FileNotFoundError("another run has taken it over")
            with np.load(io.BytesIO(data)) as archive:
                return list(archive.values())


def _marker(tile: Tile) -> str:
    return f"done-{tile.step}/{tile.number}"


def _array_specs(target: Target, steps: Sequence[Step]) -> list[ArraySpec]:
    specs, metadata = [], target.metadata
    for number, (plan, _, grid) in enumerate(steps):
        metadata = pooled_metadata(metadata, plan) if number else metadata
        specs += [
            ArraySpec(plan.output_shape, t, grid.chunks, metadata) for t in plan.output_dtypes
        ]
    return specs
