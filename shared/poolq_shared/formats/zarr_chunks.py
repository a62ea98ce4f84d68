"""Reads the usual encodings of Zarr chunk by chunk, with no more memory than a chunk may take.

zarr's own pipeline inflates a chunk to whatever size that asks for. It serves the other encodings.
"""

import math
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import google_crc32c
import imagecodecs
import numcodecs
import numpy as np

from poolq_shared.arrays.boxes import Box, Shape, cells, overlap, shape_of, slices
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.errors import NetworkNotRead
from poolq_shared.formats.zarr_store import Folder

_ABSENT = 2**64 - 1  # A shard's offset for a chunk that it leaves out.
_CHECKSUM_BYTES = 4
# Of the chunks that are being decoded at once.
_MOST_BYTES = 2**26


class Encoding(NamedTuple):
    dtype: DType  # In its stored byte order.
    compressor: str  # Its name, or empty.
    checksum: bool
    index_at: str = ""  # Where a shard has its index: start or end. Empty with no shards.


def encoding_of(described: dict[str, Any], dtype: DType) -> Encoding | None:
    """None for one that this module does not read."""
    if dtype.kind not in "biuf":
        return None
    if described["zarr_format"] == 2:
        name = (described["compressor"] or {"id": ""})["id"]
        is_plain = described["order"] == "C" and not described["filters"]
        return Encoding(dtype, name, False) if is_plain and name in _DECODERS else None
    codecs, index_at = list(described["codecs"]), ""
    if _names(codecs) == ["sharding_indexed"]:
        shard = codecs[0]["configuration"]
        index = shard["index_codecs"]
        if _names(index) != ["bytes", "crc32c"] or _byte_order(index[0]) != "<":
            return None
        codecs, index_at = list(shard["codecs"]), shard["index_location"]
    first, *rest = _names(codecs)
    checksum = rest[-1:] == ["crc32c"]
    name = " ".join(rest[: len(rest) - checksum])
    if first != "bytes" or name not in _DECODERS:
        return None
    return Encoding(dtype.newbyteorder(_byte_order(codecs[0])), name, checksum, index_at)


class Chunks(NamedTuple):
    """One array of a folder."""

    folder: Folder
    key_of: Callable[[tuple[int, ...]], str]  # Takes a file's position in the grid of files.
    encoding: Encoding
    chunks: Shape
    files: Shape  # The elements of one file: those of a shard, or of a chunk.
    fill: Any

    def read(self, box: Box) -> Array:
        out = np.empty(shape_of(box), self.encoding.dtype.newbyteorder("="))
        size = math.prod(self.chunks) * out.itemsize

        def read_chunk(place: tuple[Box, str, tuple[int, int] | None]) -> None:
            covered, key, part = place
            data = None if part and part[0] == _ABSENT else self.folder.read(key, part)
            shared = overlap(covered, box)
            values = self.fill if data is None else self._decode(key, data)[slices(shared, covered)]
            out[slices(shared, box)] = values

        self.folder.each(read_chunk, self._places(box), _MOST_BYTES // max(size, 1))
        return out

    def _places(self, box: Box) -> Iterator[tuple[Box, str, tuple[int, int] | None]]:
        """Each chunk that a box touches, with its file, and its bytes there if that is a shard."""
        for position, file in cells(box, self.files):
            key = self.key_of(position)
            if not self.encoding.index_at:
                yield file, key, None
                continue
            index = self._index(key)
            for inner, covered in cells(overlap(file, box), self.chunks):
                at = tuple(n % size for n, size in zip(inner, index.shape, strict=False))
                start, length = map(int, index[at])
                yield covered, key, (start, start + length)

    def _index(self, key: str) -> Array:
        shape = (*(file // chunk for file, chunk in zip(self.files, self.chunks, strict=True)), 2)
        size = math.prod(shape) * 8 + _CHECKSUM_BYTES
        data = self.folder.read(key, (0, size) if self.encoding.index_at == "start" else (-size, 0))
        if data is None:
            return np.broadcast_to(np.uint64(_ABSENT), shape)
        return np.frombuffer(_checked(key, data), "<u8").reshape(shape)

    def _decode(self, key: str, data: bytes) -> Array:
        size = math.prod(self.chunks) * self.encoding.dtype.itemsize
        decode = _DECODERS[self.encoding.compressor]
        try:
            decoded = decode(_checked(key, data) if self.encoding.checksum else data, size)
            return np.frombuffer(decoded, self.encoding.dtype).reshape(self.chunks)
        except (ValueError, RuntimeError, zlib.error) as error:
            raise NetworkNotRead(
                f"{key} is damaged: it does not decode to its chunk's {size:,} bytes ({error})"
            ) from error


def _names(codecs: Sequence[dict[str, Any]]) -> list[str]:
    return [codec["name"] for codec in codecs]


def _byte_order(codec: dict[str, Any]) -> Literal["<", ">"]:
    return ">" if codec.get("configuration", {}).get("endian") == "big" else "<"


def _checked(key: str, data: bytes) -> bytes:
    content, checksum = bytes(data[:-_CHECKSUM_BYTES]), data[-_CHECKSUM_BYTES:]
    if google_crc32c.value(content) != int.from_bytes(checksum, "little"):
        raise NetworkNotRead(f"{key} is damaged: it fails its checksum")
    return content


def _blosc(data: bytes, size: int) -> Any:
    decoded, _, stored = struct.unpack_from("<4x3I", data) if len(data) >= 16 else (0, 0, 0)
    if decoded != size or stored > len(data):  # The library trusts its header.
        raise ValueError(f"it states {decoded:,}, in {stored:,} of its {len(data):,}")
    return numcodecs.Blosc().decode(data, np.empty(size, np.uint8))


def _zstd(data: bytes, size: int) -> Any:
    return imagecodecs.zstd_decode(data, out=size)


def _inflate(data: bytes, size: int) -> bytes:
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # With gzip's header, or zlib's.
    decoded = stream.decompress(data, size + 1)
    if not stream.eof:
        raise ValueError("it is cut short, or goes on")
    return decoded


_DECODERS: dict[str, Callable[[bytes, int], Any]] = {
    "": lambda data, size: data,
    "blosc": _blosc,
    "zstd": _zstd,
    "gzip": _inflate,
    "zlib": _inflate,
}
