"""Reads the usual encodings of Zarr, a chunk on each thread.

zarr's own pipeline takes several times as long, and inflates a chunk to any size that it states.
"""

import math
import queue
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import google_crc32c
import imagecodecs
import numpy as np

from poolq_shared.arrays.boxes import Box, Shape, cells, overlap, shape_of, slices
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.errors import NetworkNotRead
from poolq_shared.host import threads
from poolq_shared.host.cores import own_cores
from poolq_shared.storage.interface import Bytes, Range, Tree

ABSENT = 2**64 - 1  # A shard's offset for a chunk that it leaves out.
CHECKSUM_BYTES = 4
# Of the chunks that are being decoded or encoded at once.
_MOST_BYTES = 2**26


class Encoding(NamedTuple):
    dtype: DType  # In its stored byte order.
    compressor: str  # Its name, or empty.
    settings: dict[str, Any]  # Those of the compressor.
    checksum: bool
    index_at: str = ""  # Where a shard has its index: start or end. Empty with no shards.


def encoding_of(described: dict[str, Any], dtype: DType) -> Encoding | None:
    """None for one that this module does not read."""
    if dtype.kind not in "biuf":
        return None
    if described["zarr_format"] == 2:
        name = (described["compressor"] or {"id": ""})["id"]
        is_plain = described["order"] == "C" and not described["filters"]
        return (
            Encoding(dtype, name, described["compressor"] or {}, False)
            if is_plain and name in _DECODERS
            else None
        )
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
    settings = codecs[1].get("configuration", {}) if name else {}
    return Encoding(dtype.newbyteorder(_byte_order(codecs[0])), name, settings, checksum, index_at)


@dataclass
class Chunks:
    """One array of a folder."""

    folder: Tree
    key_of: Callable[[tuple[int, ...]], str]  # Takes a file's position in the grid of files.
    encoding: Encoding
    shape: Shape
    chunks: Shape
    files: Shape  # The elements of one file: those of a shard, or of a chunk.
    fill: Any
    # While a writer copies its files as they are: those that have been read, by key.
    kept: dict[str, Bytes | None] | None = None

    def read(self, box: Box) -> Array:
        out = np.empty(shape_of(box), self.encoding.dtype.newbyteorder("="))

        # Many threads may wait for a store, but few decode, each into memory that is in cache.
        scratches: queue.SimpleQueue[Array] = queue.SimpleQueue()
        for _ in range(max(1, min(self.threads, own_cores()))):
            scratches.put(np.empty(math.prod(self.chunks) * out.itemsize, np.uint8))

        def read_chunk(place: tuple[Box, str, tuple[int, int] | None]) -> None:
            covered, key, part = place
            data = None if part and part[0] == ABSENT else self._read(key, part)
            shared, scratch = overlap(covered, box), scratches.get()
            try:
                chunk = None if data is None else self._decode(key, data, scratch)
                out[slices(shared, box)] = (
                    self.fill if chunk is None else chunk[slices(shared, covered)]
                )
            finally:
                scratches.put(scratch)

        threads.each(read_chunk, self._places(box), self.threads)
        return out

    @property
    def threads(self) -> int:
        size = math.prod(self.chunks) * self.encoding.dtype.itemsize
        return min(self.folder.threads, _MOST_BYTES // max(size, 1))

    @property
    def index_shape(self) -> Shape:
        return *(file // chunk for file, chunk in zip(self.files, self.chunks, strict=True)), 2

    def _read(self, key: str, part: Range | None) -> Bytes | None:
        if self.kept is None:
            return self.folder.read(key, part)
        if key not in self.kept:
            self.kept[key] = self.folder.read(key)
        if (data := self.kept[key]) is None or part is None:
            return data
        if max(-part[0], part[1]) > len(data):
            raise NetworkNotRead(f"{key} is truncated")
        return memoryview(data)[part[0] : part[1] or None]

    def _places(self, box: Box) -> Iterator[tuple[Box, str, tuple[int, int] | None]]:
        """Each chunk that a box touches, with its file, and its bytes there if that is a shard."""
        if not self.encoding.index_at:
            yield from (
                (file, self.key_of(position), None) for position, file in cells(box, self.files)
            )
            return
        files = [(self.key_of(position), file) for position, file in cells(box, self.files)]
        indices = threads.gather(self._index, [key for key, _ in files], self.folder.threads)
        for (key, file), index in zip(files, indices, strict=True):
            for inner, covered in cells(overlap(file, box), self.chunks):
                at = tuple(n % size for n, size in zip(inner, index.shape, strict=False))
                start, length = map(int, index[at])
                yield covered, key, (start, start + length)

    def _index(self, key: str) -> Array:
        shape = self.index_shape
        size = math.prod(shape) * 8 + CHECKSUM_BYTES
        data = self._read(key, (0, size) if self.encoding.index_at == "start" else (-size, 0))
        if data is None:
            return np.broadcast_to(np.uint64(ABSENT), shape)
        return np.frombuffer(_checked(key, data), "<u8").reshape(shape)

    def _decode(self, key: str, data: Bytes, scratch: Array) -> Array:
        if not data:
            raise NetworkNotRead(f"{key} is truncated")
        size = len(scratch)
        decode = _DECODERS[self.encoding.compressor]
        try:
            decoded = decode(_checked(key, data) if self.encoding.checksum else data, scratch)
            return np.frombuffer(decoded, self.encoding.dtype).reshape(self.chunks)
        except (ValueError, RuntimeError, zlib.error) as error:
            raise NetworkNotRead(
                f"{key} is damaged: it does not decode to its chunk's {size:,} bytes ({error})"
            ) from error


def _names(codecs: Sequence[dict[str, Any]]) -> list[str]:
    return [codec["name"] for codec in codecs]


def _byte_order(codec: dict[str, Any]) -> Literal["<", ">"]:
    return ">" if codec.get("configuration", {}).get("endian") == "big" else "<"


def _checked(key: str, data: Bytes) -> bytes:
    content, checksum = bytes(data[:-CHECKSUM_BYTES]), data[-CHECKSUM_BYTES:]
    if google_crc32c.value(content) != int.from_bytes(checksum, "little"):
        raise NetworkNotRead(f"{key} is damaged: it fails its checksum")
    return content


def _blosc(data: Any, out: Any) -> Any:
    decoded, _, stored = struct.unpack_from("<4x3I", data) if len(data) >= 16 else (0, 0, 0)
    if decoded != len(out) or stored > len(data):  # The library trusts its header.
        raise ValueError(f"it states {decoded:,}, in {stored:,} of its {len(data):,}")
    return imagecodecs.blosc2_decode(data, out=out, numthreads=1)  # It reads the first Blosc too.


def _zstd(data: Any, out: Any) -> Any:
    return imagecodecs.zstd_decode(data, out=out)


def _inflate(data: Bytes, out: Array) -> bytes:
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # With gzip's header, or zlib's.
    decoded = stream.decompress(data, len(out) + 1)
    if not stream.eof:
        raise ValueError("it is cut short, or goes on")
    return decoded


_DECODERS: dict[str, Callable[[Bytes, Array], Any]] = {
    "": lambda data, out: data,
    "blosc": _blosc,
    "zstd": _zstd,
    "gzip": _inflate,
    "zlib": _inflate,
}
