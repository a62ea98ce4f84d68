"""Converts an input to RGB, in NumPy or CuPy alike."""

from types import ModuleType
from typing import Any

from poolq_shared.pooling.layout import FRAMES

# BT.601 at limited range, in fixed point so that every device gives the same bytes.
_BITS = 16
_RED, _BLUE = 0.299, 0.114
_GREEN = 1 - _RED - _BLUE
_LUMA = round(255 / 219 * 2**_BITS)
_CHROMA = 255 / 112 * 2**_BITS
_FROM_U_AND_V = (
    (0, round(_CHROMA * (1 - _RED))),
    (round(-_CHROMA * (1 - _BLUE) * _BLUE / _GREEN), round(-_CHROMA * (1 - _RED) * _RED / _GREEN)),
    (round(_CHROMA * (1 - _BLUE)), 0),
)


def as_rgb(xp: ModuleType, x: Any, color: str, channel_axis: int) -> Any:
    if color in FRAMES:
        return _from_frames(xp, x, color)
    channels = slice(2, None, -1) if color.startswith("BGR") else slice(3)
    return x[(..., channels, *[slice(None)] * (-1 - channel_axis))]


def _from_frames(xp: ModuleType, frames: Any, color: str) -> Any:
    *batch, rows, width = frames.shape
    height = rows // 3 * 2
    luma = frames[..., :height, :].reshape(-1, height // 2, 2, width // 2, 2).astype(xp.int32)
    luma = (xp.maximum(luma, 16) - 16) * _LUMA + 2 ** (_BITS - 1)
    chroma = frames[..., height:, :].astype(xp.int32) - 128
    if color == "NV12":
        u, v = chroma.reshape(-1, height // 2, 1, width // 2, 1, 2).transpose(5, 0, 1, 2, 3, 4)
    else:
        u, v = chroma.reshape(-1, 2, height // 2, 1, width // 2, 1).swapaxes(0, 1)
    rgb = xp.empty((*luma.shape, 3), xp.uint8)
    for channel, (from_u, from_v) in enumerate(_FROM_U_AND_V):
        rgb[..., channel] = xp.clip((luma + (u * from_u + v * from_v)) >> _BITS, 0, 255)
    return rgb.reshape(*batch, height, width, 3)
