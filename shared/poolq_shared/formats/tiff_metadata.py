"""What a TIFF says of its series, by its own tags and by each convention that it may follow."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

import tifffile

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DType
from poolq_shared.arrays.units import LENGTHS, in_unit
from poolq_shared.formats import missing, note, tiff_geo, tiff_imagej, tiff_ome, views
from poolq_shared.formats.interface import Source
from poolq_shared.formats.metadata import SPATIAL, UNNAMED, Json, Metadata, as_json, axis_named
from poolq_shared.formats.picture import TEXT_TAGS, texts_of
from poolq_shared.formats.tiff_fields import Stated, resolution_of

# tifffile's letters for an unknown axis, and those that mean something else in a layout.
_UNCLEAR = set("QIDHW")
_UNITS = {1: "", 2: "inch", 3: "centimeter", 4: "millimeter", 5: "micrometer"}
_POSITIONS = {"X": 286, "Y": 287}
_NODATA, _PROFILE = 42113, 34675
_SHAPED = ("shape", "axes", "truncated")
# Programs write these dots per inch when they know none.
_DEFAULT_DPI = (72, 96)
# A description that a reader would take for a convention's.
_NOT_PROSE = re.compile(r"\W|ImageJ=|SCIFIO=|shape=|Aperio|$")
_MISREAD = (ArithmeticError, LookupError, TypeError, ValueError, ElementTree.ParseError)


def described(source: Source, tiff: Any, series: Any) -> tuple[Source, str]:
    """And tifffile's letters for its axes. A plain stack has no layout: it may be of z or time."""
    stated, axes = Stated(), series.axes
    readers: list[Callable[[Any, Any, Stated], None]] = [_read_tags, _read_description]
    readers += [tiff_imagej.read] * tiff.is_imagej + [tiff_ome.read] * tiff.is_ome
    with suppress(*_MISREAD):
        if (part := tiff_ome.part_of(tiff)) is not None:
            axes = axes.replace("I", part.letter or "I")
            source = source._replace(other_files=part.other_files)
    for read in (*readers, tiff_geo.read):
        with suppress(*_MISREAD):  # The pixels are still worth reading.
            read(tiff, series, stated)
    noted = note.read_note(stated.attributes.get(note.NAME))
    if noted is not None:
        del stated.attributes[note.NAME]
        if (full := _with_axes_of_one(axes, source.shape, noted)) is not None:
            source, axes = views.with_axes_of_one(source, noted.shape), full
    letters = axes if "C" in axes else axes.replace("S", "C")
    is_clear = not set(letters) & _UNCLEAR and len(set(letters)) == len(letters)
    layout = letters if is_clear and set(letters) & set(SPATIAL) else None
    if tiff.is_imagej and "Z" in stated.scales:
        letters = letters.replace("I", "Z") if "Z" not in letters else letters
    blank = [axis_named("" if letter in _UNCLEAR else letter.lower()) for letter in letters]
    scales = tuple(
        stated.scales.get(letter, own) for letter, own in zip(letters, blank, strict=True)
    )
    has_scales = list(scales) != blank or (layout is None and "C" in letters)
    page, count = series.keyframe, source.shape[letters.index("C")] if "C" in letters else 1
    profile = page.tags.valueof(_PROFILE)
    metadata = Metadata(
        layout,
        scales if has_scales else (),
        nodata=missing.marker_for(page.tags.valueof(_NODATA), source.dtype),
        channels=tuple(stated.channels) if len(stated.channels) == count else (),
        icc=profile if isinstance(profile, bytes) else b"",
        geo=stated.geo,
        name=stated.name,
        attributes=as_json(stated.attributes),
        lone_axes=tuple(own for k, own in stated.scales.items() if k in "ZT" and k not in letters),
        dropped=tuple(stated.dropped),
    )
    metadata = note.with_note(metadata, source.shape, noted)
    return source._replace(metadata=metadata, positions=tuple(stated.positions)), axes


