"""An HDF5 dataset's attributes and dimension scales, to and from `Metadata`, as in netCDF 4."""

import re
from contextlib import suppress
from posixpath import basename
from typing import Any

import h5py
import numpy as np
from msgspec.structs import replace

from poolq_shared.arrays.units import LENGTHS, in_unit
from poolq_shared.formats import attributes, missing, note
from poolq_shared.formats.attributes import ELEMENT_SIZE, MOST_COORDINATES, Dimension
from poolq_shared.formats.interface import ARRAY_NAMES, Source
from poolq_shared.formats.metadata import (
    SPATIAL,
    AxisScale,
    Json,
    Kind,
    Metadata,
    as_json,
    from_json,
    names_of,
)

# The libraries' own, which describe the file's structure.
_INNER = re.compile(r"DIMENSION_L|REFERENCE_LIST$|_Netcdf4|_NCProperties$|_nc3_strict$|MATLAB_")
_NO_VARIABLE = b"This is a netCDF dimension but not a netCDF variable."
# An attribute has 64 kB, unless it is text.
_MOST_NUMBERS = 4096


def described(source: Source, dataset: Any) -> Source:
    own, group, above = _attributes_of(dataset), Json(), dataset
    while above.name != "/":
        above = above.parent
        group = _attributes_of(above) | group
    mapping = str(own.get("grid_mapping", "/"))
    if "/" not in mapping and isinstance(dataset.parent.get(mapping, getlink=True), h5py.HardLink):
        own |= {k: v for k, v in _attributes_of(dataset.parent[mapping]).items() if k == "crs_wkt"}
    has_names = "DIMENSION_LIST" in dataset.attrs or "DIMENSION_LABELS" in dataset.attrs
    dimensions = list(map(_dimension, dataset.dims)) if has_names else []
    fill = dataset.fillvalue if dataset.chunks and dataset.dtype.kind == "f" else 0
    return attributes.described(source, own, group, dimensions, "nan" if np.isnan(fill) else None)


def describe(root: Any, dataset: Any, metadata: Metadata) -> None:
    """A bare array gets nothing."""
    if not metadata.kinds and not metadata.colours:
        return
    own = attributes.of_array(metadata, dataset.dtype, has_group=True)
    scales = metadata.by_letter(dataset.ndim)
    sized = [scales[letter] for letter in SPATIAL if letter in scales]
    if len(sized) > 1 and all(each.unit in LENGTHS for each in sized):
        own[ELEMENT_SIZE] = [in_unit(abs(each.scale), each.unit, "micrometer") for each in sized]
    for marker in sorted(own.keys() & missing.MARKERS):  # CF wants them in the array's own type.
        dataset.attrs[marker] = dataset.dtype.type(own.pop(marker))
    odd = _write(dataset, own), _write(root, from_json(metadata.group_attributes))
    rest = replace(metadata, attributes=odd[0], group_attributes=odd[1])
    dataset.attrs.update(note.note_of(dataset.shape, rest))
    _write_dimensions(root, dataset, metadata)


def _write_dimensions(root: Any, dataset: Any, metadata: Metadata) -> None:
    """netCDF wants a scale on every axis or on none, so some scales hold no coordinates."""
    scales = metadata.scales or (AxisScale(),) * dataset.ndim
    for at, (name, own) in enumerate(zip(names_of(metadata, dataset.ndim), scales, strict=True)):
        is_usable = name and name.isidentifier() and name not in (*root, *ARRAY_NAMES)
        dataset.dims[at].label = label = name if is_usable else f"dim_{at}"
        if not {Kind.SIZE, Kind.ORIGIN} & metadata.kinds:
            continue
        stored = root.create_dataset(label, [dataset.shape[at]], "f8", track_times=False)
        if own.has_size or own.offset:
            stored[:] = own.offset + own.scale * np.arange(len(stored))
            _write(
                stored, {k: v for k, v in (("units", own.unit), ("calendar", own.calendar)) if v}
            )
        stored.make_scale(label if own.has_size or own.offset else _NO_VARIABLE.decode())
        dataset.dims[at].attach_scale(stored)


def _dimension(dimension: Any) -> Dimension:
    if not len(dimension):
        return Dimension(dimension.label)
    scale = dimension[0]
    name = dimension.label or basename(scale.name)
    is_unread = scale.external or scale.is_virtual or scale.size > MOST_COORDINATES
    if is_unread or bytes(np.bytes_(scale.attrs.get("NAME", b""))).startswith(_NO_VARIABLE):
        return Dimension(name)
    return Dimension(name, np.asarray(scale[()]), _attributes_of(scale))


def _attributes_of(item: Any) -> Json:
    found = {}
    for name in item.attrs:
        if not _INNER.match(text := _plain(name)):
            with suppress(
                OSError, TypeError
            ):  # It is of a type that JSON lacks, as a reference is.
                found[text] = _plain(item.attrs[name])
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, str):  # h5py leaves a byte that is no UTF-8 as a surrogate.
        value = value.encode(errors="surrogateescape")
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, h5py.Empty):
        return None
    if not isinstance(value, int | float):
        raise TypeError(value)
    return value


def _write(item: Any, own: Json) -> str:
    """Returns those that the note has to hold, as JSON."""
    named = {k: v for k, v in own.items() if k and k.isprintable() and not _INNER.match(k)}
    texts = note.in_texts(named, _fits)
    item.attrs.update(texts)
    return as_json({name: value for name, value in own.items() if texts.get(name, ()) is not value})


def _fits(value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    if all(isinstance(each, str) for each in values):
        return all("\0" not in each for each in values) and 0 < len(values) < _MOST_NUMBERS // 2
    with suppress(ValueError):  # Its rows differ in length.
        return np.asarray(value).dtype.kind in "biuf" and np.size(value) <= _MOST_NUMBERS
    return False
