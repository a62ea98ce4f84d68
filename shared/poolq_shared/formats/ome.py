"""OME-Zarr's `multiscales` metadata: versions 0.4 and 0.5 are read, and 0.5 is written."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from poolq_shared.errors import NetworkNotRead, Unsupported
from poolq_shared.formats.metadata import KINDS, SPATIAL, AxisScale, Metadata, in_zyx, layout_of


def levels(attributes: dict[str, Any]) -> dict[str, Metadata]:
    """The levels of a group by path, finest first. There are none unless it is an image."""
    images = attributes.get("ome", attributes).get("multiscales")
    if not images:
        return {}
    try:
        image = images[0]
        # Before 0.4 an axis was only a name, and before 0.3 there were always five.
        axes = [
            {"name": axis} if isinstance(axis, str) else axis for axis in image.get("axes", "tczyx")
        ]
        scales = [AxisScale(axis["name"], _kind_of(axis), axis.get("unit") or "") for axis in axes]
        shared = image.get("coordinateTransformations") or []
        return {
            level["path"]: Metadata(
                _layout_of(scales),
                _transformed(scales, [*level.get("coordinateTransformations", []), *shared]),
            )
            for level in image["datasets"]
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise NetworkNotRead(f"its OME-Zarr metadata is damaged: {error!r}") from error


def arrange(rank: int, metadata: Metadata) -> dict[int, AxisScale]:
    """An array's axes by position, in the order that OME-Zarr stores them, with names and kinds."""
    letters = in_zyx(metadata.layout, rank)
    scales = metadata.scales or (AxisScale(),) * rank
    places = [_place_of(letter, own) for letter, own in zip(letters, scales, strict=True)]
    for axis, own in enumerate(scales):
        if not places[axis]:
            choices = SPATIAL if own.kind == "space" else "CT"
            places[axis] = next((place for place in choices if place not in places), "")
    arranged = {
        axis: replace(
            scales[axis],
            name=scales[axis].name or place.lower(),
            kind=scales[axis].kind or kind,
        )
        for place, kind in KINDS.items()
        for axis in range(rank)
        if places[axis] == place
    }
    names = {own.name for own in arranged.values()}
    spatial = sum(own.kind == "space" for own in arranged.values())
    if len(names) < rank or len(set(places)) < rank or spatial < 2:
        raise Unsupported(
            "OME-Zarr holds two or three spatial axes and at most two others, "
            f"not layout {metadata.layout or letters}; set another layout, or write a plain .zarr"
        )
    return arranged


def attributes_of(levels: Sequence[Sequence[AxisScale]]) -> dict[str, Any]:
    """The attributes of a group whose arrays `0`, `1`, ... have these arranged scales."""
    axes = [
        {"name": own.name, "type": own.kind} | ({"unit": own.unit} if own.unit else {})
        for own in levels[0]
    ]
    datasets = [
        {
            "path": str(number),
            "coordinateTransformations": [
                {"type": "scale", "scale": [float(own.scale) for own in scales]},
                {"type": "translation", "translation": [float(own.offset) for own in scales]},
            ],
        }
        for number, scales in enumerate(levels)
    ]
    image = {"name": "image", "axes": axes, "datasets": datasets}
    return {"ome": {"version": "0.5", "multiscales": [image]}}


def _place_of(letter: str, own: AxisScale) -> str:
    """The source's word counts before the layout's, which may carry z or pool time."""
    if not own.kind:
        return letter if letter in KINDS else ""
    if own.kind != "space":
        return "T" if own.kind == "time" else "C"
    return next((each for each in (own.name.upper(), letter) if each in set(SPATIAL)), "")


def _kind_of(axis: dict[str, Any]) -> str:
    return str(axis.get("type") or KINDS.get(axis["name"].upper(), ""))


def _layout_of(scales: Sequence[AxisScale]) -> str | None:
    names = [own.name for own in scales if own.kind == "space"]
    if not 0 < len(names) <= len(SPATIAL):
        return None
    named = layout_of(names)
    spatial = iter(named if named and set(named) <= set(SPATIAL) else SPATIAL[-len(names) :])
    others = {"time": "T", "channel": "C"}
    return layout_of(
        [next(spatial) if each.kind == "space" else others.get(each.kind, "N") for each in scales]
    )


def _transformed(
    scales: Sequence[AxisScale], steps: Sequence[dict[str, Any]]
) -> tuple[AxisScale, ...]:
    for step in steps:
        kind = step["type"]
        if kind == "identity":
            continue
        if kind not in ("scale", "translation") or kind not in step:
            raise Unsupported(f"poolq reads scales and translations given as numbers, not {step}")
        scales = [
            replace(own, scale=own.scale * value, offset=own.offset * value)
            if kind == "scale"
            else replace(own, offset=own.offset + value)
            for own, value in zip(scales, map(float, step[kind]), strict=True)
        ]
    return tuple(scales)
