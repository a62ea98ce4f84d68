"""OME-Zarr's `omero`, which says how a viewer shows each channel, to and from `Metadata`."""

import re
from typing import Any

import numpy as np
from msgspec.structs import replace

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DType
from poolq_shared.formats import display
from poolq_shared.formats.metadata import Channel, Json, Metadata, as_json, from_json

_RGBA = (
    Channel("Red", "FF0000"),
    Channel("Green", "00FF00"),
    Channel("Blue", "0000FF"),
    Channel("Alpha", "FFFFFF"),
)


def with_omero(metadata: Metadata, omero: Json) -> Metadata:
    listed = omero.get("channels")
    channels = tuple(map(_channel, listed)) if isinstance(listed, list) else ()
    if tuple(replace(each, window=None) for each in channels) in (_RGBA, _RGBA[:3]):
        return replace(metadata, colours="rgb", omero=as_json(omero))
    return replace(metadata, channels=channels, omero=as_json(omero))


def omero_of(metadata: Metadata, shape: Shape, dtype: DType) -> Json:
    if metadata.omero:
        return from_json(metadata.omero)
    count = 1 if metadata.channel_axis is None else shape[metadata.channel_axis]
    is_rgb = metadata.colours == "rgb" and metadata.colour_axis == metadata.channel_axis
    channels = metadata.channels or _RGBA[: count * is_rgb]
    if len(channels) != count:
        return {}
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    listed = []
    for each in channels:
        start, end = each.window or (least, most)
        window = {"min": min(least, start), "max": max(most, end), "start": start, "end": end}
        table = display.table_of(each).astype(int)
        is_inverted = bool(table[0].sum() > table[-1].sum())
        colour = table[0].astype(np.uint8).tobytes().hex().upper() if is_inverted else each.colour
        listed.append(
            {"active": each is not _RGBA[3], "color": colour or "FFFFFF", "window": window}
            | ({"label": each.name} if each.name else {})
            | ({"inverted": True} if is_inverted else {})
        )
    return {"channels": listed, "rdefs": {"model": "color"}}


def _channel(fields: Any) -> Channel:
    if not isinstance(fields, dict):
        return Channel()
    colour, window = str(fields.get("color")).upper().removeprefix("#"), fields.get("window")
    ends = [window.get(end) for end in ("start", "end")] if isinstance(window, dict) else [None]
    own = Channel(colour=colour if re.fullmatch("[0-9A-F]{6}", colour) else "")
    own = display.channel_shown_by(display.table_of(own)[::-1]) if fields.get("inverted") else own
    is_window = all(type(end) in (int, float) for end in ends)
    return replace(
        own,
        name=str(fields.get("label") or ""),
        window=tuple(map(float, ends)) if is_window else None,  # type: ignore[arg-type]
    )
