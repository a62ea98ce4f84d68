"""Zarr folders, through zarr: versions 2 and 3 are read, and 3 is written."""

import math
import posixpath
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import zarr
import zarr.buffer
from zarr.codecs import BloscCodec

from poolq_shared.arrays.boxes import Box, Shape, count, shape_of, slices
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.errors import NetworkNotRead, Unsupported
from poolq_shared.formats import ome, raw, zarr_chunks, zarr_tree
from poolq_shared.formats.interface import (
    ARRAY_NAMES,
    ArraySpec,
    Source,
    WritableArray,
    fitted,
    in_parts,
    pickled,
    refuse_bfloat16,
)
from poolq_shared.formats.metadata import SPATIAL, Metadata, in_zyx, layout_of, names_of
from poolq_shared.formats.zarr_store import ZarrStore
from poolq_shared.storage.files import FileTree
from poolq_shared.storage.interface import Tree

# Small enough for a viewer to fetch, and large enough to hide the cost of a file.
_CHUNK_BYTES = 2 << 20
# The attribute in which an array that was transposed for OME-Zarr notes its first order of axes.
_ORDER = "poolq_axis_order"


def open_folder(folder: Tree, key: str | None) -> Source:
    name, metadata = zarr_tree.find(folder, key)
    folder.locate(name)  # zarr would quietly make an absolute path relative.
    array = _array_at(folder, name)
    described = array.metadata.to_dict()
    if any("pickle" in codec for codec in _codec_names(described)):
        raise pickled()
    if metadata is None:
        names: Any = described.get("dimension_names") or array.attrs.get("_ARRAY_DIMENSIONS")
        metadata = Metadata(layout_of(names) if names and len(names) == array.ndim else None)
    elif len(metadata.scales) != array.ndim:
        raise NetworkNotRead(
            f"its OME-Zarr metadata names {len(metadata.scales)} axes for shape {array.shape}"
        )
    if 0 in array.chunks and array.size:
        raise NetworkNotRead(f"its metadata is damaged: it states chunks of {array.chunks}")
    chunks = fitted(array.chunks, array.shape)
    size = math.prod(array.chunks) * array.dtype.itemsize
    return Source(array.shape, array.dtype, _reader(folder, name, array), metadata, chunks, size)


def _array_at(folder: Tree, name: str) -> "zarr.Array[Any]":
    """The array's description, with no chunks behind it."""
    for names in (["zarr.json"], [".zarray", ".zattrs"]):
        first = folder.read(posixpath.join(name, names[0]))
        if first is not None:
            rest = (folder.read(posixpath.join(name, each)) or b"{}" for each in names[1:])
            return _parse(tuple(zip(names, map(bytes, (first, *rest)), strict=True)))
    raise NetworkNotRead(f"the array {name} is missing")


@lru_cache(maxsize=64)
def _parse(documents: tuple[tuple[str, bytes], ...]) -> "zarr.Array[Any]":
    """Each tile opens its arrays anew, and zarr takes milliseconds over each."""
    buffer = zarr.buffer.default_buffer_prototype().buffer
    return zarr.open_array({name: buffer.from_bytes(text) for name, text in documents}, mode="r")


def _chunks_of(folder: Tree, name: str, array: "zarr.Array[Any]") -> zarr_chunks.Chunks | None:
    """None for an encoding that only zarr itself reads."""
    if (encoding := zarr_chunks.encoding_of(array.metadata.to_dict(), array.dtype)) is None:
        return None

    def key_of(position: tuple[int, ...]) -> str:
        return posixpath.join(name, array.metadata.encode_chunk_key(position))

    fill, files = 0 if array.fill_value is None else array.fill_value, array.shards or array.chunks
    return zarr_chunks.Chunks(folder, key_of, encoding, array.shape, array.chunks, files, fill)


def _reader(folder: Tree, name: str, array: "zarr.Array[Any]") -> Callable[[Box], Array]:
    read: Callable[[Box], Array]
    if chunks := _chunks_of(folder, name, array):
        read = chunks.read
    else:
        files = array.shards or array.chunks
        size = math.prod(files) * array.dtype.itemsize + 32 * count(files, array.chunks)
        store = ZarrStore(folder, size)
        array = zarr.open_array(store, path=name, mode="r", zarr_format=array.metadata.zarr_format)
        read = partial(
            in_parts,
            lambda box: np.asarray(array[slices(box)], array.dtype),
            array.dtype,
            array.chunks,
        )
    return lambda box: np.empty(shape_of(box), array.dtype) if 0 in shape_of(box) else read(box)


def check(suffix: str, shape: Shape, dtypes: Sequence[DType], metadata: Metadata) -> None:
    refuse_bfloat16(suffix, dtypes[0])
    if suffix == ".ome.zarr":
        if len(dtypes) > 1:
            raise Unsupported("OME-Zarr holds one image; write the output and its indices to .zarr")
        ome.arrange(len(shape), metadata)


