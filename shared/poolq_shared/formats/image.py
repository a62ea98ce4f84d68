"""PNG and JPEG pictures, through Pillow."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from poolq_shared.dtypes import DTYPES, Array, DType
from poolq_shared.errors import Unsupported
from poolq_shared.formats.interface import Source

# Pillow's modes, with the dtype and the channels of each; 0 stands for no channel axis.
_MODES = {
    "1": ("bool", 0),
    "L": ("uint8", 0),
    "I;16": ("uint16", 0),
    "LA": ("uint8", 2),
    "RGB": ("uint8", 3),
    "RGBA": ("uint8", 4),
}
_JPEG_MODES = (_MODES["L"], _MODES["RGB"])
_JPEG_QUALITY = 95
# The EXIF orientations that swap height and width.
_SIDEWAYS = (5, 6, 7, 8)


def open_source(file: BinaryIO, key: str | None) -> Source:
    image = Image.open(file, formats=["PNG", "JPEG"])
    if image.format == "PNG" and image.mode != "I;16" and ";16" in str(image.tile[0].args):
        raise Unsupported("a 16-bit colour PNG would be narrowed to 8 bits; save it as .npy")
    mode = image.mode if image.mode in _MODES else "RGBA" if image.has_transparency_data else "RGB"
    dtype, channels = _MODES[mode]
    width, height = image.size
    upright = (
        image.format == "PNG" or image.getexif().get(ExifTags.Base.Orientation) not in _SIDEWAYS
    )
    plane = (height, width) if upright else (width, height)

    def read() -> Array:
        shown = image if image.format == "PNG" else ImageOps.exif_transpose(image)
        array = np.asarray(shown if shown.mode == mode else shown.convert(mode))
        # Pillow stores true as 255, which is no valid bool.
        return array.view(np.uint8) > 0 if mode == "1" else array

    if channels:
        return Source((*plane, channels), DTYPES[dtype], "HWC", read)
    return Source(plane, DTYPES[dtype], "HW", read)


def check(suffix: str, shape: tuple[int, ...], dtypes: Sequence[DType], layout: str | None) -> None:
    channels_last = len(shape) == 3 and (layout is None or layout[2] == "C")
    channels = shape[2] if channels_last and shape[2] > 1 else 0
    modes = _MODES.values() if suffix == ".png" else _JPEG_MODES
    is_picture = (len(shape) == 2 or channels_last) and 0 not in shape
    if len(dtypes) > 1 or not is_picture or (dtypes[0].name, channels) not in modes:
        raise Unsupported(
            f"a {suffix} file cannot hold {' and '.join(map(str, dtypes))} of shape {shape}"
            f"{f' in layout {layout}' if layout else ''}; "
            f"write it to {'.npz' if len(dtypes) > 1 else '.npy'}"
        )


def write(file: BinaryIO, suffix: str, arrays: Sequence[Array]) -> None:
    (array,) = arrays
    image = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    if suffix == ".png":
        image.save(file, "PNG")
    else:
        image.save(file, "JPEG", quality=_JPEG_QUALITY)
