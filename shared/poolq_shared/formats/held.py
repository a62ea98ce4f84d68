"""An array that the caller holds, as a `Source`."""

from typing import Any

import numpy as np

from poolq_shared.arrays.boxes import Box, shape_of, slices
from poolq_shared.arrays.dtypes import Array
from poolq_shared.arrays.inputs import as_host_array
from poolq_shared.formats.interface import Source, fitted


def is_stored(x: Any) -> bool:
    """Whether it is a memory map, or an array of h5py or Zarr, which may be larger than memory."""
    library = type(x).__module__.partition(".")[0]
    return isinstance(x, np.memmap) or (
        library in ("h5py", "zarr") and hasattr(x, "dtype") and bool(x.shape)
    )


def source_of_array(x: Any) -> Source:
    array = x if is_stored(x) else as_host_array(x)

    def read(box: Box) -> Array:
        is_whole = type(array) is np.ndarray and shape_of(box) == array.shape
        return array if is_whole else np.asarray(array[slices(box)])

    chunks = getattr(array, "chunks", None)
    return Source(array.shape, array.dtype, read, chunks=chunks and fitted(chunks, array.shape))
