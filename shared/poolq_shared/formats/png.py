"""PNG pictures, through Pillow, or through imagecodecs where Pillow would narrow 16-bit colour."""

import io
import math
import re
import struct
import zlib
from collections.abc import Collection, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from msgspec.structs import replace
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngImageFile, PngInfo, putchunk

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.errors import Unsupported, missing_extra
from poolq_shared.formats import picture, raw
from poolq_shared.formats.interface import DEFLATE_RATIO, ReadOptions, Source, require_bytes
from poolq_shared.formats.metadata import Kind, Metadata, as_json
from poolq_shared.formats.missing import marker_for
from poolq_shared.formats.note import in_texts
from poolq_shared.formats.views import upright

_KINDS = (("bool", 1), *((dtype, n) for dtype in ("uint8", "uint16") for n in (1, 2, 3, 4)))
_LONGEST_SIDE = 2**31 - 1
_HEADER_BYTES = 33  # The signature and the first chunk.
_USUAL_GAMMA = 1 / 2.2
_USUAL_PRIMARIES = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_PILLOWS_OWN = (
    "aspect",
    "bbox",
    "chromaticity",
    "dpi",
    "exif",
    "gamma",
    "icc_profile",
    "interlace",
    "srgb",
    "transparency",
)
_KEYWORD = re.compile(r"[!-~]([ -~]{0,77}[!-~])?")
# These describe the program that wrote the file, or the picture as it was.
_NOT_THE_USERS = re.compile(r"Software$|XML:|Raw profile|date:|exif:|Thumb::")
# Where the header has its bits for a sample, and then its colour type.
_DEPTH_OFFSET = 24
_CHANNELS_BY_COLOUR_TYPE = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}


def open_source(file: BinaryIO, options: ReadOptions) -> Source:
    image = _open(file)
    (exif := Image.Exif()).load(image.info.get("exif", b""))
    source = _as_stored(file, image, options.labels)
    return source if options.is_literal else upright(source, exif.get(ExifTags.Base.Orientation), 0)


def _as_stored(file: BinaryIO, image: PngImageFile, labels: bool) -> Source:
    if image.n_frames > 1:
        raise Unsupported(f"it is an animation of {image.n_frames} frames; save it as a TIFF stack")
    file.seek(_DEPTH_OFFSET)
    depth, colour_type = file.read(2)
    channels, plane = _CHANNELS_BY_COLOUR_TYPE[colour_type], (image.height, image.width)
    stated = image.height * image.width * channels * depth // 8
    require_bytes(stated, raw.size_of(file), DEFLATE_RATIO)
    clear, metadata = image.info.get("transparency"), _metadata_of(image.info)

    if image.mode == "P":
        colours = _colours(image)
        if labels:
            metadata = replace(metadata, palette=colours.tobytes())
            return picture.source(plane, 1, "uint8", lambda: _decode(file), metadata)
        table = np.pad(colours, ((0, 256 - len(colours)), (0, 0)))[:, : 3 if clear is None else 4]
        return picture.source(
            plane, table.shape[1], "uint8", lambda: table[_decode(file)], metadata
        )

    codecs = _codecs() if depth == 16 and channels > 1 else None

    def decode() -> Array:
        if codecs:
            file.seek(0)
            array: Array = codecs.png_decode(file.read())[..., :channels]
        else:
            array = _decode(file)
        if clear is not None:
            return _with_alpha(array.reshape(*plane, channels), clear, depth)
        return array > 0 if depth == 1 else array

    dtype = "uint16" if depth == 16 else "bool" if depth == 1 and clear is None else "uint8"
    return picture.source(plane, channels + (clear is not None), dtype, decode, metadata)


def check(suffix: str, shape: Shape, dtypes: Sequence[DType], metadata: Metadata) -> None:
    picture.check(suffix, shape, dtypes, metadata, _KINDS, _LONGEST_SIDE)
    if dtypes[0].itemsize == 2 and len(shape) == 3 and min(shape) > 1:
        _codecs()


def keeps(dtype: DType, shape: Shape, metadata: Metadata) -> Collection[Kind]:
    attributes = metadata.all_attributes
    stated = {
        Kind.SIZE: _density_of(metadata, len(shape)),
        Kind.NODATA: dtype.kind == "u" and not metadata.alpha,
        Kind.ATTRIBUTES: _texts_of(metadata).keys() >= attributes.keys(),
    }
    kept = {kind for kind, is_kept in stated.items() if is_kept}
    return kept | picture.kept_by_both(dtype, metadata) | {Kind.ALPHA, Kind.PROFILE}


def write(
    path: Path, suffix: str, arrays: Sequence[Array], metadata: Metadata, options: VolumeOptions
) -> None:
    array = picture.pixels_of(arrays[0], metadata)
    palette = picture.palette_of(array.dtype, metadata) if array.ndim == 2 else b""
    clear = marker_for(metadata.nodata, array.dtype)
    chunks, encoded = _chunks_of(metadata, arrays[0].ndim), io.BytesIO()
    if clear is not None and not palette and array.shape[2:] in ((), (3,)):
        chunks.append((b"tRNS", int(clear).to_bytes(2) * math.prod(array.shape[2:])))
    if array.itemsize == 2 and array.ndim == 3:
        encoded.write(_codecs().png_encode(np.ascontiguousarray(array, np.uint16)))
    elif palette:
        _save_with_palette(encoded, array, palette, clear)
    else:
        Image.fromarray(array).save(encoded, "PNG")
    with path.open("wb") as file:
        file.write(encoded.getbuffer()[:_HEADER_BYTES])
        for chunk in chunks:
            putchunk(file, *chunk)
        file.write(encoded.getbuffer()[_HEADER_BYTES:])


