"""The arrays of an unfinished output, which many processes fill box by box."""

import fcntl
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from poolq_shared import boxes, formats, outputs
from poolq_shared.formats import npy
from poolq_shared.formats.interface import Canvas, Plane
from poolq_shared.messages import Target


class Canvases:
    """Zarr and `.npy` are filled in place. Any other format is made from `.npy` at the end."""

    def __init__(self, folder: Path, target: Target) -> None:
        self._folder = folder
        self._target = target
        self._suffix = formats.suffix_of(target.file)
        self._is_zarr = formats.is_zarr(target.file)

    def create(self, planes: Sequence[Plane], *, pyramid: bool = False) -> None:
        if self._is_zarr:
            _zarr().create(self._path(0), self._suffix, planes, pyramid=pyramid)
        else:
            for number, plane in enumerate(planes):
                npy.create(self._path(number), plane)

    def exist(self) -> bool:
        return self._path(0).exists()

    @contextmanager
    def open(self, number: int) -> Iterator[Canvas]:
        if self._is_zarr:
            yield _zarr().open_canvas(self._path(0), number)
            return
        with self._path(number).open("r+b") as file:
            with suppress(OSError):  # Not every file system has locks.
                fcntl.flock(file, fcntl.LOCK_SH)
            if not os.path.samestat(os.fstat(file.fileno()), self._path(number).stat()):
                raise FileNotFoundError("it was finished meanwhile")
            yield npy.open_canvas(file)

    def publish(self, planes: Sequence[Plane]) -> None:
        if self._is_zarr:
            outputs.publish(self._path(0), self._target)
        elif self._suffix != ".npy" or not self._rename_if_unused():
            draft = self._folder / f"{secrets.token_hex(8)}.partial"
            with ExitStack() as stack:
                arrays = [
                    stack.enter_context(self.open(number)).read(boxes.whole(plane.shape))
                    for number, plane in enumerate(planes)
                ]
                outputs.write_draft(draft, self._target, arrays)
            outputs.publish(draft, self._target)

    def _rename_if_unused(self) -> bool:
        """A stale attempt that still has the file open must not get to alter the output."""
        with self._path(0).open("r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
            outputs.publish(self._path(0), self._target)
        return True

    def _path(self, number: int) -> Path:
        return self._folder / ("draft" if self._is_zarr else f"{number}.npy")


def _zarr() -> Any:
    """It is part of an extra, and slow to load."""
    return import_module("poolq_shared.formats.zarr")
