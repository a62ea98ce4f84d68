"""Many files of one shape, read as one volume."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from poolq_shared.arrays.boxes import Box, Shape, shape_of
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.formats.interface import Source
from poolq_shared.host import threads


def joined(
    shape: Shape,
    dtype: DType,
    axes: int,
    open_slice: Callable[[int], AbstractContextManager[Source]],
    at_once: int,
) -> Source:
    """The first `axes` of `shape` count the files, which are opened by number when needed."""

    def read(box: Box) -> Array:
        out = np.empty(shape_of(box), dtype)

        def read_slice(place: tuple[int, ...]) -> None:
            position = [start + n for (start, _), n in zip(box, place, strict=False)]
            with open_slice(int(np.ravel_multi_index(position, shape[:axes]))) as source:
                out[place] = source.read(box[axes:])

        threads.each(read_slice, np.ndindex(out.shape[:axes]), at_once)
        return out

    return Source(shape, dtype, read)
