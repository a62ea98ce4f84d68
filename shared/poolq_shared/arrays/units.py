"""Units of length, as OME-Zarr spells them and as people do."""

_PREFIXES = {
    "yocto": ("y", -24), "zepto": ("z", -21), "atto": ("a", -18), "femto": ("f", -15),
    "pico": ("p", -12), "nano": ("n", -9), "micro": ("\N{MICRO SIGN}", -6), "milli": ("m", -3),
    "centi": ("c", -2), "deci": ("d", -1), "": ("", 0), "hecto": ("h", 2), "kilo": ("k", 3),
    "mega": ("M", 6), "giga": ("G", 9), "tera": ("T", 12), "peta": ("P", 15), "exa": ("E", 18),
    "zetta": ("Z", 21), "yotta": ("Y", 24),
}  # fmt: skip
# Each unit's symbol in OME-TIFF, and its metres.
LENGTHS = {
    **{f"{name}meter": (f"{sign}m", 10.0**power) for name, (sign, power) in _PREFIXES.items()},
    "angstrom": ("\N{LATIN CAPITAL LETTER A WITH RING ABOVE}", 1e-10),
    "inch": ("in", 0.0254),
    "foot": ("ft", 0.3048),
    "yard": ("yd", 0.9144),
    "mile": ("mi", 1609.344),
    "parsec": ("pc", 3.0856775814913673e16),
}
_SYMBOLS = {
    **{symbol: name for name, (symbol, _) in LENGTHS.items()},
    **dict.fromkeys(("um", "\N{GREEK SMALL LETTER MU}m", "\\u00B5m"), "micrometer"),
    "\N{ANGSTROM SIGN}": "angstrom",
}


def length_named(text: str) -> str:
    """OME-Zarr's name for it, or nothing if it is no length."""
    name = text.strip().lower().replace("metre", "meter").removesuffix("s")
    name = "micrometer" if name == "micron" else name
    return _SYMBOLS.get(text.strip(), name if name in LENGTHS else "")


def metres_in(unit: str) -> float | None:
    return LENGTHS[name][1] if (name := length_named(unit)) else None
