"""`Meaning`: what a file says of its array besides the values."""

import msgspec
from msgspec.structs import replace

from poolq_shared.pooling.plan import Plan

# In an output's layout, a carried axis that neither the file nor the user has named.
UNNAMED = "?"


class Ruler(msgspec.Struct, frozen=True, omit_defaults=True):
    """One axis in the world: the centre of element `i` lies at `offset + i * scale`."""

    name: str = ""
    kind: str = ""  # OME-Zarr's type: space, time, channel, or another.
    unit: str = ""  # As OME-Zarr spells it, such as micrometer.
    scale: float = 1.0
    offset: float = 0.0


class Meaning(msgspec.Struct, frozen=True, omit_defaults=True):
    layout: str | None = None  # A letter for each axis, where they are known.
    rulers: tuple[Ruler, ...] = ()  # None, or one for each axis.
    palette: bytes = b""  # RGBA for each label, if the values are a palette's numbers.


def pooled_meaning(source: Meaning, plan: Plan) -> Meaning:
    """The meaning of an output. Each of its elements lies at the centre of its window."""
    rank, count = len(plan.output_shape), len(plan.pooled)
    layout = plan.layout or UNNAMED * (rank - count) + "ZYX"[-count:]
    if plan.problem.backward or len(source.rulers) != rank:
        return Meaning(layout, (), source.palette)
    rulers = list(source.rulers)
    for at, axis in plan.axes.items():
        step = axis.size / axis.out if axis.adaptive else axis.stride
        centre = ((step if axis.adaptive else axis.extent) - 1) / 2 - axis.before
        old = rulers[at]
        rulers[at] = replace(old, scale=old.scale * step, offset=old.offset + old.scale * centre)
    return Meaning(layout, tuple(rulers), source.palette)
