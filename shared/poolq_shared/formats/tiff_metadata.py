"""A TIFF's axes, voxel sizes and palette, to and from `Metadata`."""

from typing import Any
from xml.etree import ElementTree

import numpy as np

from poolq_shared.arrays.dtypes import Array
from poolq_shared.arrays.units import LENGTHS, length_named
from poolq_shared.formats.metadata import KINDS, SPATIAL, AxisScale, Metadata

# OME-TIFF's symbol for each of OME-Zarr's units.
_SYMBOLS = {
    **{unit: symbol for unit, (symbol, _) in LENGTHS.items()},
    "millisecond": "ms",
    "second": "s",
    "minute": "min",
    "hour": "h",
}
_UNITS = {
    **{unit: unit for unit in _SYMBOLS},
    **{symbol: unit for unit, symbol in _SYMBOLS.items()},
    "sec": "second",  # As ImageJ spells it.
}
_OME_FIELDS = {"T": "TimeIncrement", **{letter: f"PhysicalSize{letter}" for letter in SPATIAL}}
# tifffile's letters for an unknown axis, and those that mean something else in a layout.
_UNCLEAR = set("QIDHW")

_Sizes = dict[str, tuple[float, str]]


def metadata_of(tiff: Any, series: Any) -> Metadata:
    """A plain stack has no layout: it does not say whether it runs through depth or time."""
    axes = series.axes if "C" in series.axes else series.axes.replace("S", "C")
    if set(axes) & _UNCLEAR or len(set(axes)) < len(axes) or not set(axes) & set(SPATIAL):
        return Metadata()
    try:
        sizes = _ome_sizes(tiff, series) if series.kind == "ome" else _imagej_sizes(tiff, series)
    except (ArithmeticError, LookupError, TypeError, ValueError, ElementTree.ParseError):
        sizes = {}  # The pixels are still worth reading.
    if not sizes:
        return Metadata(axes)
    scales = []
    for letter in axes:
        scale, unit = sizes.get(letter, (1.0, ""))
        scales.append(
            AxisScale(
                letter.lower(),
                KINDS.get(letter, ""),
                _UNITS.get(unit) or length_named(str(unit)),
                scale,
            )
        )
    return Metadata(axes, tuple(scales))


def ome_fields(axes: str, metadata: Metadata) -> dict[str, Any]:
    """The voxel sizes, as OME-TIFF names them. It has no size without a unit."""
    fields: dict[str, Any] = {}
    for letter, own in zip(axes, metadata.scales, strict=False):
        if letter in _OME_FIELDS and own.unit in _SYMBOLS and own.kind in ("", KINDS[letter]):
            fields[_OME_FIELDS[letter]] = own.scale
            fields[f"{_OME_FIELDS[letter]}Unit"] = _SYMBOLS[own.unit]
    return fields


def colours_of(colormap: Array) -> Array:
    """RGB for each number, as uint8 if that is all the file's 16 bits hold."""
    for factor in (1, 256, 257):
        if colormap.max() <= 255 * factor and not (colormap % factor).any():
            return (colormap.T // factor).astype(np.uint8)
    return colormap.T


def palette_of(colours: Array) -> bytes:
    rgb = (colours >> 8 * (colours.itemsize - 1)).astype(np.uint8)
    return np.pad(rgb, ((0, 0), (0, 1)), constant_values=255).tobytes()


def colormap_of(palette: bytes, length: int) -> Array:
    rgb = np.frombuffer(palette, np.uint8).reshape(-1, 4)[:length, :3].astype(np.uint16)
    return np.pad(rgb * 257, ((0, length - len(rgb)), (0, 0))).T


def _ome_sizes(tiff: Any, series: Any) -> _Sizes:
    images = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")
    if len(images) != len(tiff.series):
        return {}
    pixels = images[[each is series for each in tiff.series].index(True)].attrib
    return {
        letter: (
            float(pixels[field]),
            pixels.get(f"{field}Unit", "second" if letter == "T" else "micrometer"),
        )
        for letter, field in _OME_FIELDS.items()
        if field in pixels
    }


def _imagej_sizes(tiff: Any, series: Any) -> _Sizes:
    fields, sizes = tiff.imagej_metadata or {}, {}
    if "finterval" in fields:
        sizes["T"] = float(fields["finterval"]), fields.get("tunit", "second")
    if "unit" in fields:
        across, down = series.keyframe.resolution
        sizes["X"] = 1 / across, fields["unit"]
        sizes["Y"] = 1 / down, fields.get("yunit", fields["unit"])
        sizes["Z"] = float(fields.get("spacing", 1)), fields.get("zunit", fields["unit"])
    return sizes
