"""Puts the files of one volume in order, by the numbers in their names."""

import glob
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from poolq_shared.errors import NetworkNotRead, NotFound, ParameterMismatch, PoolqError
from poolq_shared.formats.catalog import suffix_of
from poolq_shared.formats.listing import expand
from poolq_shared.storage import store_of
from poolq_shared.storage.files import closed_folders
from poolq_shared.storage.locations import Location, as_location, locate

AXIS_FIELD = re.compile(r"\{([tczTCZ])(?::[^{}/]*)?\}")
_DIGITS = re.compile(r"([0-9]+)")
# The ways to read a name's numbers: as counts, or else as positions.
_DECIMALS = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
_SIGNED = re.compile(r"([-+]?[0-9]+(?:\.[0-9]+)?)")
_POSITION = r"[0-9]+(?:\.[0-9]+)??"
_ADVICE = "name the slices by a pattern, such as 'c{c}_z{z}.tif'"


class Order(NamedTuple):
    places: list[Location]  # In row-major order.
    axes: dict[str, int]  # The length of each axis that counts them, by its letter.
    channels: Sequence[str] = ()  # Their names, if the files' names have words for them.


def order_of(names: Sequence[Location], out: Location | None) -> Order:
    """`out` is left out, if it lies among them."""
    if len(names) == 1 and AXIS_FIELD.search(str(names[0])):
        return _by_pattern(names[0])
    places = [
        place
        for place in dict.fromkeys(map(as_location, expand(names)))
        if out is None or place.absolute() != out
    ]
    if not places:
        raise NotFound(f"{names[0]} holds no slice")
    places.sort(key=lambda place: _natural(str(place)))
    if len(places) > 1 and any(_DIGITS.search(name) for name in _own_parts(places)):
        places = _by_numbers(places)
    return Order(places, {"Z": len(places)})


def _by_numbers(places: list[Location]) -> list[Location]:
    """In the first reading of their numbers that leaves no gap."""
    names, errors = _own_parts(places), []
    for numbers in (_DIGITS, _DECIMALS, _SIGNED):
        keys = [_natural(name, numbers) for name in names]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        try:
            _check_numbers(ordered := [places[at] for at in order], [keys[at] for at in order])
        except PoolqError as error:
            errors.append(error)
        else:
            return ordered
    # A number with a fraction is no count.
    raise errors[all(re.search(r"[0-9]\.[0-9]+[^0-9]*$", name) for name in names)]


def _natural(text: str, numbers: re.Pattern[str] = _DIGITS) -> list[Any]:
    """z2 comes before z10."""
    parts = enumerate(numbers.split(text))
    return [Decimal(part) if at % 2 else part.casefold() for at, part in parts]


def _own_parts(places: Sequence[Location]) -> list[str]:
    """Each name without its ending, and without the folders that all share."""
    names = [str(place.absolute()).split("/") for place in places]
    shared = sum(
        1
        for _ in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*names, strict=False))
    )
    return [
        "/".join(name[shared:])[: -len(suffix_of(place)) or None]
        for name, place in zip(names, places, strict=True)
    ]


def _check_numbers(places: Sequence[Location], keys: Sequence[list[Any]]) -> None:
    usual, _ = Counter(tuple(key[::2]) for key in keys).most_common(1)[0]
    for place, key in zip(places, keys, strict=True):
        if tuple(key[::2]) != usual:
            raise ParameterMismatch(
                f"{place} is not named like the other slices; move it away, or {_ADVICE}"
            )
    columns = zip(*(key[1::2] for key in keys), strict=True)
    # A later number that varies too is a time or a position.
    numbers = next((column for column in columns if len(set(column)) > 1), [0] * len(places))
    for (one, before), (other, after) in itertools.pairwise(zip(numbers, places, strict=True)):
        if one == other:
            raise ParameterMismatch(
                f"{before} and {after} have the same place in the volume; {_ADVICE}"
            )
    _check_steps(dict(zip(numbers, places, strict=True)))