def fields_of(axes: str, shape: Shape, dtype: DType, metadata: Metadata, kind: str) -> Json:
    """The arguments of `TiffWriter.write`, for a `kind` of "ome", "imagej" or "shaped"."""
    noted, texts = note.note_of(shape, metadata, "icc"), texts_of(metadata)
    description = texts.pop(TEXT_TAGS["Description"], "")
    tags: list[tuple[Any, ...]] = [(tag, "s", 0, text, True) for tag, text in texts.items()]
    if (nodata := missing.marker_for(metadata.nodata, dtype)) is not None:
        tags.append((_NODATA, "s", 0, repr(nodata), True))
    tags += tiff_geo.tags_of(shape, metadata)
    fields: Json = {"iccprofile": metadata.icc or None}
    if kind == "imagej":
        return fields | {"extratags": tags} | tiff_imagej.fields_of(axes, shape, metadata, noted)
    named = {} if UNNAMED in axes or not metadata.layout else {"axes": axes}
    if metadata.geo is None:
        fields |= _size_of(len(shape), metadata, tags)
    if kind == "ome":
        own = tiff_ome.fields_of(axes, shape, metadata, noted)
    else:
        own = {k: v for k, v in metadata.all_attributes.items() if k not in _SHAPED} | noted
        fields |= {} if _NOT_PROSE.match(description) else {"description": description}
    return fields | {"extratags": tags, "metadata": own | named}


def _size_of(rank: int, metadata: Metadata, tags: list[tuple[Any, ...]]) -> Json:
    """TIFF's own resolution. Its position, which is that of the corner, is added to `tags`."""
    scales = {k: own for k, own in metadata.by_letter(rank).items() if k in _POSITIONS}
    units = {own.unit for own in scales.values()}
    unit = "inch" if units == {"inch"} else "centimeter" if units <= LENGTHS.keys() else ""
    sizes = [in_unit(scales[k].scale, scales[k].unit, unit) for k in "XY" if k in scales]
    if len(sizes) < 2 or (resolution := resolution_of(sizes)) is None:
        return {}
    for letter, own in scales.items():
        corner = in_unit(own.offset - own.scale / 2, own.unit, unit)
        if unit and 1e-9 < corner < 2**31:
            denominator = min(10 ** int(9 - math.log10(corner)), 10**9)
            tags.append(
                (_POSITIONS[letter], 5, 1, (round(corner * denominator), denominator), True)
            )
    code = next(code for code, name in _UNITS.items() if name == unit)
    return {"resolution": resolution, "resolutionunit": code}


def _read_tags(tiff: Any, series: Any, stated: Stated) -> None:
    page = series.keyframe
    for name, tag in TEXT_TAGS.items():
        if isinstance(text := page.tags.valueof(tag), str) and not _NOT_PROSE.match(text):
            stated.attributes[name] = text
    unit, resolution = _UNITS[int(page.resolutionunit)], page.resolution
    is_stack = series.size > page.size
    if resolution == (1, 1) or (is_stack and unit == "inch" and resolution[0] in _DEFAULT_DPI):
        return
    for (letter, tag), density in zip(_POSITIONS.items(), resolution, strict=True):
        corner, denominator = page.tags.valueof(tag) or (0, 1)
        offset = corner / denominator + 0.5 / density if corner else 0.0
        stated.place(letter, unit, 1 / density, offset)


def _read_description(tiff: Any, series: Any, stated: Stated) -> None:
    page = series.keyframe
    if (page.shaped_description or "").startswith("{"):
        own = json.loads(page.shaped_description)
        stated.attributes |= {name: value for name, value in own.items() if name not in _SHAPED}
    elif tiff.is_svs:
        size = tifffile.tifffile.svs_description_metadata(page.description)["MPP"]
        for letter in "YX":
            stated.place(letter, "micrometer", float(size))


def _with_axes_of_one(axes: str, shape: Shape, noted: note.Note) -> str | None:
    """The letters of a series with the axes of length 1 that ImageJ and OME do not tell apart."""
    scales = noted.metadata.scales
    longer = [[size for size in each if size != 1] for each in (shape, noted.shape)]
    if shape == noted.shape or longer[0] != longer[1] or not scales:
        return None
    rest = (letter for letter, size in zip(axes, shape, strict=True) if size != 1)
    pairs = zip(scales, noted.shape, strict=True)
    return "".join(own.letter if size == 1 else next(rest) for own, size in pairs).replace(
        UNNAMED, "Q"
    )
