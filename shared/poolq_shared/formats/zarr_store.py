"""The folder under a Zarr array.

zarr's own store follows any link, reads a folder that has gone as zeros, and writes it anew.
"""

import os
import secrets
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store

from poolq_shared.errors import NetworkNotRead, OutOfBounds
from poolq_shared.formats.interface import require_fit
from poolq_shared.host import threads
from poolq_shared.host.cores import usable_cores
from poolq_shared.storage.paths import is_allowed, open_without_waiting, real_path
from poolq_shared.storage.versions import FolderWatch, Version

T = TypeVar("T")
_Requests = Iterable[tuple[str, ByteRequest | None]]


class Folder(Store):
    supports_writes = supports_deletes = True
    supports_listing = False

    def __init__(
        self,
        root: Path,
        within: Sequence[str] | None = None,
        version: Version | None = None,
        *,
        read_only: bool = False,
    ) -> None:
        super().__init__(read_only=read_only)
        self.root, self._within = root.absolute(), within
        self._watch = version and FolderWatch(self.root, version)
        self.file_bytes = sys.maxsize  # What one of its files holds when it is decoded.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Folder) and other.root == self.root

    def locate(self, key: str) -> Path:
        """Where a key lies, if that may be opened."""
        if key.startswith("/") or ".." in key.split("/"):
            raise OutOfBounds(f"{key} leads outside the Zarr folder")
        path = self.root / key
        if self._within is not None and not is_allowed(f"{real_path(path)}/", self._within):
            raise OutOfBounds(f"{key or 'it'} leads outside the folders that the worker may open")
        return path

    def read(self, key: str, part: tuple[int, int] | None = None) -> bytes | None:
        """None for a file that was never written, which is how Zarr stores a blank chunk.

        A `part` that stops at 0 runs to the end, and one that starts below 0 counts from there.
        """
        path = self.locate(key)
        try:
            file = open(path, "rb", opener=open_without_waiting)  # noqa: SIM115
        except (FileNotFoundError, NotADirectoryError):
            self.root.stat()
            above = next(each for each in (path, *path.parents) if os.path.lexists(each))
            if not above.exists():
                raise NetworkNotRead(f"{above} is a link to something that is missing") from None
            if self._watch:
                self._watch.missed(path)
            return None
        with file:
            size = os.fstat(file.fileno()).st_size
            start, stop = part or (0, 0)
            start, stop = start + size if start < 0 else start, stop or size
            if not 0 <= start < stop <= size:
                raise NetworkNotRead(f"{key} is truncated")
            file.seek(start)
            data = file.read(stop - start)
        if self._watch:
            self._watch.found()
        return data

    def each(self, work: Callable[[T], object], items: Iterable[T], most: int) -> None:
        """Runs work that reads or writes files, on as many threads as pay, and at `most`."""
        threads.each(work, items, min(most, usable_cores()))

    def write(self, key: str, data: bytes | memoryview) -> None:
        """A chunk appears whole, so one that is written again is never seen half done."""
        path = self.locate(key)
        draft = path.with_name(f".{secrets.token_hex(8)}.partial")
        if not path.parent.is_dir():
            for parent in reversed(Path(key).parents[:-1]):
                (self.root / parent).mkdir(exist_ok=True)
        try:
            draft.write_bytes(data)
            draft.replace(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = self.read(key, _range_of(byte_range))
        require_fit(len(data or b""), self.file_bytes)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: _Requests
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    async def exists(self, key: str) -> bool:
        return self.locate(key).is_file()

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()
        self.write(key, value.as_numpy_array().data)

    async def delete(self, key: str) -> None:
        self._check_writable()
        self.locate(key).unlink(missing_ok=True)

    def list(self) -> AsyncIterator[str]:
        raise NotImplementedError

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError


def _range_of(part: ByteRequest | None) -> tuple[int, int] | None:
    if isinstance(part, RangeByteRequest):
        return part.start, part.end
    if isinstance(part, OffsetByteRequest):
        return part.offset, 0
    return None if part is None else (-part.suffix, 0)
