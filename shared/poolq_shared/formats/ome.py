"""OME-Zarr's `multiscales` metadata: versions 0.4 and 0.5 are read, and 0.5 is written."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from poolq_shared.errors import NetworkNotRead, Unsupported
from poolq_shared.formats.axes import KINDS, SPATIAL, in_zyx, layout_of
from poolq_shared.formats.metadata import Meaning, Ruler


def levels(attributes: dict[str, Any]) -> dict[str, Meaning]:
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
        rulers = [Ruler(axis["name"], _kind_of(axis), axis.get("unit") or "") for axis in axes]
        shared = image.get("coordinateTransformations") or []
        return {
            level["path"]: Meaning(
                _layout_of(rulers),
                _transformed(rulers, [*level.get("coordinateTransformations", []), *shared]),
            )
            for level in image["datasets"]
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise NetworkNotRead(f"its OME-Zarr metadata is damaged: {error!r}") from error


def arrange(rank: int, meaning: Meaning) -> dict[int, Ruler]:
    """An array's axes by position, in the order that OME-Zarr stores them, with names and kinds."""
    letters = in_zyx(meaning.layout, rank)
    rulers = meaning.rulers or (Ruler(),) * rank
    places = [_place_of(letter, ruler) for letter, ruler in zip(letters, rulers, strict=True)]
    for axis, ruler in enumerate(rulers):
        if not places[axis]:
            choices = SPATIAL if ruler.kind == "space" else "CT"
            places[axis] = next((place for place in choices if place not in places), "")
    arranged = {
        axis: replace(
            rulers[axis],
            name=rulers[axis].name or place.lower(),
            kind=rulers[axis].kind or kind,
        )
        for place, kind in KINDS.items()
        for axis in range(rank)
        if places[axis] == place
    }
    names = {ruler.name for ruler in arranged.values()}
    spatial = sum(ruler.kind == "space" for ruler in arranged.values())
    if len(names) < rank or len(set(places)) < rank or spatial < 2:
        raise Unsupported(
            "OME-Zarr holds two or three spatial axes and at most two others, "
            f"not layout {meaning.layout or letters}; set another layout, or write a plain .zarr"
        )
    return arranged


def attributes_of(levels: Sequence[Sequence[Ruler]]) -> dict[str, Any]:
    """The attributes of a group whose arrays `0`, `1`, ... have these arranged rulers."""
    axes = [
        {"name": ruler.name, "type": ruler.kind} | ({"unit": ruler.unit} if ruler.unit else {})
        for ruler in levels[0]
    ]
    datasets = [
        {
            "path": str(number),
            "coordinateTransformations": [
                {"type": "scale", "scale": [float(ruler.scale) for ruler in rulers]},
                {"type": "translation", "translation": [float(ruler.offset) for ruler in rulers]},
            ],
        }
        for number, rulers in enumerate(levels)
    ]
    image = {"name": "image", "axes": axes, "datasets": datasets}
    return {"ome": {"version": "0.5", "multiscales": [image]}}


def _place_of(letter: str, ruler: Ruler) -> str:
    """The source's word counts before the layout's, which may carry z or pool time."""
    if not ruler.kind:
        return letter if letter in KINDS else ""
    if ruler.kind != "space":
        return "T" if ruler.kind == "time" else "C"
    return next((each for each in (ruler.name.upper(), letter) if each in set(SPATIAL)), "")


def _kind_of(axis: dict[str, Any]) -> str:
    return str(axis.get("type") or KINDS.get(axis["name"].upper(), ""))


def _layout_of(rulers: Sequence[Ruler]) -> str | None:
    names = [ruler.name for ruler in rulers if ruler.kind == "space"]
    if not 0 < len(names) <= len(SPATIAL):
        return None
    named = layout_of(names)
    spatial = iter(named if named and set(named) <= set(SPATIAL) else SPATIAL[-len(names) :])
    others = {"time": "T", "channel": "C"}
    return layout_of(
        [next(spatial) if each.kind == "space" else others.get(each.kind, "N") for each in rulers]
    )


def _transformed(rulers: Sequence[Ruler], steps: Sequence[dict[str, Any]]) -> tuple[Ruler, ...]:
    for step in steps:
        kind = step["type"]
        if kind == "identity":
            continue
        if kind not in ("scale", "translation") or kind not in step:
            raise Unsupported(f"poolq reads scales and translations given as numbers, not {step}")
        rulers = [
            replace(ruler, scale=ruler.scale * value, offset=ruler.offset * value)
            if kind == "scale"
            else replace(ruler, offset=ruler.offset + value)
            for ruler, value in zip(rulers, map(float, step[kind]), strict=True)
        ]
    return tuple(rulers)
