"""`Pooling`: what to compute, independent of any input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from poolq_shared.errors import ParameterMismatch, invalid
from poolq_shared.fields import flag, is_sequence, whole, word
from poolq_shared.layout import parse_layout

MODES = ("max", "average", "average_inclusive")
NAMED_PADS = ("same_upper", "same_lower", "valid")

PerAxis = int | Sequence[int]
Pad = int | str | Sequence[int | Sequence[int]]


@dataclass(frozen=True, repr=False)
class Pooling:
    """A pooling operation. docs/pooling.md gives its rules.

    >>> Pooling("max", kernel=3, stride=2, pad=1)
    Pooling('max', kernel=3, stride=2, pad=1)
    """

    mode: str
    kernel: PerAxis | None = None
    _: KW_ONLY
    stride: PerAxis | None = None
    pad: Pad = 0
    dilation: PerAxis = 1
    ceil_mode: bool = False
    layout: str | None = None

    def __post_init__(self) -> None:
        checked = {
            "mode": _mode(self.mode),
            "kernel": _per_axis("kernel", self.kernel),
            "stride": _per_axis("stride", self.stride),
            "pad": _pad(self.pad),
            "dilation": _per_axis("dilation", self.dilation) or 1,
            "ceil_mode": flag("ceil_mode", self.ceil_mode),
            "layout": parse_layout(self.layout),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.kernel is None:
            raise ParameterMismatch("give a kernel")

    def __repr__(self) -> str:
        settings = pooling_to_dict(self)
        shown = [repr(settings.pop("mode")), *(f"{k}={v!r}" for k, v in settings.items())]
        return f"Pooling({', '.join(shown)})"


_DEFAULTS = {field.name: field.default for field in fields(Pooling)}


def pooling_to_dict(pooling: Pooling) -> dict[str, Any]:
    """The settings that differ from their defaults."""
    return {name: value for name, value in vars(pooling).items() if value != _DEFAULTS[name]}


def _mode(value: object) -> str:
    return "average" if str(value).lower() == "avg" else word("mode", value, MODES)


def _axes_of(field: str, value: Any) -> list[Any]:
    if not 1 <= len(value) <= 3:
        raise invalid(field, value, "a number, or one for each of 1 to 3 pooled axes")
    return list(value)


def _per_axis(field: str, value: Any) -> int | tuple[int, ...] | None:
    if value is None:
        return None
    if is_sequence(value):
        return tuple(whole(field, each, 1) for each in _axes_of(field, value))
    return whole(field, value, 1)


def _pad(value: Any) -> Pad:
    if isinstance(value, str):
        return word("pad", value, NAMED_PADS)
    if not is_sequence(value):
        return whole("pad", value, 0)
    return tuple(_pad_of_axis(each) for each in _axes_of("pad", value))


def _pad_of_axis(value: Any) -> int | tuple[int, ...]:
    if not is_sequence(value):
        return whole("pad", value, 0)
    if len(value) != 2:
        raise invalid("pad", value, "a number or a (before, after) pair for each axis")
    return tuple(whole("pad", side, 0) for side in value)


def require_pooling(value: object) -> Pooling:
    if not isinstance(value, Pooling):
        raise invalid("pooling", value, 'a Pooling, such as Pooling("max", kernel=2)')
    return value
