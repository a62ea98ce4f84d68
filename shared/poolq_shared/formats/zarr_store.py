"""The folder under a Zarr array.

zarr's own store follows any link, reads a folder that has gone as zeros, and writes it anew.
"""

import os
import secrets
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store

from poolq_shared.errors import NetworkNotRead, OutOfBounds
from poolq_shared.storage.paths import is_allowed, real_path

_Requests = Iterable[tuple[str, ByteRequest | None]]


class Folder(Store):
    supports_writes = supports_deletes = True
    supports_listing = False

    def __init__(
        self, root: Path, within: Sequence[str] | None = None, *, read_only: bool = False
    ) -> None:
        super().__init__(read_only=read_only)
        self.root, self._within = root.absolute(), within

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

    def read(self, key: str, part: ByteRequest | None = None) -> bytes | None:
        """None for a file that was never written, which is how Zarr stores a blank chunk."""
        path = self.locate(key)
        if not path.is_file():
            self.root.stat()
            if path.is_symlink():
                raise NetworkNotRead(f"{key} is a link to a file that is missing")
            return None
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            start, stop = _range_of(part, size)
            if not 0 <= start < stop <= size:
                raise NetworkNotRead(f"{key} is truncated")
            file.seek(start)
            return file.read(stop - start)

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
        data = self.read(key, byte_range)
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


def _range_of(part: ByteRequest | None, size: int) -> tuple[int, int]:
    if part is None:
        return 0, size
    if isinstance(part, RangeByteRequest):
        return part.start, part.end
    if isinstance(part, OffsetByteRequest):
        return part.offset, size
    return size - part.suffix, size
