"""poolq's note in a file: the part of `Metadata` that the file's format has no convention for.

What the format itself states comes first, since another program may have changed it since.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.units import in_unit
from poolq_shared.formats.metadata import (
    NO_METADATA,
    AxisScale,
    Json,
    Metadata,
    as_json,
    axis_named,
    from_json,
    names_of,
)

NAME = "poolq"


class Note(msgspec.Struct, frozen=True):
    """A stored format: a field may be added with a default."""

    shape: Shape  # A note that was copied to an array of another shape is ignored.
    metadata: Metadata


def note_of(shape: Shape, metadata: Metadata, *stated: str) -> dict[str, str]:
    """The note by its name, or nothing. It leaves out the fields that are `stated` otherwise."""
    if not metadata.kinds and not metadata.colours:
        return {}
    scales = metadata.scales or tuple(axis_named(n or "") for n in names_of(metadata, len(shape)))
    blanks = {name: getattr(NO_METADATA, name) for name in ("layout", "nodata", *stated)}
    rest = replace(replace(metadata, scales=scales), **blanks)
    return {} if rest == NO_METADATA else {NAME: json.dumps(msgspec.to_builtins(Note(shape, rest)))}


def read_note(text: object) -> Note | None:
    try:
        note = msgspec.convert(json.loads(text), Note) if isinstance(text, str) else None
        if note is not None and len(note.metadata.scales) in (0, len(note.shape)):
            return note if isinstance(note.metadata.all_attributes, dict) else None
    except (TypeError, ValueError, msgspec.ValidationError):
        pass  # The name is the user's own.
    return None


def with_note(stated: Metadata, shape: Shape, note: Note | None) -> Metadata:
    if note is None or note.shape != shape:
        return stated
    noted = note.metadata
    fields = {k: v for k, v in asdict(stated).items() if v != getattr(NO_METADATA, k)}
    if noted.scales and stated.scales:
        fields["scales"] = tuple(map(_scale, stated.scales, noted.scales))
    if len(stated.channels) == len(noted.channels) and all(
        own.name in ("", other.name) and own.colour in ("", other.colour)
        for own, other in zip(stated.channels, noted.channels, strict=True)
    ):
        fields.pop("channels", None)
    for name in ("attributes", "group_attributes"):
        known = noted.all_attributes
        own = from_json(getattr(stated, name))
        news = {k: v for k, v in own.items() if k not in known or v not in _forms(known[k])}
        fields[name] = as_json(from_json(getattr(noted, name)) | news)
    return replace(noted, **fields)


def in_texts(
    attributes: Json, fits: Callable[[Any], bool] = lambda value: isinstance(value, str)
) -> Json:
    """With JSON text for each value that a format cannot hold. The note has to hold those."""
    return {name: value if fits(value) else json.dumps(value) for name, value in attributes.items()}


def _forms(value: Any) -> tuple[Any, ...]:
    return value, json.dumps(value), str(value)


def _scale(stated: AxisScale, noted: AxisScale) -> AxisScale:
    """The note's is exact, where a format rounds."""
    size, offset = (in_unit(n, stated.unit, noted.unit) for n in (stated.scale, stated.offset))
    is_alike = not stated.has_size or math.isclose(abs(size), abs(noted.scale), rel_tol=1e-4)
    is_there = (
        not offset
        or math.isclose(offset, noted.offset)
        or math.isclose(
            offset * math.copysign(1, size * noted.scale),
            noted.offset,
            abs_tol=abs(noted.scale) / 1e3,
        )
    )
    return noted if is_alike and is_there else stated
