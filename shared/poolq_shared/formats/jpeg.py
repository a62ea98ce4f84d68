"""JPEG pictures, through Pillow. They are read the way up that their EXIF data says."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.formats import picture, raw
from poolq_shared.formats.interface import ReadOptions, Source, require_bytes
from poolq_shared.formats.metadata import Kind, Metadata, as_json
from poolq_shared.formats.picture import TEXT_TAGS, texts_of
from poolq_shared.formats.views import upright

_KINDS = (("uint8", 1), ("uint8", 3))
_LONGEST_SIDE = 65_500  # libjpeg's limit.
_QUALITY = 95
_MOST_DPI = 2**16 - 1
_LONGEST_COMMENT = 65_500
# Each block of 64 pixels takes at least a bit.
_PIXELS_PER_BYTE = 512


def open_source(file: BinaryIO, options: ReadOptions) -> Source:
    # `Image.open` would refuse any large picture, where this refuses only an impossible one.
    image = JpegImageFile(file)
    width, height = image.size
    channels = 1 if image.mode == "L" else 3
    require_bytes(width * height * channels, raw.size_of(file), _PIXELS_PER_BYTE * channels)
    exif = image.getexif()

    def decode() -> Array:
        file.seek(0)
        fresh = JpegImageFile(file)  # Its pixels go when this returns, so they are not held twice.
        return np.asarray(fresh if fresh.mode in ("L", "RGB") else fresh.convert("RGB"))

    # Pillow gives 72 dpi to any picture with EXIF data.
    has_size = image.info.get("jfif_unit") or ExifTags.Base.XResolution in exif
    texts = {name: exif.get(tag) for name, tag in TEXT_TAGS.items()}
    texts["Comment"] = image.info.get("comment", b"").decode(errors="replace").strip("\0")
    metadata = Metadata(
        scales=picture.scales_of(has_size and image.info.get("dpi")),
        icc=b"" if image.mode == "CMYK" else image.info.get("icc_profile") or b"",
        attributes=as_json({k: v for k, v in texts.items() if isinstance(v, str) and v.strip()}),
    )
    source = picture.source((height, width), channels, "uint8", decode, metadata)
    return upright(source, exif.get(ExifTags.Base.Orientation), 0)


def check(suffix: str, shape: Shape, dtypes: Sequence[DType], metadata: Metadata) -> None:
    picture.check(suffix, shape, dtypes, metadata, _KINDS, _LONGEST_SIDE)


def keeps(dtype: DType, shape: Shape, metadata: Metadata) -> Collection[Kind]:
    stated = {
        Kind.SIZE: picture.density_of(metadata, len(shape), "inch", _MOST_DPI),
        Kind.PROFILE: not (metadata.gamma or metadata.primaries),
        Kind.ATTRIBUTES: not metadata.name
        and len(texts_of(metadata)) + bool(_comment_of(metadata)) == len(metadata.all_attributes),
    }
    kept = {kind for kind, is_kept in stated.items() if is_kept}
    return kept | picture.kept_by_both(dtype, metadata) - {Kind.PALETTE}


def write(
    path: Path, suffix: str, arrays: Sequence[Array], metadata: Metadata, options: VolumeOptions
) -> None:
    image = Image.fromarray(picture.pixels_of(arrays[0], metadata))
    if image.mode == "L" and (palette := picture.palette_of(arrays[0].dtype, metadata)):
        # JPEG has no palette, and its losses would turn one label's number into another's.
        image.putpalette(palette, "RGBA")
        image = image.convert("RGBA").convert("RGB")
    (exif := Image.Exif()).update(texts_of(metadata))
    dpi = picture.density_of(metadata, arrays[0].ndim, "inch", _MOST_DPI) or (0, 0)
    image.save(
        path,
        "JPEG",
        quality=_QUALITY,
        dpi=dpi,
        icc_profile=metadata.icc,
        exif=exif or b"",
        comment=_comment_of(metadata),
    )


def _comment_of(metadata: Metadata) -> bytes:
    text = metadata.all_attributes.get("Comment")
    encoded = text.encode(errors="replace") if isinstance(text, str) else b""
    return encoded if len(encoded) < _LONGEST_COMMENT else b""
