"""What `color=` makes of an input's shape."""

from typing import NamedTuple

from poolq_shared.arrays.dtypes import DType
from poolq_shared.errors import ParameterMismatch

FRAMES = ("NV12", "I420")


class Converted(NamedTuple):
    shape: tuple[int, ...]
    layout: str | None
    channel_axis: int  # Counted from the end.


def to_rgb(color: str, layout: str | None, shape: tuple[int, ...], dtype: DType) -> Converted:
    """The shape and layout of the input once it is RGB."""
    if color == "RAW":
        return Converted(shape, layout, -1)
    if color in FRAMES:
        return _from_frames(color, layout, shape, dtype)
    layout = layout or {3: "HWC", 4: "NCHW", 5: "NCDHW"}.get(len(shape))
    at = layout.find("C") if layout and len(layout) == len(shape) else -1
    if at < 0 or shape[at] != len(color):
        raise ParameterMismatch(
            f"color {color} needs a layout with an axis C of {len(color)}, "
            f"but layout {layout} and shape {shape} have none"
        )
    return Converted((*shape[:at], 3, *shape[at + 1 :]), layout, at - len(shape))


def _from_frames(color: str, layout: str | None, shape: tuple[int, ...], dtype: DType) -> Converted:
    if dtype != "uint8" or len(shape) < 2 or shape[-2] % 3 or shape[-1] % 2:
        raise ParameterMismatch(
            f"color {color} takes uint8 frames of H*3/2 by W, with H and W even, "
            f"not {dtype} of shape {shape}"
        )
    layout = (layout or {2: "HW", 3: "NHW"}.get(len(shape), "")).removesuffix("C") + "C"
    if not layout.endswith(("HWC", "YXC")):
        raise ParameterMismatch(f"color {color} gives HWC, so layout must end in HWC, as NHWC does")
    return Converted((*shape[:-2], shape[-2] // 3 * 2, shape[-1], 3), layout, -1)