def write(path: Path, suffix: str, arrays: Sequence[Array], metadata: Metadata) -> None:
    specs = [
        ArraySpec(each.shape, each.dtype, _chunks_for(each, metadata), metadata) for each in arrays
    ]
    create(path, suffix, specs, pyramid=False)
    for number, (array, spec) in enumerate(zip(arrays, specs, strict=True)):
        writable = open_writable(FileTree(path), number)
        for box in raw.slabs(array.shape, array.itemsize, spec.chunks):
            writable.write(box, array[slices(box)])


def create(path: Path, suffix: str, specs: Sequence[ArraySpec], *, pyramid: bool) -> None:
    """Makes blank arrays in a new or empty folder: levels, or an output and perhaps its indices."""
    documents: dict[str, Any] = {}
    if pyramid or suffix == ".ome.zarr":
        levels = [ome.arrange(len(spec.shape), spec.metadata) for spec in specs]
        zarr.create_group(
            documents, attributes=ome.attributes_of([[*each.values()] for each in levels])
        )
        for number, (spec, level) in enumerate(zip(specs, levels, strict=True)):
            _create_array(
                documents, str(number), spec, list(level), [own.name for own in level.values()]
            )
    else:
        for name, spec in zip(ARRAY_NAMES if len(specs) > 1 else [""], specs, strict=True):
            layout, order = spec.metadata.layout, list(range(len(spec.shape)))
            _create_array(documents, name, spec, order, names_of(layout) if layout else None)
    path.mkdir(exist_ok=True)
    folder = FileTree(path)
    for key, document in documents.items():
        folder.write(key, document.to_bytes())
    folder.flush()


def open_writable(folder: Tree, number: int) -> WritableArray:
    """Opens an array that `create` made. Boxes and arrays are in the spec's order of axes."""
    names = [str(number), *ARRAY_NAMES[number : number + 1], *([""] if number == 0 else [])]
    name = next((name for name in names if folder.read(posixpath.join(name, "zarr.json"))), None)
    if name is None:
        raise FileNotFoundError(f"{folder.root} has no array {number}")
    array = _array_at(folder, name)
    chunks, order = (
        _chunks_of(folder, name, array),
        cast(Any, array.attrs.get(_ORDER, range(array.ndim))),
    )
    assert chunks is not None
    return _Writable(chunks, tuple(order))


class _Writable(NamedTuple):
    chunks: zarr_chunks.Chunks
    order: tuple[int, ...]

    def read(self, box: Box) -> Array:
        stored = self.chunks.read(tuple(box[axis] for axis in self.order))
        return stored.transpose(np.argsort(self.order).tolist())

    def write(self, box: Box, array: Array) -> None:
        if array.shape != shape_of(box):
            raise ValueError(f"an array of shape {array.shape} does not fill the box {box}")
        stored = array.astype(self.chunks.encoding.dtype, casting="safe", copy=False)
        if stored.size:
            self.chunks.write(tuple(box[axis] for axis in self.order), stored.transpose(self.order))


def _create_array(
    documents: dict[str, Any],
    name: str,
    spec: ArraySpec,
    order: list[int],
    names: Sequence[str | None] | None,
) -> None:
    zarr.create_array(
        documents,
        name=name or None,
        shape=[int(spec.shape[axis]) for axis in order],
        dtype=spec.dtype.newbyteorder("="),
        chunks=tuple(max(1, int(spec.chunks[axis])) for axis in order),
        # On noisy uint16 this writes eight times as fast as the default zstd, and is smaller.
        compressors=BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"),
        dimension_names=names,
        attributes={} if order == sorted(order) else {_ORDER: list(order)},
        zarr_format=3,
    )


def _chunks_for(array: Array, metadata: Metadata) -> Shape:
    """Halves the carried axes first, since a viewer shows one channel or time at once."""
    letters = in_zyx(metadata.layout, array.ndim)
    chunks = [max(1, size) for size in array.shape]
    while math.prod(chunks) * array.itemsize > _CHUNK_BYTES:
        axis = max(
            (axis for axis, size in enumerate(chunks) if size > 1),
            key=lambda axis: (letters[axis] not in SPATIAL, chunks[axis]),
        )
        chunks[axis] = 1 << (chunks[axis] - 1).bit_length() - 1
    return tuple(chunks)


def _codec_names(described: object) -> Iterator[str]:
    """Codecs nest, as they do in a shard."""
    if isinstance(described, dict):
        yield from (str(described[field]) for field in ("id", "name") if field in described)
        described = [value for field, value in described.items() if field != "attributes"]
    if isinstance(described, list | tuple):
        for part in described:
            yield from _codec_names(part)
