"""A `Source` seen otherwise than it is stored. Each converts only the box that is read."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from poolq_shared.arrays.boxes import Box, Shape, shape_of
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.formats.interface import Source
from poolq_shared.formats.metadata import AxisScale, axis_named

T = TypeVar("T")

# For each orientation of TIFF and EXIF: whether to flip y, to flip x, and then to swap them.
_TURNS = {
    2: (0, 1, 0), 3: (1, 1, 0), 4: (1, 0, 0), 5: (0, 0, 1), 6: (1, 0, 1), 7: (1, 1, 1), 8: (0, 1, 1)
}  # fmt: skip


def viewed(source: Source, read: Callable[[Box], Array], **fields: object) -> Source:
    """`fields` are those of its metadata that change."""
    metadata = replace(source.metadata, is_converted=True, **fields)
    return source._replace(read=read, metadata=metadata, stored=None)


def by_pixel(
    source: Source, axis: int, count: int, dtype: DType, convert: Callable[[Array], Array]
) -> Source:
    """`convert` takes and gives a pixel's samples on the last axis, and gives `count`."""

    def read(box: Box) -> Array:
        stored = source.read((*box[:axis], (0, source.shape[axis]), *box[axis + 1 :]))
        pixels = convert(np.moveaxis(stored, axis, -1))[..., slice(*box[axis])]
        return np.moveaxis(pixels, -1, axis)

    def resized(sizes: Shape) -> Shape:
        return *sizes[:axis], count, *sizes[axis + 1 :]

    chunks = source.chunks and resized(source.chunks)
    return viewed(source, read)._replace(shape=resized(source.shape), dtype=dtype, chunks=chunks)


def upright(source: Source, orientation: object, y: int) -> Source:
    """The way up that a viewer shows it. `y` is the axis of its rows, which x follows."""
    if not isinstance(orientation, int) or orientation not in _TURNS:
        return source
    *flips, swaps = _TURNS[orientation]
    flipped = tuple(y + n for n, flip in enumerate(flips) if flip)

    def turned(sizes: tuple[T, ...]) -> tuple[T, ...]:
        return (*sizes[:y], sizes[y + 1], sizes[y], *sizes[y + 2 :]) if swaps else sizes

    def read(box: Box) -> Array:
        stored = tuple(
            (size - stop, size - start) if at in flipped else (start, stop)
            for at, ((start, stop), size) in enumerate(zip(turned(box), source.shape, strict=True))
        )
        array = np.flip(source.read(stored), flipped)
        return array.swapaxes(y, y + 1) if swaps else array

    scales = source.metadata.scales
    scales = scales and tuple(
        replace(own, name=place.name) for own, place in zip(turned(scales), scales, strict=True)
    )
    return viewed(source, read, scales=scales)._replace(
        shape=turned(source.shape), chunks=source.chunks and turned(source.chunks)
    )


def with_axes_of_one(source: Source, shape: Shape) -> Source:
    """`shape` is the source's, but for axes of length 1. The result has no metadata of axes."""

    def moved(values: tuple[T, ...], sizes: Shape, to: Shape, one: T) -> tuple[T, ...]:
        rest = (value for value, size in zip(values, sizes, strict=True) if size != 1)
        return tuple(one if size == 1 else next(rest) for size in to)

    def read(box: Box) -> Array:
        return source.read(moved(box, shape, source.shape, (0, 1))).reshape(shape_of(box))

    chunks = source.chunks and moved(source.chunks, source.shape, shape, 1)
    metadata = replace(source.metadata, layout=None, scales=())
    return source._replace(shape=shape, read=read, chunks=chunks, metadata=metadata)


def with_sample_axis(source: Source) -> Source:
    layout, scales = source.metadata.layout, source.metadata.scales
    letter = "S" if layout and "C" in layout else "C"
    if layout is None and not scales:
        scales = (*[AxisScale()] * (len(source.shape) - 2), axis_named("y"), axis_named("x"))
    own = axis_named("c") if letter == "C" else AxisScale()
    metadata = replace(
        source.metadata, layout=layout and layout + letter, scales=scales and (*scales, own)
    )
    return with_axes_of_one(source, (*source.shape, 1))._replace(metadata=metadata)
