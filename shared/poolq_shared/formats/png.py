"""PNG pictures, through Pillow, or through imagecodecs where Pillow would narrow 16-bit colour."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.errors import Unsupported, missing_extra
from poolq_shared.formats import picture, raw
from poolq_shared.formats.interface import DEFLATE_RATIO, ReadOptions, Source, require_bytes
from poolq_shared.formats.metadata import Metadata

_KINDS = (("bool", 1), *((dtype, n) for dtype in ("uint8", "uint16") for n in (1, 2, 3, 4)))
_LONGEST_SIDE = 2**31 - 1
# Where the header has its bits for a sample, and then its colour type.
_DEPTH_OFFSET = 24
_CHANNELS_BY_COLOUR_TYPE = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}


def open_source(file: BinaryIO, options: ReadOptions) -> Source:
    image = _open(file)
    if image.n_frames > 1:
        raise Unsupported(f"it is an animation of {image.n_frames} frames; save it as a TIFF stack")
    file.seek(_DEPTH_OFFSET)
    depth, colour_type = file.read(2)
    channels, plane = _CHANNELS_BY_COLOUR_TYPE[colour_type], (image.height, image.width)
    stated = image.height * image.width * channels * depth // 8
    require_bytes(stated, raw.size_of(file), DEFLATE_RATIO)
    clear = image.info.get("transparency")

    if image.mode == "P":
        colours = _colours(image)
        if options.labels:
            return picture.source(plane, 1, "uint8", lambda: _decode(file), colours.tobytes())
        table = np.pad(colours, ((0, 256 - len(colours)), (0, 0)))[:, : 3 if clear is None else 4]
        return picture.source(plane, table.shape[1], "uint8", lambda: table[_decode(file)])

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
    return picture.source(plane, channels + (clear is not None), dtype, decode)


def check(suffix: str, shape: Shape, dtypes: Sequence[DType], metadata: Metadata) -> None:
    picture.check(suffix, shape, dtypes, metadata.layout, _KINDS, _LONGEST_SIDE)
    if dtypes[0].itemsize == 2 and shape[2:] > (1,):
        _codecs()


def write(
    path: Path, suffix: str, arrays: Sequence[Array], metadata: Metadata, options: VolumeOptions
) -> None:
    array = picture.without_lone_channel(arrays[0])
    if array.itemsize == 2 and array.ndim == 3:
        path.write_bytes(_codecs().png_encode(np.ascontiguousarray(array, np.uint16)))
        return
    image, extras = Image.fromarray(array), {}
    if metadata.palette and image.mode == "L":
        # Pillow keeps only as many bits as the palette's length needs.
        length = min(max(len(metadata.palette) // 4, int(array.max()) + 1), 256)
        colours = np.frombuffer((metadata.palette + b"\0\0\0\xff" * 256)[: 4 * length], np.uint8)
        image.putpalette(colours.reshape(-1, 4)[:, :3].tobytes())
        if colours[3::4].min() < 255:
            extras["transparency"] = colours[3::4].tobytes()
    image.save(path, "PNG", **extras)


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
