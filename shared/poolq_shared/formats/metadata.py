"""`Metadata`: what a file says of its array besides the values, such as the names of its axes."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from poolq_shared.pooling.plan import Plan

# In an output's layout, a carried axis that neither the file nor the user has named.
UNNAMED = "?"


class AxisScale(msgspec.Struct, frozen=True, omit_defaults=True):
    """One axis in the world: the centre of element `i` lies at `offset + i * scale`."""

    name: str = ""
    kind: str = ""  # OME-Zarr's type: space, time, channel, or another.
    unit: str = ""  # As OME-Zarr spells it, such as micrometer.
    scale: float = 1.0
    offset: float = 0.0


class Metadata(msgspec.Struct, frozen=True, omit_defaults=True):
    layout: str | None = None  # A letter for each axis, where they are known.
    # None, or one for each axis.
    scales: tuple[AxisScale, ...] = msgspec.field(default=(), name="rulers")
    palette: bytes = b""  # RGBA for each label, if the values are a palette's numbers.


def pooled_metadata(source: Metadata, plan: Plan) -> Metadata:
    """The metadata of an output. Each of its elements lies at the centre of its window."""
    rank, count = len(plan.output_shape), len(plan.pooled)
    layout = plan.layout or UNNAMED * (rank - count) + "ZYX"[-count:]
    if plan.problem.backward or len(source.scales) != rank:
        return Metadata(layout, (), source.palette)
    scales = list(source.scales)
    for at, axis in plan.axes.items():
        step = axis.size / axis.out if axis.adaptive else axis.stride
        centre = ((step if axis.adaptive else axis.extent) - 1) / 2 - axis.before
        old = scales[at]
        scales[at] = replace(old, scale=old.scale * step, offset=old.offset + old.scale * centre)
    return Metadata(layout, tuple(scales), source.palette)


SPATIAL = "ZYX"
# The places that OME-Zarr has for axes, in the order that it demands.
KINDS = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}
_AS_ZYX = str.maketrans("DHW", SPATIAL)
# Not `d`, `h` or `w`, which as often count features, heads or windows.
_LETTERS = {
    **{letter.lower(): letter for letter in "NTCZYX"},
    **dict.fromkeys(("channel", "channels", "band", "bands"), "C"),
    "batch": "N",
    "time": "T",
    "depth": "Z",
    "height": "Y",
    "width": "X",
}


def in_zyx(layout: str | None, rank: int) -> str:
    """The layout with D, H, W spelled Z, Y, X. Without one, the last two axes are a plane."""
    return layout.translate(_AS_ZYX) if layout else (UNNAMED * rank + "YX")[2:]


def layout_of(names: Sequence[object]) -> str | None:
    """None unless every name is known, none repeats, and some axis is spatial."""
    letters = [_LETTERS.get(str(name).lower(), UNNAMED) for name in names]
    if UNNAMED in letters or len(set(letters)) < len(letters) or not set(letters) & set(SPATIAL):
        return None
    return "".join(letters)


def names_of(layout: str) -> list[str | None]:
    return [None if each == UNNAMED else each.lower() for each in layout.translate(_AS_ZYX)]
