"""Vectors of 16-bit floats, held as their bits in uint16."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from poolq_worker.engine.cpu.values import Value

TYPES = ("float16", "bfloat16")


def to_float32(bits: Value, dtype: str) -> Value:
    if dtype == "float16" and bits.code.converts_float16:
        return bits.view("float16").to("float32")
    wide = bits.to("uint32")
    if dtype == "bfloat16":
        return (wide << 16).view("float32")
    magnitude = (wide & 0x7FFF) << 13
    rebiased = (magnitude.view("float32") * 2.0**112).view("uint32")
    unsigned = (magnitude < 0x7C00 << 13).where(rebiased, magnitude | 0x7F80_0000)
    return (unsigned | ((wide & 0x8000) << 16)).view("float32")


def from_float32(value: Value, dtype: str) -> Value:
    """Rounds to the nearest, and a tie to even."""
    if dtype == "float16" and value.code.converts_float16:
        return value.to("float16").view("uint16")
    bits = value.view("uint32")
    if dtype == "bfloat16":
        return value.is_nan().where(bits.like(0x7FC0), _round_off(bits, 16)).to("uint16")
    magnitude = bits & 0x7FFF_FFFF
    normal = _round_off(magnitude - (112 << 23), 13).minimum(0x7C00)
    # The last place of 0.5 in float32 is the spacing of float16's subnormals.
    subnormal = (magnitude.view("float32") + 0.5).view("uint32") - 0x3F00_0000
    unsigned = (magnitude < 113 << 23).where(subnormal, normal)
    return value.is_nan().where(bits.like(0x7E00), unsigned | ((bits >> 16) & 0x8000)).to("uint16")


def _round_off(bits: Value, places: int) -> Value:
    return (bits + ((bits >> places) & 1) + ((1 << places - 1) - 1)) >> places
