"""TIFF files, through tifffile: stacks, tiled files and BigTIFF."""

import logging
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import tifffile

from poolq_shared.dtypes import Array, DType
from poolq_shared.errors import NetworkNotRead, Unsupported
from poolq_shared.formats.interface import Source, choose_key

_DAMAGE = re.compile("corrupted|missing|failed to read|failed to reshape")


def open_source(file: BinaryIO, key: str | None) -> Source:
    with _refusing_damage():
        # An OME file may name other files as parts of itself, which could lie outside `--allow`.
        tiff = tifffile.TiffFile(file, name="input.tif", _multifile=False)
        names = [each.name for each in tiff.series]
    if not all(names) or len(set(names)) < len(names):
        names = [str(number) for number in range(len(names))]
    series = tiff.series[names.index(choose_key(key, names)) if len(names) != 1 else 0]

    def read() -> Array:
        with _refusing_damage():
            return series.asarray()

    return Source(series.shape, series.dtype, _layout(series.axes), read)


def check(suffix: str, shape: tuple[int, ...], dtypes: Sequence[DType], layout: str | None) -> None:
    if len(dtypes) > 1 or dtypes[0].name == "bfloat16" or len(shape) < 2 or 0 in shape:
        raise Unsupported(
            f"a {suffix} file cannot hold {' and '.join(map(str, dtypes))} of shape {shape}; "
            "write it to .npz, or convert bfloat16 to float32"
        )


def write(file: BinaryIO, suffix: str, arrays: Sequence[Array]) -> None:
    (array,) = arrays
    is_color = array.ndim == 3 and array.shape[2] in (3, 4) and array.dtype.kind != "b"
    tifffile.imwrite(file, array, photometric="rgb" if is_color else "minisblack")


def _layout(axes: str) -> str | None:
    """None for a stack that does not say whether it runs through depth, time or channels."""
    if not set(axes) <= set("TCZYXS"):
        return None
    return axes if "C" in axes else axes.replace("S", "C")


@contextmanager
def _refusing_damage() -> Iterator[None]:
    """tifffile only logs that pages are missing, and goes on with the rest or with zeros."""
    thread, complaints = threading.get_ident(), []

    def keep(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        is_damage = record.levelno >= logging.ERROR or _DAMAGE.search(text)
        if record.thread != thread or not is_damage:
            return True
        complaints.append(text)
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
    if complaints:
        raise NetworkNotRead(f"the file is truncated or damaged: {complaints[0]}")
