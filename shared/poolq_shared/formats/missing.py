"""Markers for missing data, as CF, xarray and GDAL state them."""

import base64
import math
import struct
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from poolq_shared.arrays.boxes import Box
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.formats.interface import Source
from poolq_shared.formats.metadata import Json
from poolq_shared.formats.views import viewed

FILL = "_FillValue"
MARKERS = (FILL, "missing_value", "nodata", "nodatavals", "NoDataValue")


def with_marker(source: Source, attributes: Json, fill: object = None) -> Source:
    """Several markers, and values outside a valid range, are all read as the first marker."""
    dtype = source.dtype
    stated = [each for name in MARKERS for each in _listed(attributes.get(name))]
    markers = [held for each in (*stated, fill) if (held := marker_for(each, dtype)) is not None]
    low, high = _valid_range(attributes, dtype)
    if not markers and (low, high) != (-math.inf, math.inf):
        if dtype.kind == "f":
            markers = [math.nan]
        else:
            markers = [
                n for n in (np.iinfo(dtype).max, np.iinfo(dtype).min) if not low <= n <= high
            ]
            del markers[1:]
    if not markers:
        return source
    first = markers[0]
    others = [each for each in markers if repr(each) != repr(first)]
    if not others and (low, high) == (-math.inf, math.inf):
        return source._replace(metadata=replace(source.metadata, nodata=first))

    def read(box: Box) -> Array:
        x = source.read(box)
        is_missing = (x < low) | (x > high)
        for other in others:
            is_missing |= np.isnan(x) if math.isnan(other) else x == other
        return np.where(is_missing, dtype.type(first), x)

    return viewed(source, read, nodata=first)


def marker_for(value: Any, dtype: DType) -> int | float | None:
    """The value as `dtype` has it. None unless it is a number that the type holds."""
    if isinstance(value, str):
        value = _parsed(value)
    if not isinstance(value, int | float) or isinstance(value, bool) or dtype.kind not in "iuf":
        return None
    if dtype.kind != "f":
        is_held = np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value)
        return int(value) if is_held else None
    largest = float(np.finfo(dtype).max)
    if math.isfinite(value) and abs(value) > largest * (1 + 1e-5):  # Text rounds the largest.
        return None
    if math.isfinite(value) and abs(value) > largest * (1 - 1e-5):
        return math.copysign(largest, value)
    return math.nan if math.isnan(value) else float(dtype.type(value))


def with_marker_attributes(attributes: Json, nodata: int | float | None) -> Json:
    """Each attribute that states a marker states this one."""
    kept = {name: value for name, value in attributes.items() if name not in MARKERS}
    names = [FILL, *(name for name in MARKERS if name in attributes and name != "nodatavals")]
    return kept | ({} if nodata is None else dict.fromkeys(names, nodata))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parsed(text: str) -> int | float | None:
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text.strip("\0").replace(",", "."))
    with suppress(ValueError, struct.error):  # As xarray writes a float in Zarr 3.
        return float(struct.unpack("<d", base64.b64decode(text, validate=True))[0])
    return None


def _valid_range(attributes: Json, dtype: DType) -> tuple[float, float]:
    pair = _listed(attributes.get("valid_range"))
    if len(pair) != 2:
        pair = [next(iter(_listed(attributes.get(n))), None) for n in ("valid_min", "valid_max")]
    # A range in floats over packed integers is of the unpacked values.
    kinds = (int,) if dtype.kind != "f" and "scale_factor" in attributes else (int, float)
    low, high = (
        value if type(value) in kinds and dtype.kind in "iuf" else limit
        for value, limit in zip(pair, (-math.inf, math.inf), strict=True)
    )
    return (low, high) if low <= high else (-math.inf, math.inf)
