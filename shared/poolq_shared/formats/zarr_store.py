"""A `Tree` as a store for zarr.

zarr's own stores follow any link, and read a folder that has gone as zeros.
"""

import asyncio
from collections.abc import Iterable
from typing import Any, NoReturn

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store

from poolq_shared.errors import NetworkNotRead
from poolq_shared.formats.interface import require_fit
from poolq_shared.storage.interface import Tree

_Requests = Iterable[tuple[str, ByteRequest | None]]


class ZarrStore(Store):
    supports_writes = supports_deletes = True
    supports_listing = False

    def __init__(self, tree: Tree, file_bytes: int, *, read_only: bool) -> None:
        """`file_bytes` is what one of the array's files holds when it is decoded."""
        super().__init__(read_only=read_only)
        self._tree = tree
        self._file_bytes = file_bytes

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await asyncio.to_thread(self._tree.read, key, _range_of(byte_range))
        if data is not None and not data:
            raise NetworkNotRead(f"{key} is truncated")
        require_fit(len(data or b""), self._file_bytes)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: _Requests
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    async def set(self, key: str, value: Buffer) -> None:
        await asyncio.to_thread(self._tree.write, key, value.to_bytes())

    async def delete(self, key: str) -> None:
        """zarr deletes a blank chunk. An output starts with none, and its values never change."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError

    exists = list = list_prefix = list_dir = _refuse


def _range_of(part: ByteRequest | None) -> tuple[int, int] | None:
    if isinstance(part, RangeByteRequest):
        return part.start, part.end
    if isinstance(part, OffsetByteRequest):
        return part.offset, 0
    return None if part is None else (-part.suffix, 0)
