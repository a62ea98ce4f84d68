"""`VolumeOptions`: what a job on an image or a volume may ask for, besides its pooling."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from poolq_shared.arrays.units import length_named
from poolq_shared.checks import flag, is_sequence, positive, whole_number, word
from poolq_shared.errors import ParameterMismatch, invalid
from poolq_shared.limits import MAX_LEVELS, MAX_RANK

# The lowest level of each, its default, and its highest.
CODECS = {
    "zstd": (-7, 3, 22),
    "blosc-zstd": (0, 5, 9),
    "blosc-lz4": (0, 5, 9),
    "gzip": (0, 5, 9),
    "none": (0, 0, 0),
}
OME_VERSIONS = ("0.4", "0.5")
_ENCODING = ("chunks", "shards", "codec", "ome_version")


class Compression(NamedTuple):
    name: str
    level: int


@dataclass(frozen=True, kw_only=True, repr=False)
class VolumeOptions:
    """How a volume is read, shrunk and stored. Each field is a flag, which docs/volumes.md gives.

    >>> VolumeOptions(voxel_size=(2, 0.5, 0.5), unit="um", codec="zstd")
    VolumeOptions(voxel_size=(2.0, 0.5, 0.5), unit='micrometer', codec='zstd:3')
    """

    as_volume: bool = False
    voxel_size: float | Sequence[float] | None = None
    unit: str | None = None
    factors: Sequence[int | Sequence[int]] | None = None
    in_place: bool = False
    chunks: int | Sequence[int] | None = None
    shards: int | Sequence[int] | None = None
    codec: str | None = None
    ome_version: str | None = None

    def __post_init__(self) -> None:
        checks: dict[str, Callable[[Any], object]] = {
            "voxel_size": _voxel_size,
            "unit": _unit,
            "factors": _factors,
            "chunks": lambda value: _shape("chunks", value, MAX_RANK),
            "shards": lambda value: _shape("shards", value, MAX_RANK),
            "codec": _codec,
            "ome_version": lambda value: word("ome_version", str(value), OME_VERSIONS),
        }
        for name, value in vars(self).items():
            if name not in checks:
                object.__setattr__(self, name, flag(name, value))
            elif value is not None:
                object.__setattr__(self, name, checks[name](value))
        if self.shards and self.ome_version == "0.4":
            raise ParameterMismatch("OME-Zarr 0.4 has no shards; leave out one of the two")
        if self.in_place and (others := self.encoding + ["as_volume"] * self.as_volume):
            raise ParameterMismatch(
                f"in_place keeps an OME-Zarr's own version and encoding; leave out {others[0]}"
            )

    @property
    def encoding(self) -> list[str]:
        """The names of the fields that are set, of those that say how the output is stored."""
        return [name for name in _ENCODING if getattr(self, name)]

    @property
    def compression(self) -> Compression | None:
        name, _, level = (self.codec or "").partition(":")
        return Compression(name, int(level or 0)) if name else None

    def __repr__(self) -> str:
        return f"VolumeOptions({', '.join(f'{k}={v!r}' for k, v in vars(self).items() if v)})"


def _listed(field: str, value: Any, most: int) -> list[Any]:
    values = list(value) if is_sequence(value) else [value]
    if not 1 <= len(values) <= most:
        raise invalid(field, value, f"1 to {most} numbers")
    return values


def _shape(field: str, value: Any, most: int) -> tuple[int, ...]:
    return tuple(whole_number(field, each, 1) for each in _listed(field, value, most))


def _voxel_size(value: Any) -> tuple[float, ...]:
    return tuple(positive("voxel_size", each) for each in _listed("voxel_size", value, 3))


def _unit(value: Any) -> str:
    if not isinstance(value, str) or not (name := length_named(value)):
        raise invalid("unit", value, "a unit of length, such as um, nm or millimeter")
    return name


def _factors(value: Any) -> tuple[int | tuple[int, ...], ...]:
    if not is_sequence(value) or not 1 <= len(value) <= MAX_LEVELS:
        raise invalid("factors", value, "a kernel for each level, such as [(1, 2, 2), (2, 2, 2)]")
    return tuple(
        _shape("factors", each, 3) if is_sequence(each) else whole_number("factors", each, 1)
        for each in value
    )


def _codec(value: Any) -> str:
    name, colon, level = value.partition(":") if isinstance(value, str) else (value, "", "")
    lowest, default, highest = CODECS[name := word("codec", name, CODECS)]
    if name == "none" and not colon:
        return name
    if colon and not (re.fullmatch(r"-?[0-9]{1,3}", level) and lowest <= int(level) <= highest):
        raise invalid("codec", value, f"{name}, with a level from {lowest} to {highest}")
    return "none" if name == "none" else f"{name}:{int(level or default)}"


NO_OPTIONS = VolumeOptions()
