"""`Meaning`: what a file says of its array besides the values."""

import msgspec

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
