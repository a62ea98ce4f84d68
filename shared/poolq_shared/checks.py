"""Checks for the kinds of value that settings hold."""

import math
import operator
import os
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np

from poolq_shared.errors import OutOfBounds, invalid, not_one_of
from poolq_shared.limits import MAX_EXTENT


def whole_number(field: str, value: Any, least: int, most: int = MAX_EXTENT) -> int:
    """`value` as an int. Floats and booleans are refused, not rounded."""
    if type(value) is int and least <= value <= most:
        return value
    valid = f"a whole number of at least {least}"
    if isinstance(value, bool | np.bool_):
        raise invalid(field, value, valid)
    try:
        number = operator.index(value)
    except TypeError:
        raise invalid(field, value, valid) from None
    if number < least:
        raise invalid(field, value, valid)
    if number > most:
        raise OutOfBounds(invalid(field, value, f"at most {most:,}").message)
    return number


def positive(field: str, value: Any) -> float:
    """`value` as a finite float above zero."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise invalid(field, value, "a finite number above 0")
    return float(value)


def flag(field: str, value: Any) -> bool:
    """`value` as a bool. Other truthy things, such as the text "false", are refused."""
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise invalid(field, value, "True or False")
    return bool(value)


def word(field: str, value: Any, choices: Collection[str]) -> str:
    """The one of `choices` that `value` spells, in any letter case."""
    if isinstance(value, str):
        for choice in choices:
            if choice.lower() == value.lower():
                return choice
    raise not_one_of(field, value, choices)


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def seconds_from_environment(variable: str, default: float) -> float:
    text = os.environ.get(variable)
    try:
        return positive(variable, float(text)) if text else default
    except ValueError:
        raise invalid(variable, text, "a number of seconds") from None


def as_shape(value: Any) -> tuple[int, ...]:
    if not is_sequence(value):
        raise invalid("a shape", value, "a tuple of whole numbers")
    return tuple(whole_number("an axis of a shape", size, 0, 2**62) for size in value)
