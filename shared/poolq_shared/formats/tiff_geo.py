"""GeoTIFF's place on a map, and GDAL's items."""

import json
import math
from collections import defaultdict
from typing import Any
from xml.etree import ElementTree

import numpy as np

from poolq_shared.arrays.boxes import Shape
from poolq_shared.formats.metadata import Channel, Geo, Metadata
from poolq_shared.formats.tiff_fields import Stated

_SCALE, _POINTS, _MATRIX, _KEYS, _NUMBERS, _TEXT = 33550, 33922, 34264, 34735, 34736, 34737
_ITEMS, _RPC = 42112, 50844
_MODEL, _RASTER, _LINEAR_UNIT = 1024, 1025, 3076
_GEOGRAPHIC = _PIXEL_IS_POINT = 2
_UNITS = {9001: "meter", 9002: "foot", 9036: "kilometer"}
# CF's name for each of GDAL's roles of an item.
_ROLES = {"scale": "scale_factor", "offset": "add_offset", "unittype": "units"}


def read(tiff: Any, series: Any, stated: Stated) -> None:
    tags = series.keyframe.tags
    size, points, matrix, keys, numbers = (
        tuple(np.ravel(tags.valueof(tag, ())).tolist())
        for tag in (_SCALE, _POINTS, _MATRIX, _KEYS, _NUMBERS)
    )
    if matrix or points:
        _read_place(size, points, matrix, Geo(keys, numbers, tags.valueof(_TEXT, "")), stated)
    stated.dropped += ["rational polynomial coefficients"] * (_RPC in tags)
    if text := tags.valueof(_ITEMS):
        _read_items(ElementTree.fromstring(text), series.keyframe.samplesperpixel, stated)


def tags_of(shape: Shape, metadata: Metadata) -> list[tuple[Any, ...]]:
    """As `TiffWriter.write` takes them."""
    geo, scales = metadata.geo, metadata.by_letter(len(shape))
    is_raster = geo or metadata.nodata is not None or metadata.colours == "bands"
    items = (
        _items_of(shape, metadata)
        if is_raster or "scale_factor" in metadata.all_attributes
        else b""
    )
    described = [(_ITEMS, "s", 0, items, True)] if items else []
    if geo is None or not {"X", "Y"} <= scales.keys():
        return described
    x, y, centre = scales["X"], scales["Y"], _centre(geo)
    left, top = (own.offset - centre * own.scale for own in (x, y))
    values: dict[int, Any] = {_NUMBERS: geo.numbers}
    if geo.points:
        points = np.reshape(geo.points, (-1, 6)).copy()
        points[:, :2] = (points[:, :2] - (left, top)) / (x.scale, y.scale)
        values[_POINTS] = points.ravel().tolist()
    elif geo.matrix or not x.scale > 0 > y.scale:
        grid = [[x.scale, 0, left], [0, y.scale, top], [0, 0, 1]]
        (a, b, c), (d, e, f) = np.reshape(geo.matrix or (1, 0, 0, 0, 1, 0), (2, 3)) @ grid
        values[_MATRIX] = (a, b, 0, c, d, e, 0, f, *[0] * 7, 1)
    else:
        values |= {_SCALE: (x.scale, -y.scale, 0), _POINTS: (0, 0, 0, left, top, 0)}
    tags = [(tag, "d", len(each), each, True) for tag, each in values.items() if each]
    tags += [(_KEYS, "H", len(geo.keys), geo.keys, True)] if geo.keys else []
    tags += [(_TEXT, "s", 0, geo.text.encode(), True)] if geo.text else []
    return tags + described


def _key(geo: Geo, wanted: int) -> int | None:
    return next(
        (geo.keys[at + 3] for at in range(4, len(geo.keys) - 3, 4) if geo.keys[at] == wanted), None
    )


def _centre(geo: Geo) -> float:
    """Where the first pixel's centre lies, in GeoTIFF's coordinates of the raster."""
    return 0.0 if _key(geo, _RASTER) == _PIXEL_IS_POINT else 0.5


def _read_place(size: Any, points: Any, matrix: Any, geo: Geo, stated: Stated) -> None:
    is_geographic = _key(geo, _MODEL) == _GEOGRAPHIC
    unit = "degree" if is_geographic else _UNITS.get(_key(geo, _LINEAR_UNIT) or 0, "")
    if not matrix and not size:
        unit, (a, b, c, d, e, f) = "", (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
        geo = Geo(geo.keys, geo.numbers, geo.text, points=points[: len(points) // 6 * 6])
    elif matrix:
        a, b, _, c, d, e, _, f = matrix[:8]
    else:
        a, b, d, e = size[0], 0.0, 0.0, -size[1]
        c, f = points[3] - points[0] * a, points[4] - points[1] * e
    if b or d:
        across, down = math.hypot(a, d), math.hypot(b, e)
        turn = a / across, b / down, c, d / across, e / down, f
        geo, (a, c, e, f) = Geo(geo.keys, geo.numbers, geo.text, turn), (across, 0, down, 0)
    stated.place("X", unit, a, c + _centre(geo) * a)
    stated.place("Y", unit, e, f + _centre(geo) * e)
    stated.geo = geo


def _read_items(root: ElementTree.Element, bands: int, stated: Stated) -> None:
    by_role: dict[str, dict[int, str]] = {}
    by_band: dict[int, list[tuple[str, str]]] = defaultdict(list)
    for item in root.iterfind("Item"):
        if "role" in item.attrib:
            by_role.setdefault(item.attrib["role"], {})[int(item.get("sample", 0))] = (
                item.text or ""
            )
        elif item.attrib.keys() == {"name"}:
            stated.attributes[item.attrib["name"]] = item.text or ""
        elif item.attrib.keys() == {"name", "sample"} and "STATISTICS_" not in item.attrib["name"]:
            by_band[int(item.attrib["sample"])].append((item.attrib["name"], item.text or ""))
    names = by_role.get("description", {})
    if (names or by_band) and not stated.channels:
        stated.channels = [
            Channel(names.get(n, ""), fields=tuple(by_band[n])) for n in range(bands)
        ]
    for role in _ROLES.keys() & by_role.keys():
        values = [text if role == "unittype" else float(text) for text in by_role[role].values()]
        stated.attributes[_ROLES[role]] = values[0] if len(set(values)) == 1 else values


def _items_of(shape: Shape, metadata: Metadata) -> bytes:
    bands = 1 if metadata.channel_axis is None else shape[metadata.channel_axis]
    root, attributes = ElementTree.Element("GDALMetadata"), metadata.all_attributes

    def add(value: object, **fields: str) -> None:
        text = value if isinstance(value, str) else json.dumps(value)
        if "".join([text, *fields.values()]).isprintable():
            ElementTree.SubElement(root, "Item", fields).text = text

    for band, channel in enumerate(metadata.channels):
        add(channel.name, name="DESCRIPTION", sample=str(band), role="description")
        for field, text in channel.fields:
            add(text, name=field, sample=str(band))
    for role, name in _ROLES.items():
        values = attributes.pop(name, [])
        each = values if isinstance(values, list) else [values] * bands
        for band, value in enumerate(each):
            add(value, name=role.upper(), sample=str(band), role=role)
    for name, value in attributes.items():
        add(value, name=name)
    return ElementTree.tostring(root) if len(root) else b""
