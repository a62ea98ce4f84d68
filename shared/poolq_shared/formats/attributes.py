"""The conventions of formats that keep attributes beside an array: HDF5, Zarr and safetensors."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.arrays.units import unit_named
from poolq_shared.formats import missing, note
from poolq_shared.formats.interface import Source
from poolq_shared.formats.metadata import (
    AxisScale,
    Channel,
    Json,
    Metadata,
    as_json,
    axis_named,
    from_json,
)
from poolq_shared.formats.views import viewed

ELEMENT_SIZE = "element_size_um"  # Of z, y and x, for Fiji and ilastik.
MOST_COORDINATES = 2**20
# These name other arrays of the file, which an output does not have.
_LINKS = ("coordinates", "grid_mapping", "ancillary_variables", "cell_measures", "bounds")
_PACKING = ("scale_factor", 1), ("add_offset", 0)


class Dimension(NamedTuple):
    name: str = ""
    coordinates: Array | None = None
    attributes: Json | None = None  # Of the coordinates.


def described(
    source: Source,
    attributes: Json,
    group: Json,
    dimensions: Sequence[Dimension] = (),
    fill: object = None,
) -> Source:
    """Adds what the attributes say. `fill` is a marker that the format states for itself."""
    if not (attributes or group or dimensions or fill is not None):
        return source
    if str(attributes.get("_Unsigned")).lower() == "true" and source.dtype.kind == "i":
        source, attributes = _unsigned(source, attributes)
    noted = note.read_note(attributes.get(note.NAME))
    own = {
        name: value
        for name, value in attributes.items()
        if not (name in _LINKS and isinstance(value, str)) and not (noted and name == note.NAME)
    }
    source, metadata = missing.with_marker(source, own, fill), source.metadata
    own.pop(missing.FILL, None)
    dimensions = dimensions or _tagged(attributes, len(source.shape))
    scales, uneven = _scales_of(dimensions, is_noted=noted is not None)
    metadata = replace(
        source.metadata,
        scales=metadata.scales or scales,
        channels=metadata.channels or _channels_of(dimensions),
        attributes=as_json(own),
        group_attributes=metadata.group_attributes or as_json(group),
        dropped=tuple(f"uneven coordinates of {name}" for name in uneven),
    )
    return source._replace(metadata=note.with_note(metadata, source.shape, noted))


def of_array(metadata: Metadata, dtype: DType, *, has_group: bool) -> Json:
    """What to write on an array, besides the note."""
    own = from_json(metadata.attributes) if has_group else metadata.all_attributes
    return missing.with_marker_attributes(own, missing.marker_for(metadata.nodata, dtype))


def even_step(values: Array) -> float | None:
    """None unless there are several, evenly apart as far as their type can tell."""
    if values.ndim != 1 or len(values) < 2 or values.dtype.kind not in "iuf":
        return None
    exact = values.astype(np.float64)
    step = float(exact[-1] - exact[0]) / (len(exact) - 1)
    rounding = 2 * float(np.spacing(np.abs(values).max())) if values.dtype.kind == "f" else 0
    error = np.abs(exact - exact[0] - step * np.arange(len(exact))).max()
    return step if step and error <= abs(step) / 100 + rounding else None


def _tagged(attributes: Json, rank: int) -> list[Dimension]:
    """The names that ilastik gives the axes."""
    with suppress(LookupError, TypeError, ValueError):
        axes = json.loads(attributes["axistags"])["axes"]
        return [Dimension(str(axis["key"])) for axis in axes] if len(axes) == rank else []
    return []


def _scales_of(
    dimensions: Sequence[Dimension], *, is_noted: bool
) -> tuple[tuple[AxisScale, ...], list[str]]:
    """And the names of those whose coordinates no scale can state."""
    scales, uneven = [], []
    for name, values, attributes in dimensions:
        own, stated = axis_named(name), attributes or {}
        if values is not None and values.size and own.kind != "channel":
            step = 1.0 if values.size == 1 and values.dtype.kind in "iuf" else even_step(values)
            if step is None:
                uneven.append(name)
            elif values.size > 1 or not is_noted:  # The note has the size of a lone element.
                factor, shift = (float(np.ravel(stated.get(k, v))[0]) for k, v in _PACKING)
                own = replace(
                    own,
                    unit=unit_named(str(stated.get("units", ""))),
                    scale=step * factor,
                    offset=float(values[0]) * factor + shift,
                    calendar=str(stated.get("calendar", "")),
                )
        scales.append(own)
    return tuple(scales) if any(own != AxisScale() for own in scales) else (), uneven


def _channels_of(dimensions: Sequence[Dimension]) -> tuple[Channel, ...]:
    """The coordinates of an axis of channels are their names."""
    for name, values, _ in dimensions:
        if values is not None and values.ndim == 1 and axis_named(name).kind == "channel":
            names = (
                n.decode(errors="replace") if isinstance(n, bytes) else n for n in values.tolist()
            )
            return tuple(Channel(str(each)) for each in names)
    return ()


def _unsigned(source: Source, attributes: Json) -> tuple[Source, Json]:
    """netCDF 3 has only signed integers, and says which of them are meant otherwise."""
    dtype, span = np.dtype(f"u{source.dtype.itemsize}"), 256**source.dtype.itemsize
    own = {name: value for name, value in attributes.items() if name != "_Unsigned"}
    for name in {*missing.MARKERS, "valid_range", "valid_min", "valid_max"} & own.keys():
        if (values := np.asarray(own[name])).dtype.kind == "i" and span < 2**63:
            own[name] = (values % span).tolist()
    return viewed(source, lambda box: source.read(box).astype(dtype))._replace(dtype=dtype), own
