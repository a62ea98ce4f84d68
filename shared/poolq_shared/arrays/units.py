"""Units of length and of time, as OME-Zarr spells them and as people do."""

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
# OME-TIFF has these too, and OME-Zarr has not.
RARE = {
    "decameter": ("dam", 10.0),
    "thou": ("thou", 2.54e-5),
    "line": ("li", 0.0254 / 12),
    "point": ("pt", 0.0254 / 72),
    "astronomical unit": ("ua", 149_597_870_700.0),
    "light year": ("ly", 9_460_730_472_580_800.0),
}
LENGTHS |= RARE
# Each unit's symbol, and its seconds.
TIMES = {
    **{f"{name}second": (f"{sign}s", 10.0**power) for name, (sign, power) in _PREFIXES.items()},
    "decasecond": ("das", 10.0),
    "minute": ("min", 60.0),
    "hour": ("h", 3600.0),
    "day": ("d", 86400.0),
}
UNITS = LENGTHS | TIMES
_SYMBOLS = {
    **{symbol: name for name, (symbol, _) in UNITS.items()},
    **{
        f"{micro}{base[0]}": f"micro{base}"
        for micro in ("u", "\N{GREEK SMALL LETTER MU}", "\\u00B5")
        for base in ("meter", "second")
    },
    **dict.fromkeys(("\N{ANGSTROM SIGN}", "\\u00C5", "\\u212B"), "angstrom"),
}
_OTHER_NAMES = {
    "micron": "micrometer", "inche": "inch", "feet": "foot", "sec": "second",
    "msec": "millisecond", "usec": "microsecond", "nsec": "nanosecond", "hr": "hour",
    "pixel": "", "reference frame": "",
}  # fmt: skip


def unit_named(text: str) -> str:
    """OME-Zarr's name for it. A unit that is neither a length nor a time stays as it is."""
    name = text.strip().lower().replace("metre", "meter").removesuffix("s")
    return _SYMBOLS.get(text.strip(), name if name in UNITS else _OTHER_NAMES.get(name, text))


def length_named(text: str) -> str:
    """Nothing if it is no length."""
    return name if (name := unit_named(text)) in LENGTHS else ""


def metres_in(unit: str) -> float | None:
    return LENGTHS[name][1] if (name := length_named(unit)) else None


def in_unit(value: float, old: str, new: str) -> float:
    """The value stays as it is unless both units are known."""
    is_known = old != new and old in UNITS and new in UNITS
    return value * UNITS[old][1] / UNITS[new][1] if is_known else value
