"""What TIFF's conventions share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from poolq_shared.arrays.units import unit_named
from poolq_shared.formats.metadata import AxisScale, Channel, Geo, Json, axis_named


@dataclass
class Stated:
    """Gathers what a file says. A later convention overrides an earlier one."""

    scales: dict[str, AxisScale] = field(default_factory=dict)  # By tifffile's letter.
    positions: list[AxisScale] = field(default_factory=list)  # As `Source` has them.
    channels: list[Channel] = field(default_factory=list)
    attributes: Json = field(default_factory=dict)
    geo: Geo | None = None
    name: str = ""
    dropped: list[str] = field(default_factory=list)

    def place(self, letter: str, unit: object, scale: float, offset: float = 0.0) -> None:
        if scale and math.isfinite(scale) and math.isfinite(offset):
            self.scales[letter] = axis_named(
                letter.lower(), unit=unit_named(str(unit)), scale=scale, offset=offset + 0.0
            )


def resolution_of(sizes: Sequence[float]) -> tuple[float, ...] | None:
    """None if TIFF's fractions of 32 bits cannot state it."""
    return tuple(1 / abs(n) for n in sizes) if all(1e-9 < abs(n) < 1e9 for n in sizes) else None
