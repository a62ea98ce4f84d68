"""The metadata documents of a new Zarr output, by their keys."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from posixpath import join
from typing import Any, cast

import numcodecs
import zarr
from zarr.codecs import BloscCodec, GzipCodec, ZstdCodec

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DType
from poolq_shared.config.volume_options import Compression, VolumeOptions
from poolq_shared.formats import ome
from poolq_shared.formats.interface import ARRAY_NAMES, ArraySpec
from poolq_shared.formats.metadata import AxisScale, names_of
from poolq_shared.pooling.plan import Plan

Documents = dict[str, bytes]

# The attribute in which an array that was transposed for OME-Zarr notes its first order of axes.
ORDER = "poolq_axis_order"
DIMENSIONS = "_ARRAY_DIMENSIONS"  # Where Zarr 2 has the axes' names.
# On noisy uint16 this writes eight times as fast as zarr's default zstd, and is smaller.
_DEFAULT = Compression("blosc-lz4", 5)


def documents_of(
    suffix: str, specs: Sequence[ArraySpec], options: VolumeOptions, plans: Sequence[Plan] = ()
) -> Documents:
    """Of a pyramid, which has a plan for each level; or of an output and perhaps its indices."""
    if plans or suffix == ".ome.zarr":
        levels = {str(number): spec for number, spec in enumerate(specs)}
        entry, documents = image_documents("", levels, ome.method_of(plans[1:]), options)
        return (
            group_documents("", ome.Attributes({"multiscales": [entry]}, {}), options) | documents
        )
    documents = group_documents("", ome.Attributes({}, {}), options) if len(specs) > 1 else {}
    for name, spec in zip(ARRAY_NAMES if len(specs) > 1 else [""], specs, strict=True):
        names = names_of(spec.metadata.layout) if spec.metadata.layout else None
        documents |= _array_documents(name, spec, range(len(spec.shape)), names, options, {})
    return documents


def image_documents(
    group: str,
    levels: Mapping[str, ArraySpec],
    like: ome.Json,
    options: VolumeOptions,
    attributes: ome.Json | None = None,
) -> tuple[ome.Json, Documents]:
    """An entry of `multiscales`, and the documents of its arrays. The first has `attributes`."""
    documents: Documents = {}
    scales: dict[str, list[AxisScale]] = {}
    for path, spec in levels.items():
        axes = ome.arrange(len(spec.shape), spec.metadata)
        names, own = [each.name for each in axes.values()], {} if scales else attributes or {}
        documents |= _array_documents(join(group, path), spec, list(axes), names, options, own)
        scales[path] = list(axes.values())
    return ome.multiscale(scales, like), documents


def group_documents(path: str, attributes: ome.Attributes, options: VolumeOptions) -> Documents:
    stored = attributes.as_stored(options.ome_version or "0.5")
    return plain_group(path, stored, 2 if options.ome_version == "0.4" else 3)


def plain_group(path: str, attributes: ome.Json, zarr_format: int) -> Documents:
    if zarr_format == 2:
        return {
            join(path, ".zattrs"): as_text(attributes),
            join(path, ".zgroup"): as_text({"zarr_format": 2}),
        }
    group = {"attributes": attributes, "zarr_format": 3, "node_type": "group"}
    return {join(path, "zarr.json"): as_text(group)}


def as_text(document: ome.Json) -> bytes:
    return json.dumps(document, indent=2).encode()


def _array_documents(
    path: str,
    spec: ArraySpec,
    order: Sequence[int],
    names: Sequence[str | None] | None,
    options: VolumeOptions,
    attributes: ome.Json,
) -> Documents:
    def stored(sizes: Shape | None, least: int) -> Any:
        return sizes and tuple(max(least, int(sizes[axis])) for axis in order)

    attributes = {
        name: value for name, value in attributes.items() if name not in (ORDER, DIMENSIONS)
    }
    attributes |= {} if list(order) == sorted(order) else {ORDER: list(order)}
    shapes = stored(spec.shape, 0), stored(spec.chunks, 1), stored(spec.shards, 1)
    described = _describe(
        *shapes, spec.dtype, names and tuple(names), options, json.dumps(attributes)
    )
    return {join(path, name): text for name, text in described.items()}


@lru_cache(maxsize=256)
def _describe(
    shape: Shape,
    chunks: Shape,
    shards: Shape | None,
    dtype: DType,
    names: Any,
    options: VolumeOptions,
    attributes: str,
) -> Documents:
    """A plate has thousands of like arrays, and zarr takes milliseconds over each."""
    documents: dict[str, Any] = {}
    name, level = options.compression or _DEFAULT
    inner = name.removeprefix("blosc-")
    settings: dict[str, Any] = {"attributes": json.loads(attributes)}
    if options.ome_version == "0.4":
        blosc = {"id": "blosc", "cname": inner, "clevel": level, "shuffle": 1}
        codec = blosc if inner != name else {"id": name, "level": level}
        settings["attributes"][DIMENSIONS] = names
        settings |= {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}}
        compressor = None if name == "none" else numcodecs.get_codec(codec)
    else:
        settings |= {"zarr_format": 3, "dimension_names": names, "shards": shards}
        if inner != name:
            compressor = BloscCodec(cname=cast(Any, inner), clevel=level, shuffle="shuffle")
        else:
            compressor = (
                None
                if name == "none"
                else {"zstd": ZstdCodec, "gzip": GzipCodec}[name](level=level)
            )
    zarr.create_array(
        documents,
        shape=shape,
        dtype=dtype.newbyteorder("="),
        chunks=chunks,
        compressors=compressor,
        **settings,
    )
    return {key: document.to_bytes() for key, document in documents.items()}
