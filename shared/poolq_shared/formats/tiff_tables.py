"""A TIFF's colour map: a palette of colours, or a table that displays measured values."""

from typing import Any

import numpy as np
from msgspec.structs import replace
from tifffile import PHOTOMETRIC

from poolq_shared.arrays.boxes import Box
from poolq_shared.arrays.dtypes import DTYPES, Array
from poolq_shared.errors import Unsupported
from poolq_shared.formats import display, views
from poolq_shared.formats.interface import ReadOptions, Source
from poolq_shared.formats.metadata import Channel


def with_table(source: Source, series: Any, options: ReadOptions) -> Source:
    page, tiff = series.keyframe, series.parent
    colours = colours_of(page.colormap)
    is_palette = page.photometric == PHOTOMETRIC.PALETTE
    if options.is_literal:
        return (
            _coloured(source, colours[None], None) if is_palette and not options.labels else source
        )
    if not (is_palette or tiff.is_imagej or len(colours) == 2**page.bitspersample):
        return source
    rgb = (colours >> 8 * (colours.itemsize - 1)).astype(np.uint8)
    is_measured = (
        tiff.is_imagej or tiff.is_ome or any(each.colour for each in source.metadata.channels)
    )
    tables = colours[None] if is_measured else _tables_of(series)
    if options.labels and len(tables) > 1:
        raise Unsupported(
            "its pages have different palettes, so their numbers are no labels; use another mode"
        )
    if options.labels:
        return source._replace(metadata=replace(source.metadata, palette=display.as_palette(rgb)))
    if is_measured or (len(tables) == 1 and _is_ramp(rgb)):
        shown = shown_as(source, display.channel_shown_by(rgb))
        return views.viewed(shown, shown.read)
    return _coloured(source, tables, source.metadata.nodata)


def shown_as(source: Source, shown: Channel) -> Source:
    """A file whose channels have tables of their own keeps those."""
    axis, channels = source.metadata.channel_axis, source.metadata.channels
    channels = channels or (Channel(),) * (1 if axis is None else source.shape[axis])
    if len(channels) == 1 or not any(map(display.is_coloured, channels)):
        channels = tuple(replace(each, colour=shown.colour, table=shown.table) for each in channels)
    is_plain = all(
        replace(each, colour="") == Channel() for each in channels
    ) and not display.is_coloured(shown)
    return source._replace(metadata=replace(source.metadata, channels=() if is_plain else channels))


def colours_of(colormap: Array) -> Array:
    """RGB for each number, as uint8 if that is all the file's 16 bits hold."""
    for factor in (1, 256, 257):
        if colormap.max() <= 255 * factor and not (colormap % factor).any():
            return (colormap.T // factor).astype(np.uint8)
    return colormap.T


def _is_ramp(rgb: Array) -> bool:
    """Whether it runs smoothly from black, or from white."""
    steps = np.diff(rgb.astype(int), axis=0) * (1 if not rgb[0].any() else -1)
    return bool(
        len(rgb) >= 256
        and len(set(rgb[0])) == 1
        and rgb[0, 0] in (0, 255)
        and 0 <= steps.min() <= steps.max() <= 4
    )


def _tables_of(series: Any) -> Array:
    """One for each page of a stack, if they differ."""
    first = series.keyframe.colormap
    pages = series if len(series.shape) == 3 and series.shape[0] == len(series) else ()
    maps = [page.aspage().colormap for page in pages]
    if all(each is None or np.array_equal(each, first) for each in maps):
        return colours_of(first)[None]
    return colours_of(np.hstack(maps)).reshape(len(maps), -1, 3)


def _coloured(source: Source, tables: Array, nodata: float | None) -> Source:
    """`tables` has one palette, or one for each page."""
    if nodata is not None:
        tables = np.pad(
            tables, ((0, 0), (0, 0), (0, 1)), constant_values=np.iinfo(tables.dtype).max
        )
        tables[:, np.arange(tables.shape[1]) == nodata, 3] = 0

    def read(box: Box) -> Array:
        pages = np.arange(*box[0])[:, None, None] if len(tables) > 1 else 0
        return np.asarray(
            tables[..., slice(*box[-1])][pages, source.read(box[:-1]).astype(np.intp)]
        )

    count, alpha = tables.shape[2], "" if nodata is None else "straight"
    metadata = replace(
        views.with_sample_axis(source).metadata,
        colours="rgb",
        alpha=alpha,
        nodata=None,
        channels=(),
        is_converted=len(tables) > 1,
    )
    chunks = source.chunks and (*source.chunks, count)
    return Source((*source.shape, count), DTYPES[tables.dtype.name], read, metadata, chunks)
