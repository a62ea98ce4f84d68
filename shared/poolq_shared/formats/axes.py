"""Translates between a layout's letters and the names that files give their axes."""

from collections.abc import Sequence

from poolq_shared.formats.metadata import UNNAMED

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
