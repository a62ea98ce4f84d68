"""`PartialOutput`: the arrays of an unfinished output, which many processes fill box by box."""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import cast

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.formats import catalog
from poolq_shared.formats.interface import ArraySpec, BoxWriter, WritableArray
from poolq_shared.outputs import records
from poolq_shared.outputs.target import Target

# How long another run of the same job gets to finish a tile. A frozen one would never.
_WRITER_SECONDS = 2.0


class PartialOutput:
    """A format that `writes_boxes` is filled in place. Any other is made from `.npy` at the end."""

    def __init__(self, folder: Path, target: Target) -> None:
        self._folder, self._target = folder, target
        final = formats.format_for(target.file)
        self._format = final if final.writes_boxes else catalog.NPY
        self._is_final, self._is_folder = final.writes_boxes, self._format.is_folder

    @property
    def _writer(self) -> BoxWriter:
        return cast(BoxWriter, self._format.code)

    def create(self, specs: Sequence[ArraySpec], *, pyramid: bool = False) -> None:
        suffix = formats.suffix_of(self._target.file)
        for number, part in enumerate([specs] if self._is_folder else [[spec] for spec in specs]):
            self._writer.create(self._path(number), suffix, part, pyramid=pyramid)

    def exist(self) -> bool:
        return self._path(0).exists()

    @contextmanager
    def open(self, number: int) -> Iterator[WritableArray]:
        path = records.own(self._path(number))
        with _opened(path) as descriptor:
            _lock(descriptor, fcntl.LOCK_SH)
            if not os.path.samestat(os.fstat(descriptor), path.stat()):
                raise FileNotFoundError("it was finished meanwhile")
            if self._is_folder:
                yield self._writer.open_writable(path, number)
            else:
                with open(descriptor, "r+b", closefd=False) as file:
                    yield self._writer.open_writable(file, number)

    def publish(self, specs: Sequence[ArraySpec]) -> None:
        if not self._is_final or not self._rename():
            draft = self._folder / f"{secrets.token_hex(8)}.partial"
            with ExitStack() as stack:
                arrays = [
                    stack.enter_context(self.open(number)).read(boxes.whole(spec.shape))
                    for number, spec in enumerate(specs)
                ]
                records.write_draft(draft, self._target, arrays)
            records.publish(draft, self._target)

    def _rename(self) -> bool:
        """A stale attempt that still has a file open must not get to alter the output.

        So such a file is not renamed, but copied. Zarr is written by name, which a rename ends.
        """
        with _opened(records.own(self._path(0))) as descriptor:
            deadline = time.monotonic() + _WRITER_SECONDS
            while (unused := _lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)) is False:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)
            if unused or self._is_folder:
                records.publish(self._path(0), self._target)
            return bool(unused) or self._is_folder

    def _path(self, number: int) -> Path:
        name = "draft" if self._is_folder else f"{number}.{self._format.module}"
        return self._folder / name


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int, kind: int) -> bool | None:
    """None where the file system has no locks."""
    try:
        fcntl.flock(descriptor, kind)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True
