"""`DiskAssembly`: a tiled output in the making, whose whole state lies in a folder beside it.

So any worker can carry the job on, and so can a later run of the same command. The folder is named
by the output's recipe, which keeps the work for a changed input or setting apart.
"""

import os
import secrets
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from poolq_shared.arrays.boxes import Box
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import GeneralError, NotFound
from poolq_shared.formats.interface import ArraySpec
from poolq_shared.formats.metadata import pooled_metadata
from poolq_shared.outputs import records
from poolq_shared.outputs.partial_output import PartialOutput
from poolq_shared.outputs.target import Target
from poolq_shared.tiling.assembly import Assembly
from poolq_shared.tiling.blueprint import Blueprint
from poolq_shared.tiling.merging import Partial
from poolq_shared.tiling.tiles import Tile

_BLUEPRINT = "blueprint-1.msgpack"  # The number is the version of the folder's format.


def work_folder(target: Target) -> Path:
    return records.private(target.file, "work") / target.recipe


class DiskAssembly(Assembly):
    def __init__(self, target: Target, blueprint: Blueprint, folder: Path) -> None:
        super().__init__(blueprint.steps())
        self.blueprint = blueprint
        self.folder = folder
        self._target = target
        self._partial_output = PartialOutput(folder, target)

    @classmethod
    def find(cls, target: Target) -> Self:
        """The work that was begun on this output."""
        with suppress(OSError, msgspec.DecodeError):
            folder = records.own(work_folder(target))
            blueprint = msgspec.msgpack.decode((folder / _BLUEPRINT).read_bytes(), type=Blueprint)
            if (found := cls(target, blueprint, folder))._partial_output.exist():
                return found
        raise NotFound(
            f"the unfinished {target.file} is missing on {socket.gethostname()}: its folder is not "
            "shared with that host, or another run has taken it over"
        )

    @classmethod
    def begin(cls, target: Target, blueprint: Blueprint) -> Self:
        """Begins the work, or resumes it. Resumed work keeps the tiles that it began with."""
        with suppress(NotFound):
            return cls.find(target)
        work = work_folder(target).parent
        fresh = cls(target, blueprint, records.private(target.file, f"{secrets.token_hex(8)}.new"))
        with records.writing(target.file):
            try:
                for step in range(len(fresh.steps)):
                    (fresh.folder / f"done-{step}").mkdir(parents=True)
                (fresh.folder / _BLUEPRINT).write_bytes(msgspec.msgpack.encode(blueprint))
                fresh._partial_output.create(fresh._array_specs(), pyramid=len(fresh.steps) > 1)
                with records.locked(target.file):
                    with suppress(NotFound):  # Another run may have begun it meanwhile.
                        return cls.find(target)
                    if records.is_current(target):
                        raise GeneralError(f"another run has just finished {target.file}")
                    records.remove(work)
                    work.mkdir(exist_ok=True)
                    fresh.folder.rename(work_folder(target))
            finally:
                records.remove(fresh.folder)
        return cls.find(target)

    def publish(self) -> None:
        """Makes the complete work the output."""
        with records.unless_done(self._target), records.writing(self._target.file):
            self._partial_output.publish(self._array_specs())
        records.remove(self.folder.parent)

    def _array_specs(self) -> list[ArraySpec]:
        specs, metadata = [], self._target.metadata
        for number, (plan, _, grid) in enumerate(self.steps):
            metadata = pooled_metadata(metadata, plan) if number else metadata
            specs += [
                ArraySpec(plan.output_shape, t, grid.chunks, metadata) for t in plan.output_dtypes
            ]
        return specs

    def _write(self, step: int, box: Box, arrays: Sequence[Array]) -> None:
        # A pyramid has an array for each level, and no indices.
        for number, array in enumerate(arrays, step):
            with records.writing(self._target.file), self._partial_output.open(number) as writable:
                writable.write(box, array)

    def _read(self, step: int, box: Box) -> Array:
        with records.writing(self._target.file), self._partial_output.open(step) as writable:
            return writable.read(box)

    def _marker(self, tile: Tile) -> Path:
        return records.own(self.folder / f"done-{tile.step}" / str(tile.number))

    def _mark(self, tile: Tile) -> None:
        with records.writing(self._target.file):
            self._marker(tile).touch()

    def _done(self, step: int) -> Collection[int]:
        with records.writing(self._target.file):
            names = os.listdir(self.folder / f"done-{step}")  # noqa: PTH208
        return {int(name) for name in names if name.isdecimal()}

    def _keep_partial(self, tile: Tile, partial: Partial) -> None:
        draft = self.folder / f"{secrets.token_hex(8)}.npz"
        with records.writing(self._target.file):
            np.savez(draft, *partial)
            draft.replace(self._marker(tile))

    def _partial(self, tile: Tile) -> Partial:
        with records.writing(self._target.file), np.load(self._marker(tile)) as archive:
            return list(archive.values())
