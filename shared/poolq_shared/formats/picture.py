"""What PNG and JPEG have in common, and share with TIFF."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DTYPES, Array, DType
from poolq_shared.arrays.units import LENGTHS, in_unit
from poolq_shared.errors import Unsupported
from poolq_shared.formats import display
from poolq_shared.formats.interface import Source, decoded_whole
from poolq_shared.formats.metadata import UNNAMED, AxisScale, Kind, Metadata, axis_named

# The attributes that TIFF and EXIF have tags for, by PNG's names for them.
TEXT_TAGS = {"Description": 270, "Author": 315, "Copyright": 33432}
_LONGEST_TEXT = 2**14


def source(
    plane: Shape, channels: int, dtype: str, decode: Callable[[], Array], metadata: Metadata
) -> Source:
    """A picture of one channel has no axis for it."""
    shape, layout = (plane, "HW") if channels == 1 else ((*plane, channels), "HWC")
    metadata = replace(
        metadata,
        layout=layout,
        scales=metadata.scales[: len(shape)],
        colours="rgb" if channels > 2 else "",
        alpha="" if channels % 2 else "straight",
    )
    return decoded_whole(shape, DTYPES[dtype], lambda: decode().reshape(shape), metadata)


def scales_of(density: Any, unit: str = "inch") -> tuple[AxisScale, ...]:
    """Of y, x and the colours. `density` is the pixels in a unit, across and down."""
    if not density or not all(0 < each < math.inf for each in density):
        return ()
    down, across = (1 / float(each) for each in reversed(density))
    sized = axis_named("y", unit=unit, scale=down), axis_named("x", unit=unit, scale=across)
    return *sized, axis_named("c")


def density_of(metadata: Metadata, rank: int, unit: str, most: int) -> tuple[int, int] | None:
    """The pixels in a unit, across and down, if whole numbers up to `most` come near them."""
    scales = metadata.by_letter(rank)
    sizes = [scales.get(letter, AxisScale()) for letter in "XY"]
    if not all(own.unit in LENGTHS and own.scale for own in sizes):
        return None
    exact = [1 / in_unit(abs(own.scale), own.unit, unit) for own in sizes]
    if not all(1 <= each <= most and abs(round(each) / each - 1) < 0.02 for each in exact):
        return None
    return round(exact[0]), round(exact[1])


def texts_of(metadata: Metadata) -> dict[int, str]:
    """By tag. These hold only ASCII."""
    return {
        TEXT_TAGS[name]: text
        for name, text in metadata.all_attributes.items()
        if name in TEXT_TAGS and isinstance(text, str) and text.isascii()
        if "\0" not in text and len(text) < _LONGEST_TEXT
    }


def check(
    suffix: str,
    shape: Shape,
    dtypes: Sequence[DType],
    metadata: Metadata,
    kinds: Collection[tuple[str, int]],
    longest: int,
) -> None:
    """`kinds` are the pairs of a dtype and a number of channels that the format holds."""
    layout, is_planar = metadata.layout, _is_planar(len(shape), metadata)
    channels_last = is_planar or (len(shape) == 3 and (not layout or layout[2] in ("C", UNNAMED)))
    kind = dtypes[0].name, shape[0 if is_planar else 2] if channels_last else 1
    is_picture = (len(shape) == 2 or channels_last) and 0 < min(shape) <= max(shape) <= longest
    if len(dtypes) > 1 or not is_picture or kind not in kinds:
        raise Unsupported(
            f"a {suffix} file cannot hold {' and '.join(map(str, dtypes))} of shape {shape}"
            f"{f' in layout {layout}' if layout else ''}; "
            f"write it to {'.npz' if len(dtypes) > 1 else '.npy'}"
        )


def pixels_of(array: Array, metadata: Metadata) -> Array:
    """With its colours last and not multiplied by alpha, and with no axis for a lone channel."""
    array = np.moveaxis(array, 0, -1) if _is_planar(array.ndim, metadata) else array
    if array.dtype != np.uint8 and display.is_inverted(metadata):  # It can have no palette.
        array = ~array
    if metadata.alpha == "premultiplied":
        most, alpha = np.iinfo(array.dtype).max, array[..., -1:]
        colours = np.minimum((array[..., :-1] * (most / np.maximum(alpha, 1))).round(), most)
        array = np.concatenate([colours.astype(array.dtype), alpha], axis=-1)
    return array[..., 0] if array.shape[2:] == (1,) else array


def palette_of(dtype: DType, metadata: Metadata) -> bytes:
    """RGBA for each value, if a grey picture of this type is to be shown in colours."""
    if dtype != np.uint8:
        return b""
    if len(metadata.channels) == 1 and display.is_coloured(metadata.channels[0]):
        return display.as_palette(display.table_of(metadata.channels[0]))
    return metadata.palette


def kept_by_both(dtype: DType, metadata: Metadata) -> set[Kind]:
    """A lone channel's colour is kept, and its name or its window is not."""
    channels = metadata.channels
    is_shown = dtype == np.uint8 and len(channels) == 1
    is_shown |= display.is_inverted(metadata) or not any(map(display.is_coloured, channels))
    is_whole = is_shown and not any(each.name or each.window for each in channels)
    return {*[Kind.PALETTE] * (dtype == np.uint8), *[Kind.CHANNELS] * is_whole}


def _is_planar(rank: int, metadata: Metadata) -> bool:
    is_pixel = bool(metadata.colours == "rgb" or metadata.alpha)
    return rank == 3 and metadata.colour_axis == 0 and is_pixel