def _save_with_palette(file: BinaryIO, array: Array, palette: bytes, clear: float | None) -> None:
    # Pillow keeps only as many bits as the palette's length needs.
    length = min(max(len(palette) // 4, int(array.max()) + 1), 256)
    colours = np.frombuffer((palette + b"\0\0\0\xff" * 256)[: 4 * length], np.uint8).reshape(-1, 4)
    alphas = np.where(np.arange(length) == clear, 0, colours[:, 3]).astype(np.uint8)
    (image := Image.fromarray(array)).putpalette(colours[:, :3].tobytes())
    image.save(file, "PNG", **({"transparency": alphas.tobytes()} if alphas.min() < 255 else {}))


def _metadata_of(found: dict[Any, Any]) -> Metadata:
    info = {name: value for name, value in found.items() if not isinstance(value, str)}
    aspect, gamma = info.get("aspect"), 0.0 if "srgb" in info else info.get("gamma", 0.0)
    is_usual = abs((gamma or _USUAL_GAMMA) - _USUAL_GAMMA) < 1e-4
    primaries = tuple(info.get("chromaticity", ()))
    texts = {k: str(v) for k, v in found.items() if k not in info and not _NOT_THE_USERS.match(k)}
    return Metadata(
        scales=picture.scales_of(info.get("dpi"))
        or picture.scales_of(aspect and len(set(aspect)) > 1 and aspect, ""),
        icc=info.get("icc_profile") or b"",
        gamma=0.0 if is_usual else gamma,
        primaries=() if "srgb" in info or primaries == _USUAL_PRIMARIES else primaries,
        attributes=as_json(texts),
    )


def _chunks_of(metadata: Metadata, rank: int) -> list[tuple[bytes, bytes]]:
    """Those that say what the pixels mean, which imagecodecs cannot write."""
    info = PngInfo()
    for name, text in _texts_of(metadata).items():
        info.add_text(name, text)
    if density := _density_of(metadata, rank):
        info.add(b"pHYs", struct.pack(">IIB", *density, 1))
    if metadata.icc:
        info.add(b"iCCP", b"ICC profile\0\0" + zlib.compress(metadata.icc))
    for chunk, numbers in (b"gAMA", [metadata.gamma]), (b"cHRM", metadata.primaries):
        if any(numbers):
            info.add(chunk, b"".join(round(each * 100_000).to_bytes(4) for each in numbers))
    return [(name, data) for name, data, _ in info.chunks]


def _density_of(metadata: Metadata, rank: int) -> tuple[int, int] | None:
    return picture.density_of(metadata, rank, "meter", _LONGEST_SIDE)


def _texts_of(metadata: Metadata) -> dict[str, str]:
    """Pillow would take a text with one of its own names for the chunk that it stands for."""
    titled = ({"Title": metadata.name} if metadata.name else {}) | metadata.all_attributes
    return {
        name: text
        for name, text in in_texts(titled).items()
        if _KEYWORD.fullmatch(name) and name not in _PILLOWS_OWN
    }


def _open(file: BinaryIO) -> PngImageFile:
    """`Image.open` would refuse any large picture, and not only one that its file cannot hold."""
    file.seek(0)
    return PngImageFile(file)


def _decode(file: BinaryIO) -> Array:
    _open(file).verify()  # Decoding alone compares no checksum.
    array = np.asarray(_open(file))
    # Pillow stores true as 255, which is no valid bool.
    return array.view(np.uint8) if array.dtype.kind == "b" else array


def _colours(image: PngImageFile) -> Array:
    """RGBA for each of the palette's numbers."""
    rgb = np.frombuffer(bytes(image.palette.palette if image.palette else b""), np.uint8)
    colours = np.pad(rgb.reshape(-1, 3), ((0, 0), (0, 1)), constant_values=255)
    clear = image.info.get("transparency", b"")
    alphas = b"\xff" * clear + b"\0" if isinstance(clear, int) else clear
    colours[: len(alphas), 3] = list(alphas[: len(colours)])
    return colours


def _with_alpha(array: Array, clear: Any, depth: int) -> Array:
    """Spells out the transparency of a picture in which one colour stands for it."""
    if depth < 8 and clear < 2**depth:  # Pillow stretches such samples to 0..255.
        clear *= 255 // (2**depth - 1)
    is_opaque = (array != np.asarray(clear)).any(axis=-1, keepdims=True)
    return np.concatenate([array, is_opaque * array.dtype.type(np.iinfo(array.dtype).max)], axis=-1)


def _codecs() -> Any:
    try:
        return import_module("imagecodecs")
    except ModuleNotFoundError as error:
        raise missing_extra("16-bit colour PNG files", error.name) from error