def _check_steps(numbered: dict[Any, Location]) -> None:
    """Three or more may go in even steps, as positions do. A name may round its position."""
    numbers = sorted(numbered)
    steps = [after - before for before, after in itertools.pairwise(numbers)]
    usual = min(steps) if len(steps) > 1 else 1
    last_digit = Decimal(10) ** min(int(Decimal(each).as_tuple().exponent) for each in numbers)
    rounding = last_digit if usual > 2 * last_digit else 0
    for before, step in zip(numbers, steps, strict=False):
        if not usual <= step <= usual + rounding:
            raise NotFound(
                f"there is a gap in the slices: number {before + usual} is missing between "
                f"{numbered[before]} and {numbered[before + step]}"
            )


def _rule_of(pattern: str) -> re.Pattern[str]:
    """A channel may have a name, such as DAPI. Next to a wildcard, a hyphen is no minus."""
    texts, rule = AXIS_FIELD.split(pattern), ""
    for before, letter in zip(texts[::2], [*map(str.upper, texts[1::2]), ""], strict=True):
        sign = "" if before.endswith("*") or (rule and not before) else "[-+]?"
        rule += re.escape(before).replace(r"\*", "[^/]*").replace(r"\?", "[^/]")
        if f"(?P<{letter}>" in rule:
            rule += f"(?P={letter})"
        elif letter == "C":
            rule += "(?P<C>[^/]+?)"
        elif letter:  # A wildcard leaves it all its digits.
            rule += f"{'?' * before.endswith('*')}(?P<{letter}>{sign}{_POSITION})"
    return re.compile(rule)


def _by_pattern(pattern: Location) -> Order:
    texts, rule = AXIS_FIELD.split(str(pattern)), _rule_of(str(pattern))
    letters = [letter.upper() for letter in texts[1::2]]
    wide = re.sub(r"\*+", "*", "*".join(text.replace("[", glob.escape("[")) for text in texts[::2]))
    axes, found = sorted(set(letters), key="TCZ".index), dict[tuple[Any, ...], Location]()
    anything = locate(wide, anonymous=getattr(pattern, "anonymous", False))
    for folder in closed_folders(anything):
        above = Path(*Path(str(pattern)).parts[: len(folder.parts)])
        if _rule_of(str(above)).fullmatch(str(folder)):
            raise NetworkNotRead(f"{folder} may hold slices, and cannot be read: Permission denied")
    for place in sorted(store_of(pattern).glob(anything)):
        if match := rule.fullmatch(str(place)):
            key = tuple(
                Decimal(match[axis])
                if axis != "C" or _DECIMALS.fullmatch(match[axis])
                else match[axis]
                for axis in axes
            )
            if found.setdefault(key, place) != place:
                raise ParameterMismatch(
                    f"{found[key]} and {place} have the same place in the volume"
                )
    if not found:
        raise NotFound(f"{pattern} matches no file")
    values = [
        sorted(
            set(column),
            key=lambda value: _natural(str(value), _SIGNED if type(value) is Decimal else _DIGITS),
        )
        for column in zip(*found, strict=True)
    ]
    for at, axis in enumerate(axes):
        if axis != "C":  # Channels are often numbered by their wavelengths.
            _check_steps({key[at]: place for key, place in found.items()})
    for key in itertools.product(*values):
        if key not in found:
            name = "".join(
                itertools.chain(
                    *zip(
                        texts[::2],
                        [*(str(key[axes.index(each)]) for each in letters), ""],
                        strict=True,
                    )
                )
            )
            raise NotFound(f"there is a gap in the slices: nothing like {name} is there")
    words = values[axes.index("C")] if "C" in axes else []
    return Order(
        [found[key] for key in itertools.product(*values)],
        dict(zip(axes, map(len, values), strict=True)),
        words if all(isinstance(word, str) for word in words) else (),
    )
