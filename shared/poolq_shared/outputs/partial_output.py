"""`PartialOutput`: the arrays of an unfinished output on a disk, which many processes fill."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.config.volume_options import NO_OPTIONS
from poolq_shared.formats import catalog, npy
from poolq_shared.formats.interface import ArraySpec, Source, WritableArray
from poolq_shared.outputs import records
from poolq_shared.outputs.target import Target
from poolq_shared.pooling.plan import Plan
from poolq_shared.storage import outputs_of
from poolq_shared.storage.file_outputs import shared, unshared
from poolq_shared.storage.files import FileTree
from poolq_shared.storage.interface import Tree
from poolq_shared.storage.locations import Location
from poolq_shared.storage.paths import real_path, remove

# How long another run of the same job gets to finish a tile. A frozen one would never.
_WRITER_SECONDS = 2.0


class PartialOutput:
    """Zarr and `.npy` are filled in place. Any other format is made from `.npy` at the end."""

    def __init__(self, folder: Path, target: Target) -> None:
        self._folder, self._target = folder, target
        self._format = formats.format_for(target.file)

    def create(
        self,
        specs: Sequence[ArraySpec],
        plans: Sequence[Plan] = (),
        documents: Mapping[str, bytes] | None = None,
    ) -> None:
        """A pyramid has `plans`. A dataset has `documents`, which say it all."""
        if self._format.is_folder:
            zarr, suffix = catalog.load(self._format), formats.suffix_of(self._target.file)
            options = self._target.options or NO_OPTIONS
            zarr.create(
                self._path(0), documents or zarr.documents_of(suffix, specs, options, plans)
            )
        else:
            for number, spec in enumerate(specs):
                npy.create(self._path(number), spec)

    def create_scratch(self, name: str, spec: ArraySpec) -> None:
        npy.create(self._folder / f"{name}.npy", spec)

    @contextmanager
    def open(self, array: int | str, like: Source | None = None) -> Iterator[WritableArray]:
        """What is written is synced, so that a tile's mark never outlasts its data."""
        if self._format.is_folder:
            with (
                self.open_folder() as folder,
                catalog.load(self._format).open_writable(folder, array, like) as writable,
            ):
                yield writable
        else:
            with self.open_scratch(str(int(array)), None) as writable:
                yield writable

    @contextmanager
    def open_folder(self) -> Iterator[Tree]:
        with shared(path := self._path(0)):
            yield FileTree(path, [real_path(path)])  # No link may lead a write out of it.

    @contextmanager
    def open_scratch(self, name: str, spec: ArraySpec | None) -> Iterator[WritableArray]:
        with shared(self._folder / f"{name}.npy") as descriptor:
            with open(descriptor, "r+b", closefd=False) as file:
                yield npy.open_writable(file)
            os.fdatasync(descriptor)

    def publish(self, specs: Sequence[ArraySpec]) -> None:
        """A stale attempt that still has a file open must not get to alter the output.

        So such a file is not renamed, but copied. Zarr is written by name, which a rename ends.
        """
        if self._format in (catalog.NPY, catalog.ZARR):
            with unshared(self._path(0), _WRITER_SECONDS) as unused:
                if unused or self._format.is_folder:
                    records.publish(self._path(0), self._target, keep=True)
                    return
        with ExitStack() as stack:
            arrays = [
                stack.enter_context(self.open(number)).read(boxes.whole(spec.shape))
                for number, spec in enumerate(specs)
            ]
            name = self._folder / f"{secrets.token_hex(8)}.partial"
            draft = records.write_draft(self._target, arrays, name)
        records.publish(draft, self._target)

    def _path(self, number: int) -> Path:
        return self._folder / ("draft" if self._format.is_folder else f"{number}.npy")


@contextmanager
def filled_here(
    target: Target, specs: Sequence[ArraySpec], name: Location
) -> Iterator[PartialOutput]:
    """An output that this process fills alone, and that is published at the end."""
    folder = outputs_of(target.file).draft(name)
    try:
        folder.mkdir()
        (partial := PartialOutput(folder, target)).create(specs)
        yield partial
        partial.publish(specs)
    finally:
        remove(folder)
