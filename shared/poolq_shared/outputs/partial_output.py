"""The arrays of an unfinished output, which many processes fill box by box."""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.formats import npy
from poolq_shared.formats.interface import Canvas, Plane
from poolq_shared.outputs import records as outputs
from poolq_shared.wire.messages import Target

# How long another run of the same job gets to finish a tile. A frozen one would never.
_WRITER_SECONDS = 2.0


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
        path = self._path(number)
        with _opened(path) as descriptor:
            _lock(descriptor, fcntl.LOCK_SH)
            if not os.path.samestat(os.fstat(descriptor), path.stat()):
                raise FileNotFoundError("it was finished meanwhile")
            if self._is_zarr:
                yield _zarr().open_canvas(path, number)
            else:
                with open(descriptor, "r+b", closefd=False) as file:
                    yield npy.open_canvas(file)

    def publish(self, planes: Sequence[Plane]) -> None:
        if not (self._is_zarr or self._suffix == ".npy") or not self._rename():
            draft = self._folder / f"{secrets.token_hex(8)}.partial"
            with ExitStack() as stack:
                arrays = [
                    stack.enter_context(self.open(number)).read(boxes.whole(plane.shape))
                    for number, plane in enumerate(planes)
                ]
                outputs.write_draft(draft, self._target, arrays)
            outputs.publish(draft, self._target)

    def _rename(self) -> bool:
        """A stale attempt that still has a file open must not get to alter the output.

        So such a file is not renamed, but copied. Zarr is written by name, which a rename ends.
        """
        with _opened(self._path(0)) as descriptor:
            deadline = time.monotonic() + _WRITER_SECONDS
            while (unused := _lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)) is False:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)
            if unused or self._is_zarr:
                outputs.publish(self._path(0), self._target)
            return bool(unused) or self._is_zarr

    def _path(self, number: int) -> Path:
        return self._folder / ("draft" if self._is_zarr else f"{number}.npy")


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


def _zarr() -> Any:
    """It is part of an extra, and slow to load."""
    return import_module("poolq_shared.formats.zarr")
