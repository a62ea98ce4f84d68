"""JPEG pictures, through Pillow. They are read the way up that their EXIF data says."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.formats import picture, raw
from poolq_shared.formats.interface import ReadOptions, Source, require_bytes
from poolq_shared.formats.metadata import Metadata

_KINDS = (("uint8", 1), ("uint8", 3))
_LONGEST_SIDE = 65_500  # libjpeg's limit.
_QUALITY = 95
# The EXIF orientations that swap height and width.
_SIDEWAYS = (5, 6, 7, 8)
# Each block of 64 pixels takes at least a bit.
_PIXELS_PER_BYTE = 512


def open_source(file: BinaryIO, options: ReadOptions) -> Source:
    # `Image.open` would refuse any large picture, where this refuses only an impossible one.
    image = JpegImageFile(file)
    width, height = image.size
    channels = 1 if image.mode == "L" else 3
    require_bytes(width * height * channels, raw.size_of(file), _PIXELS_PER_BYTE * channels)
    sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS

    def decode() -> Array:
        file.seek(0)
        fresh = JpegImageFile(file)  # Its pixels go when this returns, so they are not held twice.
        ImageOps.exif_transpose(fresh, in_place=True)
        return np.asarray(fresh if fresh.mode in ("L", "RGB") else fresh.convert("RGB"))

    plane = (width, height) if sideways else (height, width)
    return picture.source(plane, channels, "uint8", decode)


def check(suffix: str, shape: Shape, dtypes: Sequence[DType], metadata: Metadata) -> None:
    picture.check(suffix, shape, dtypes, metadata.layout, _KINDS, _LONGEST_SIDE)


def write(
    path: Path, suffix: str, arrays: Sequence[Array], metadata: Metadata, options: VolumeOptions
) -> None:
    image = Image.fromarray(picture.without_lone_channel(arrays[0]))
    if metadata.palette and image.mode == "L":
        # JPEG has no palette, and its losses would turn one label's number into another's.
        image.putpalette(metadata.palette, "RGBA")
        image = image.convert("RGBA").convert("RGB")
    image.save(path, "JPEG", quality=_QUALITY)
