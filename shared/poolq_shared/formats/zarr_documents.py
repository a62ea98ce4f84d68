"""The metadata documents of a new Zarr output, by their keys."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from posixpath import join
from typing import Any, cast

import numcodecs
import zarr
from msgspec.structs import replace
from zarr.codecs import BloscCodec, GzipCodec, ZstdCodec

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DType
from poolq_shared.config.volume_options import Compression, VolumeOptions
from poolq_shared.formats import attributes, ome
from poolq_shared.formats.interface import ARRAY_NAMES, ArraySpec
from poolq_shared.formats.metadata import AxisScale, Json, from_json, names_of
from poolq_shared.formats.missing import FILL, MARKERS
from poolq_shared.formats.note import note_of
from poolq_shared.formats.omero import omero_of
from poolq_shared.formats.zarr_tree import DIMENSIONS, ORDER
from poolq_shared.pooling.plan import Plan

Documents = dict[str, bytes]

# On noisy uint16 this writes eight times as fast as zarr's default zstd, and is smaller.
_DEFAULT = Compression("blosc-lz4", 5)


def documents_of(
    suffix: str, specs: Sequence[ArraySpec], options: VolumeOptions, plans: Sequence[Plan] = ()
) -> Documents:
    """Of a pyramid, which has a plan for each level; or of an output and perhaps its indices."""
    first = specs[0]
    metadata, group = first.metadata, from_json(first.metadata.group_attributes)
    if plans or suffix == ".ome.zarr":
        levels = {str(number): spec for number, spec in enumerate(specs)}
        like = ({"name": metadata.name} if metadata.name else {}) | ome.method_of(plans[1:])
        entry, documents = image_documents("", levels, like, options)
        omero = omero_of(metadata, first.shape, first.dtype)
        fields = {"multiscales": [entry]} | ({"omero": omero} if omero else {})
        return group_documents("", ome.Attributes(fields, group), options) | documents
    has_group, rank = len(specs) > 1, len(first.shape)
    documents = group_documents("", ome.Attributes({}, group), options) if has_group else {}
    names = names_of(metadata, rank) if metadata.layout else None
    own = attributes.of_array(metadata, first.dtype, has_group=has_group)
    if has_group and FILL in own and first.dtype.kind == "f":  # xarray would want it in base64.
        own["missing_value"] = own.pop(FILL)
    own |= note_of(first.shape, metadata, "attributes", "group_attributes")
    for name, spec in zip(ARRAY_NAMES if has_group else [""], specs, strict=True):
        documents |= _array_documents(
            name, spec, range(rank), names, options, own if spec is first else {}
        )
    return documents


def level_attributes(spec: ArraySpec, order: Sequence[int]) -> Json:
    """Those of one array of an OME-Zarr image, whose group says the rest."""
    metadata, shape = spec.metadata, tuple(spec.shape[at] for at in order)
    stated = ["scales", "omero", "name", "attributes", "group_attributes"]
    stated += [] if any(each.table for each in metadata.channels) else ["channels"]
    if ome.is_mirrored(metadata):
        stated.remove("scales")
        metadata = replace(metadata, scales=tuple(metadata.scales[at] for at in order))
    own = attributes.of_array(metadata, spec.dtype, has_group=True)
    return own | note_of(shape, metadata, *stated)


def image_documents(
    group: str,
    levels: Mapping[str, ArraySpec],
    like: Json,
    options: VolumeOptions,
) -> tuple[Json, Documents]:
    """An entry of `multiscales`, and the documents of its arrays."""
    documents: Documents = {}
    scales: dict[str, list[AxisScale]] = {}
    for path, spec in levels.items():
        axes = ome.arrange(len(spec.shape), spec.metadata)
        names, own = [each.name for each in axes.values()], level_attributes(spec, list(axes))
        documents |= _array_documents(join(group, path), spec, list(axes), names, options, own)
        scales[path] = list(axes.values())
    return ome.multiscale(scales, like), documents


def group_documents(path: str, fields: ome.Attributes, options: VolumeOptions) -> Documents:
    stored = fields.as_stored(options.ome_version or "0.5")
    return plain_group(path, stored, 2 if options.ome_version == "0.4" else 3)


def plain_group(path: str, own: Json, zarr_format: int) -> Documents:
    if zarr_format == 2:
        return {
            join(path, ".zattrs"): as_text(own),
            join(path, ".zgroup"): as_text({"zarr_format": 2}),
        }
    group = {"attributes": own, "zarr_format": 3, "node_type": "group"}
    return {join(path, "zarr.json"): as_text(group)}


def without_nan(own: Json) -> Json:
    """JSON has no NaN, so such a marker is written as Zarr writes its fill value."""
    odd = {k: v for k, v in own.items() if k in MARKERS and not math.isfinite(v)}
    return own | {name: json.dumps(value) for name, value in odd.items()}


def as_text(document: Json) -> bytes:
    return json.dumps(document, indent=2).encode()


def _array_documents(
    path: str,
    spec: ArraySpec,
    order: Sequence[int],
    names: Sequence[str | None] | None,
    options: VolumeOptions,
    own: Json,
) -> Documents:
    def stored(sizes: Shape | None, least: int) -> Any:
        return sizes and tuple(max(least, int(sizes[axis])) for axis in order)

    own = own | ({} if list(order) == sorted(order) else {ORDER: list(order)})
    shapes = stored(spec.shape, 0), stored(spec.chunks, 1), stored(spec.shards, 1)
    described = _describe(*shapes, spec.dtype, names and tuple(names), options, json.dumps(own))
    return {join(path, name): text for name, text in described.items()}


@lru_cache(maxsize=256)
def _describe(
    shape: Shape,
    chunks: Shape,
    shards: Shape | None,
    dtype: DType,
    names: Any,
    options: VolumeOptions,
    own: str,
) -> Documents:
    """A plate has thousands of like arrays, and zarr takes milliseconds over each."""
    documents: dict[str, Any] = {}
    name, level = options.compression or _DEFAULT
    inner = name.removeprefix("blosc-")
    stated = json.loads(own)
    settings: dict[str, Any] = {"attributes": without_nan(stated)}
    settings |= {"fill_value": stated[FILL]} if FILL in stated else {}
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
