"""ImageJ's calibration, display tables and labels in a TIFF."""

import math
import re
from typing import Any

import numpy as np
from msgspec.structs import replace

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DType
from poolq_shared.arrays.units import LENGTHS, UNITS
from poolq_shared.formats import display
from poolq_shared.formats.metadata import AxisScale, Channel, Json, Metadata
from poolq_shared.formats.tiff_fields import Stated, resolution_of

_AXES = re.compile("T?Z?C?YXS?")
_DTYPES = ("uint8", "uint16", "int16", "float32")
_ON_PAPER = ("inch", "centimeter")
# The rest of a description is the user's.
_ITS_OWN = re.compile(
    r"ImageJ|SCIFIO|images|channels|slices|frames|hyperstack|mode|loop|fps|finterval|spacing|min|max"
    r"|order|axes|lengths|scales|units|[xyzt]?unit|[xyz]origin|Labels|Ranges|LUTs|Plot|ROI|Overlays"
    r"|Properties|cf|c\d|vunit"
)
_STRAIGHT_LINE = 0  # Of its functions that calibrate values.


def suits(axes: str, shape: Shape, dtype: DType, metadata: Metadata) -> bool:
    """Whether it can hold the array, and says more of it than TIFF's own tags do."""
    is_rgb = dtype == np.uint8 and shape[-1] == 3 and metadata.colours != "bands"
    if not _AXES.fullmatch(axes) or dtype.name not in _DTYPES or ("S" in axes and not is_rgb):
        return False
    if metadata.geo or metadata.palette or shape[-1] == 1:  # tifffile would take that for samples.
        return False
    return bool(metadata.channels) or any(
        own.has_size if letter in "TZ" else own.unit in LENGTHS and own.unit not in _ON_PAPER
        for letter, own in metadata.by_letter(len(shape)).items()
    )


def read(tiff: Any, series: Any, stated: Stated) -> None:
    fields = tiff.imagej_metadata
    stated.attributes |= {k: v for k, v in fields.items() if not _ITS_OWN.fullmatch(k)}
    stated.attributes |= fields.get("Properties", {})
    if fields.get("cf") == _STRAIGHT_LINE:
        stated.attributes |= {"add_offset": fields["c0"], "scale_factor": fields["c1"]}
        stated.attributes |= {"units": fields["vunit"]} if "vunit" in fields else {}
    if "finterval" in fields:
        stated.place("T", fields.get("tunit", "second"), float(fields["finterval"]))
    unit, (across, down) = fields.get("unit"), series.keyframe.resolution
    sizes = {"X": 1 / across, "Y": 1 / down} if unit else {}
    sizes |= (
        {"Z": float(fields.get("spacing", 1))}
        if "spacing" in fields or (unit and "Z" in series.axes)
        else {}
    )
    for letter, size in sizes.items():
        name = letter.lower()
        origin = float(fields.get(f"{name}origin", 0))
        stated.place(letter, fields.get(f"{name}unit", unit or ""), size, -origin * size)
    stated.channels = _channels_of(
        fields, series.shape[series.axes.index("C")] if "C" in series.axes else 1
    )


def fields_of(axes: str, shape: Shape, metadata: Metadata, noted: Json) -> Json:
    scales, channels = metadata.by_letter(len(shape)), metadata.channels
    own: Json = {"axes": axes, "Properties": noted} if noted else {"axes": axes}
    x, y = (scales.get(letter, AxisScale()) for letter in "XY")
    fields: Json = {"resolution": resolution_of([x.scale, y.scale])}
    for letter, scale in scales.items():
        name = letter.lower()
        if letter in "TZ" and scale.has_size:
            own["spacing" if letter == "Z" else "finterval"] = abs(scale.scale)
        if letter in "XT" or (letter in "ZY" and scale.unit != x.unit):
            own |= {f"{name}unit".removeprefix("x"): _spelt(scale.unit)} if scale.has_size else {}
        if letter in "ZYX" and scale.offset and scale.scale > 0:
            own[f"{name}origin"] = -scale.offset / scale.scale
    attributes = metadata.all_attributes
    line = attributes.get("add_offset", 0), attributes.get("scale_factor")
    if all(type(each) in (int, float) for each in line):
        own |= {"cf": _STRAIGHT_LINE, "c0": line[0], "c1": line[1]}
        own |= (
            {"vunit": unit}
            if re.fullmatch("[ -~]+", unit := str(attributes.get("units", "")))
            else {}
        )
    if isinstance(info := attributes.get("Info"), str):
        own["Info"] = info
    if any(each.name for each in channels):
        planes = math.prod(shape[: axes.index("Y")])
        own["Labels"] = [each.name for each in channels] * (planes // len(channels))
    windows = [end for each in channels for end in each.window or ()]
    is_coloured = any(map(display.is_coloured, channels))
    if len(channels) > 1:
        own |= {"Ranges": windows} if len(windows) == 2 * len(channels) else {}
        tables = [np.ascontiguousarray(display.table_of(each).T) for each in channels]
        own |= {"LUTs": tables, "mode": "composite"} if is_coloured else {}
    elif channels:
        own |= dict(zip(("min", "max"), windows, strict=False))
    return fields | {"metadata": own}


def _channels_of(fields: Json, count: int) -> list[Channel]:
    tables, labels = fields.get("LUTs", ()), fields.get("Labels", ())
    tables = [tables] if isinstance(tables, np.ndarray) else tables
    labels = [labels] if isinstance(labels, str) else list(labels)
    ends = fields.get("Ranges") or [fields[end] for end in ("min", "max") if end in fields]
    # Labels that differ from plane to plane name slices, which pooling merges.
    is_named = labels and labels == labels[:count] * (len(labels) // count)
    channels = [
        replace(
            display.channel_shown_by(tables[at].T) if len(tables) == count else Channel(),
            name=labels[at] if is_named else "",
            window=(float(ends[2 * at]), float(ends[2 * at + 1]))
            if len(ends) == 2 * count
            else None,
        )
        for at in range(count)
    ]
    return channels if any(each != Channel() for each in channels) else []


def _spelt(unit: str) -> str:
    """Its description is ASCII, with a line for each field."""
    if unit not in UNITS:
        return "pixel"
    symbol = UNITS[unit][0].replace("\N{MICRO SIGN}", "u")
    return {"s": "sec", "in": "inch"}.get(symbol, symbol if symbol.isascii() else unit)
