"""Reads a box of a TIFF series by decoding only the strips or tiles that it touches."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import imagecodecs
import numpy as np

from poolq_shared.arrays.boxes import Box, Shape, cells, count, overlap, shape_of, slices
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import NetworkNotRead
from poolq_shared.formats import raw
from poolq_shared.formats.interface import Source, decoded_whole, require_bytes
from poolq_shared.formats.metadata import NO_METADATA
from poolq_shared.formats.missing import marker_for
from poolq_shared.storage.remote import prefetch

# Far beyond what a blank image reaches with the best of TIFF's compressions.
_MAX_RATIO = 2**18
_LERC = 34887


def open_series(file: BinaryIO, series: Any) -> Source:
    shape, dtype, first = tuple(series.shape), series.dtype, series.keyframe
    size, stated = raw.size_of(file), math.prod(shape) * dtype.itemsize
    stored = dtype.newbyteorder(series.parent.byteorder)
    if series.transform is None and (offset := series.dataoffset) is not None:
        require_bytes(stated, size - offset)
        return Source(shape, stored, partial(raw.read_box, file, offset, shape, stored))

    require_bytes(stated, size, 8 if first.compression == 1 and first.is_contiguous else _MAX_RATIO)
    if series.transform is None and len(series) * first.size < math.prod(shape):
        raise NetworkNotRead(
            f"the file is truncated: {len(series)} pages do not fill shape {shape}"
        )
    for page in (first, series[len(series) - 1]):
        _require_segments(page, size)
    split, homes = _match(shape, first.shaped)
    if series.transform or homes is None or math.prod(shape[:split]) != len(series):
        for page in series:
            _require_segments(page, size)
        return decoded_whole(shape, dtype, series.asarray, NO_METADATA)

    def read(box: Box) -> Array:
        inner = tuple((0, 1) if home is None else box[home] for home in homes)
        out = np.empty(shape_of(box[:split] + inner), dtype)
        pages = {}
        for place in np.ndindex(out.shape[:split]) if out.size else ():
            number = 0
            for index, (start, _), length in zip(place, box, shape, strict=False):
                number = number * length + start + index
            pages[place] = series[number]
            _require_segments(pages[place], size)
        prefetch(file, (each for page in pages.values() for each in _ranges(page, inner)))
        for place, page in pages.items():
            if first.is_final and page.is_contiguous:
                out[place] = raw.read_box(file, page.dataoffsets[0], first.shaped, stored, inner)
            else:
                _decode(file, page, inner, out[place])
        return out.reshape(shape_of(box))

    chunks = [1] * len(shape)
    for home, step in zip(homes, _segment_shape(first), strict=True):
        if home is not None:
            chunks[home] = min(step, shape[home])
    return Source(shape, dtype, read, chunks=None if first.is_final else tuple(chunks))


def _match(shape: Shape, page_shape: Shape) -> tuple[int, list[int | None] | None]:
    """How many of the series' axes count pages, and which is each of a page's five axes.

    Those are planes of samples, depth, height, width and interleaved samples. One of length 1 is
    matched with None. There is no match at all if the series has reshaped its pages.
    """
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    homes: list[int | None] = []
    for size in reversed(page_shape):
        if size != 1 and (not axes or shape[axes[-1]] != size):
            return 0, None
        homes.insert(0, None if size == 1 else axes.pop())
    return (axes[-1] + 1 if axes else 0), homes


def _segment_shape(page: Any) -> Shape:
    *_, height, width, samples = page.shaped
    if page.is_tiled:
        return 1, page.tiledepth, page.tilelength, page.tilewidth, samples
    return 1, 1, min(page.rowsperstrip, height) or height, width, samples


def _require_segments(page: Any, size: int) -> None:
    if page is None:
        raise NetworkNotRead(
            "it lacks some of the pages that it lists: they lie in other files, which poolq does "
            "not open, or it is truncated; save the image as one file"
        )
    needed = count(page.keyframe.shaped, _segment_shape(page.keyframe))
    present = min(len(page.dataoffsets), len(page.databytecounts))
    if present < needed:
        raise NetworkNotRead(
            f"the file is damaged: a page needs {needed:,} strips or tiles, and has {present:,}"
        )
    require_bytes(page.dataoffsets[needed - 1] + page.databytecounts[needed - 1], size)


def _decode(file: BinaryIO, page: Any, box: Box, out: Array) -> None:
    first = page.keyframe
    blank = marker_for(first.tags.valueof("GDAL_NODATA"), out.dtype) or 0
    for number, covered in _segments(first, box):
        shared = overlap(box, covered)
        data = _segment_bytes(file, page, number)
        segment, _, _ = first.decode(
            data, number, jpegtables=page.jpegtables, jpegheader=first.jpegheader
        )
        if segment is not None and first.compression == _LERC and out.dtype.kind == "f":
            segment = _with_nan(segment, data)
        values = blank if segment is None else segment[None][slices(shared, covered)]
        out[slices(shared, box)] = values


def _with_nan(segment: Array, data: Any) -> Array:
    """LERC keeps NaN as a mask, which tifffile does not read."""
    _, valid = imagecodecs.lerc_decode(data, masks=True)
    if valid is None:
        return segment
    return np.where(np.reshape(valid, (*segment.shape[:3], -1)), segment, np.nan)


def _segment_bytes(file: BinaryIO, page: Any, number: int) -> bytes | None:
    """None for a tile that a sparse file leaves out."""
    offset, length = page.dataoffsets[number], page.databytecounts[number]
    if not offset or not length:
        return None
    require_bytes(offset + length, raw.size_of(file))
    file.seek(offset)
    return file.read(length)


def _segments(first: Any, box: Box) -> Iterator[tuple[int, Box]]:
    """The number and the box of each strip or tile that a box of a page touches."""
    steps = _segment_shape(first)
    for place, covered in cells(box, steps):
        number = 0
        for index, size, step in zip(place, first.shaped, steps, strict=True):
            number = number * -(-size // step) + index
        yield number, covered


def _ranges(page: Any, box: Box) -> Iterator[tuple[int, int]]:
    """The bytes that decoding a box of a page reads."""
    first = page.keyframe
    if first.is_final and page.is_contiguous:
        _, _, start, span = raw.bytes_of_box(page.dataoffsets[0], first.shaped, first.dtype, box)
        if span <= 2 * math.prod(shape_of(box)) * first.dtype.itemsize:
            yield start, start + span
        return
    for number, _ in _segments(first, box):
        yield page.dataoffsets[number], page.dataoffsets[number] + page.databytecounts[number]
