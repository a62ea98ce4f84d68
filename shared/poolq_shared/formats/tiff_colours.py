"""TIFF's colour models. Each is read as grey with zero for black, or as RGB, and written so."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from poolq_shared.arrays.boxes import Box, Shape
from poolq_shared.arrays.dtypes import Array, DType, native
from poolq_shared.formats import display, tiff_tables, views
from poolq_shared.formats.interface import ReadOptions, Source
from poolq_shared.formats.metadata import Json, Metadata
from poolq_shared.formats.missing import marker_for

_ALPHAS = {EXTRASAMPLE.UNASSALPHA: "straight", EXTRASAMPLE.ASSOCALPHA: "premultiplied"}
_JPEGS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_COEFFICIENTS, _REFERENCE, _INK_SET = 529, 532, 332


def as_seen(source: Source, axes: str, series: Any, options: ReadOptions) -> Source:
    page, tiff = series.keyframe, series.parent
    model, dtype, samples = page.photometric, native(source.dtype), page.samplesperpixel
    if page.colormap is not None and samples == 1:
        return tiff_tables.with_table(source, series, options)
    if options.is_literal:
        return source
    axis = next(
        (at for at in map(axes.find, "SC") if at >= 0 and source.shape[at] == samples), None
    )
    if samples > 1 and axis is not None:
        source = _with_samples(source, axis, page)
    if model == PHOTOMETRIC.MINISWHITE:
        # ImageJ stores an inverting table so, and tifffile every array of bool.
        if (dtype.kind == "u" and not tiff.is_imagej) or (dtype.kind == "b" and not page.is_shaped):
            source = _inverted(source, axis, page.bitspersample)
        elif samples == 1:
            source = tiff_tables.shown_as(source, display.INVERTED)
    is_grey = model in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK) and not source.metadata.geo
    if is_grey and page.bitspersample in (2, 4) and not options.labels:  # As PNG's are.
        stretch, narrow = np.uint8(255 // (2**page.bitspersample - 1)), source
        nodata = source.metadata.nodata and source.metadata.nodata * int(stretch)
        source = views.viewed(source, lambda box: narrow.read(box) * stretch, nodata=nodata)
    return source


def with_mask(source: Source, axes: str, mask: Source) -> Source:
    """A page that says which pixels are there. It becomes the marker, or else an alpha channel."""
    y, dtype, metadata = axes.index("Y"), native(source.dtype), source.metadata
    nodata = np.nan if metadata.nodata is None and dtype.kind == "f" else metadata.nodata

    def kept(box: Box) -> Array:
        found: Array = mask.read(box[y : y + 2]) != 0
        return found.reshape(*found.shape, *[1] * (len(box) - y - 2))

    if nodata is not None:
        marker = dtype.type(nodata)
        return views.viewed(
            source, lambda box: np.where(kept(box), source.read(box), marker), nodata=nodata
        )
    if metadata.alpha or dtype.kind == "b":
        return source
    plain = views.with_sample_axis(source) if metadata.colour_axis is None else source
    axis = plain.metadata.colour_axis or 0

    def read(box: Box) -> Array:
        x = plain.read((*box[:axis], (0, plain.shape[axis]), *box[axis + 1 :]))
        alpha = np.broadcast_to(kept(box), x.take([0], axis).shape) * dtype.type(
            np.iinfo(dtype).max
        )
        return np.concatenate([x, alpha], axis).take(range(*box[axis]), axis)

    wider = views.by_pixel(plain, axis, plain.shape[axis] + 1, dtype, lambda pixels: pixels)
    return views.viewed(wider, read, alpha="straight", channels=())


def fields_of(axes: str, shape: Shape, dtype: DType, metadata: Metadata, kind: str) -> Json:
    """The arguments of `TiffWriter.write`."""
    if "S" in axes and axes.endswith(("YXS", "SYX")):
        samples = shape[axes.index("S")]
        is_rgb = (
            samples >= 3
            if metadata.colours == "rgb"
            else samples in (3, 4) and not metadata.colours
        )
        extras = [EXTRASAMPLE.UNSPECIFIED] * (samples - (3 if is_rgb else 1))
        alpha = metadata.alpha or ("straight" if is_rgb and not metadata.colours else "")
        extras[-1:] = [
            code for code, name in _ALPHAS.items() if name == alpha and extras
        ] or extras[-1:]
        return {
            "photometric": "rgb" if is_rgb else "minisblack",
            "planarconfig": "contig" if axes.endswith("S") else "separate",
            "extrasamples": extras or None,
        }
    if metadata.palette and dtype.name in ("uint8", "uint16"):
        rgb, length = (
            np.frombuffer(metadata.palette, np.uint8).reshape(-1, 4)[:, :3],
            256**dtype.itemsize,
        )
    elif (
        len(metadata.channels) == 1
        and display.is_coloured(metadata.channels[0])
        and (dtype == np.uint8 or (kind == "imagej" and dtype.kind != "i"))
    ):
        rgb, length = display.table_of(metadata.channels[0]), 256
    else:
        is_inverted = dtype.kind != "u" and display.is_inverted(metadata)
        return {"photometric": "miniswhite" if is_inverted else "minisblack"}
    colormap = np.pad(
        rgb[:length].astype(np.uint16) * 257, ((0, max(length - len(rgb), 0)), (0, 0))
    ).T
    is_table = kind == "imagej" and dtype != np.uint8
    return {"photometric": "minisblack" if is_table else "palette", "colormap": colormap}


def _with_samples(source: Source, axis: int, page: Any) -> Source:
    model, dtype, count = page.photometric, native(source.dtype), page.samplesperpixel
    alpha = _ALPHAS.get(page.extrasamples[-1], "") if page.extrasamples else ""
    is_planar = axis < len(source.shape) - 1
    # tifffile takes any axis of 4 for RGBA unless it is told otherwise, as in a stack of 4 slices.
    if page.is_shaped and (dtype.kind != "u" or (is_planar and dtype != np.uint8)):
        alpha = ""
    is_cmyk = model == PHOTOMETRIC.SEPARATED and page.tags.valueof(_INK_SET, 1) == 1 and count >= 4
    is_decoded = page.compression in _JPEGS and not is_planar
    is_rgb = model == PHOTOMETRIC.RGB or (model == PHOTOMETRIC.YCBCR and is_decoded)
    models: dict[int, Callable[[Array, Any], Array]] = {
        PHOTOMETRIC.YCBCR: _from_ycbcr,
        PHOTOMETRIC.CIELAB: _from_lab,
        PHOTOMETRIC.ICCLAB: _from_lab,
    }
    is_palette = model == PHOTOMETRIC.PALETTE and page.colormap is not None
    convert = _from_cmyk if is_cmyk else _from_palette if is_palette else models.get(model)
    used = 4 if is_cmyk else 1 if is_palette else 3
    metadata = source.metadata
    if convert and not is_rgb and count >= used and dtype.name in ("uint8", "uint16"):

        def to_rgb(pixels: Array) -> Array:
            rgb = (
                np.clip(convert(pixels[..., :used].astype(dtype), page), 0, 1) * np.iinfo(dtype).max
            )
            return np.concatenate([rgb.round().astype(dtype), pixels[..., used:]], axis=-1)

        source, is_rgb = views.by_pixel(source, axis, count - used + 3, dtype, to_rgb), True
        icc = metadata.icc if model == PHOTOMETRIC.YCBCR else b""
        metadata = replace(source.metadata, nodata=None, icc=icc, channels=())
    if not _ALPHAS.keys().isdisjoint(page.extrasamples[:-1]):
        metadata = replace(metadata, dropped=("alpha, which is not its last band",))
    colours = "rgb" if is_rgb else "bands"
    return source._replace(metadata=replace(metadata, colours=colours, alpha=alpha))


def _from_palette(numbers: Array, page: Any) -> Array:
    colours = tiff_tables.colours_of(page.colormap)
    return np.asarray(colours[numbers[..., 0]] / np.float32(np.iinfo(colours.dtype).max))


def _from_cmyk(inks: Array, page: Any) -> Array:
    left = 1 - inks / np.float32(np.iinfo(inks.dtype).max)
    return np.asarray(left[..., :3] * left[..., 3:])


def _from_ycbcr(pixels: Array, page: Any) -> Array:
    def fractions(tag: int, usual: tuple[float, ...]) -> Array:
        found = page.tags.valueof(tag)
        return np.divide(found[::2], found[1::2]) if found else np.array(usual)

    most = np.iinfo(pixels.dtype).max
    red, green, blue = fractions(_COEFFICIENTS, (0.299, 0.587, 0.114))
    ends = fractions(_REFERENCE, (0, most, (most + 1) / 2, most, (most + 1) / 2, most))
    ranges = np.array([1, most // 2 / most, most // 2 / most]) / (ends[1::2] - ends[::2])
    luma, cb, cr = np.moveaxis((pixels - ends[::2].astype("f4")) * ranges.astype("f4"), -1, 0)
    r, b = cr * (2 - 2 * red) + luma, cb * (2 - 2 * blue) + luma
    return np.stack([r, (luma - blue * b - red * r) / green, b], axis=-1)


def _from_lab(pixels: Array, page: Any) -> Array:
    """At 8 bits, through Pillow, whose a and b are signed as CIELab's are."""
    lab = (pixels >> 8 * (pixels.itemsize - 1)).astype(np.uint8, order="C")
    lab[..., 1:] ^= 128 * (page.photometric == PHOTOMETRIC.ICCLAB)
    image = Image.frombytes("LAB", (lab.size // 3, 1), lab.tobytes())
    return np.array(image.convert("RGB"), np.float32).reshape(lab.shape) / 255


def _inverted(source: Source, axis: int | None, bits: int) -> Source:
    dtype, nodata = native(source.dtype), source.metadata.nodata
    most = dtype.type(2**bits - 1)
    if axis is None or source.shape[axis] == 1:
        nodata = None if nodata is None else marker_for(int(most) - nodata, dtype)
        return views.viewed(source, lambda box: source.read(box) ^ most, nodata=nodata)
    first = np.where(np.arange(source.shape[axis]) == 0, most, dtype.type(0))
    return views.by_pixel(source, axis, source.shape[axis], dtype, lambda pixels: pixels ^ first)
