"""OME-Zarr's metadata: versions 0.1 to 0.5 are read, and 0.4 and 0.5 are written."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from poolq_shared import VERSION
from poolq_shared.arrays.units import RARE, in_unit
from poolq_shared.errors import NetworkNotRead, Unsupported
from poolq_shared.formats.metadata import (
    KINDS,
    SPATIAL,
    AxisScale,
    Json,
    Metadata,
    as_json,
    in_zyx,
    layout_of,
)
from poolq_shared.formats.omero import with_omero
from poolq_shared.pooling.plan import Plan

_VERSIONS = ("0.1", "0.2", "0.3", "0.4", "0.5")
# Before 0.5, each of these stated the version for itself.
_VERSIONED = ("plate", "well", "image-label")
_KINDS = {
    "multiscales": list,
    "labels": list,
    "series": list,
    "bioformats2raw.layout": int,
} | dict.fromkeys((*_VERSIONED, "omero"), dict)


class Attributes(NamedTuple):
    """Those of a group, whatever its version."""

    ome: Json
    others: Json
    version: str = ""

    def as_stored(self, version: str) -> Json:
        ome = {name: _at(version, name, value) for name, value in self.ome.items()}
        if version == "0.4" or not ome:
            return self.others | ome
        return self.others | {"ome": {"version": version} | ome}


def parse(attributes: Json) -> Attributes:
    """Refuses a version that poolq does not know."""
    nested = attributes.get("ome")
    is_nested = isinstance(nested, dict) and not nested.keys().isdisjoint({"version", *_KINDS})
    names = ["omero"] if is_nested else _KINDS
    ome = {
        name: attributes[name] for name in names if isinstance(attributes.get(name), _KINDS[name])
    }
    others = {
        k: v for k, v in attributes.items() if k not in ome and not (is_nested and k == "ome")
    }
    ome |= cast(Json, nested) if is_nested else {}
    parts = [ome, *ome.get("multiscales", ()), *map(ome.get, _VERSIONED)]
    stated = [
        str(part["version"]) for part in parts if isinstance(part, dict) and "version" in part
    ]
    for version in stated:
        if version.removesuffix("-dev") not in _VERSIONS:
            raise Unsupported(
                f"it is OME-Zarr {version:.20}, and poolq knows {_VERSIONS[0]} to {_VERSIONS[-1]}"
            )
    ome.pop("version", None)
    return Attributes(ome, others, next(iter(stated), ""))


def _at(version: str, name: str, value: Any) -> Any:
    """A field, which states its version where that version has it do so."""

    def stating(part: Json) -> Json:
        rest = {key: each for key, each in part.items() if key != "version"}
        return {"version": version} | rest if version == "0.4" or name == "plate" else rest

    if name == "multiscales":
        return list(map(stating, value))
    return stating(value) if name in (*_VERSIONED, "omero") and isinstance(value, dict) else value


def levels(image: Json, *, placed: bool = True) -> dict[str, Metadata]:
    """The levels of one entry of `multiscales` by path, finest first.

    They are `placed` by the transformations that they all share.
    """
    try:
        scales = [
            AxisScale(axis["name"], _kind_of(axis), axis.get("unit") or "")
            for axis in _axes_of(image)
        ]
        shared = (placed and image.get("coordinateTransformations")) or []
        return {
            level["path"].rstrip("/"): Metadata(
                _layout_of(scales),
                _transformed(scales, [*level.get("coordinateTransformations", []), *shared]),
            )
            for level in image["datasets"]
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise NetworkNotRead(f"its OME-Zarr metadata is damaged: {error!r}") from error


def described_levels(group: Attributes, image: Json) -> dict[str, Metadata]:
    """The `levels`, with all that their group says of them."""
    name = str(image.get("name") or "").removeprefix("/")
    fields = {"name": "" if name == "image" else name, "group_attributes": as_json(group.others)}
    omero = group.ome.get("omero")
    return {
        path: with_omero(replace(own, **fields), omero if isinstance(omero, dict) else {})
        for path, own in levels(image).items()
    }


def _axes_of(image: Json) -> list[Json]:
    """Before 0.4 an axis was only a name, and before 0.3 there were always five."""
    return [
        {"name": axis} if isinstance(axis, str) else axis for axis in image.get("axes", "tczyx")
    ]


def is_mirrored(metadata: Metadata) -> bool:
    """A map's y runs against its rows. OME-Zarr has no such scale, so it gets the negated axis."""
    return any(
        own.scale < 0 and (metadata.geo or own.name.lower().startswith("lat"))
        for own in metadata.scales
    )


def arrange(rank: int, metadata: Metadata) -> dict[int, AxisScale]:
    """An array's axes by position, in the order that OME-Zarr stores them, with names and kinds."""
    letters = in_zyx(metadata.layout, rank)
    scales = [_in_a_known_unit(own) for own in metadata.scales or (AxisScale(),) * rank]
    if is_mirrored(metadata):
        scales = [
            replace(own, scale=-own.scale, offset=-own.offset) if own.scale < 0 else own
            for own in scales
        ]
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


def multiscale(levels: Mapping[str, Sequence[AxisScale]], like: Json) -> Json:
    """An entry of `multiscales`, from each array's scales. The rest is as in `like`."""
    known = {axis["name"]: axis for axis in _axes_of(like)}
    axes = [
        known.get(own.name, {})
        | {"name": own.name}
        | {k: v for k, v in (("type", own.kind), ("unit", own.unit)) if v}
        for own in next(iter(levels.values()))
    ]
    kept = {name: value for name, value in like.items() if name != "coordinateTransformations"}
    return {"name": "image"} | kept | {"axes": axes, "datasets": datasets(levels)}


def datasets(levels: Mapping[str, Sequence[AxisScale]]) -> list[Json]:
    return [
        {
            "path": path,
            "coordinateTransformations": [
                {"type": "scale", "scale": [float(own.scale) for own in scales]},
                {"type": "translation", "translation": [float(own.offset) for own in scales]},
            ],
        }
        for path, scales in levels.items()
    ]


def method_of(plans: Sequence[Plan]) -> Json:
    """The fields of an entry of `multiscales` that say how its levels were made."""
    if not plans:
        return {}
    mode = plans[0].pooling.mode
    metadata = {
        "method": "poolq",
        "version": VERSION,
        "description": f"Each level is the {mode} pooling of the one before it.",
        "kwargs": {"poolings": [repr(plan.pooling) for plan in plans]},
    }
    return {"type": mode, "metadata": metadata}


def _in_a_known_unit(own: AxisScale) -> AxisScale:
    new = "meter" if own.unit in RARE else "second" if own.unit == "decasecond" else own.unit
    scale, offset = (in_unit(each, own.unit, new) for each in (own.scale, own.offset))
    return replace(own, unit=new, scale=scale, offset=offset)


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
