"""tensorstore's downsample driver, over a mapped .npy and over a store of its own."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tensorstore as ts

from poolq_shared.host.cores import usable_cores


def over_npy(depth: int, source: Path, out: Path) -> None:
    """Slabs of `depth` planes are written from a thread a core."""
    small = ts.downsample(ts.array(np.load(source, "r"), copy=False), [2, 2, 2], "mean")
    mapped = np.lib.format.open_memmap(out, "w+", np.uint16, small.shape)
    target = ts.array(mapped, copy=False, write=True)

    def fill(start: int) -> None:
        slab = slice(start, min(start + depth // 2, len(mapped)))
        target[slab].write(small[slab]).result()

    with ThreadPoolExecutor(usable_cores()) as threads:
        list(threads.map(fill, range(0, len(mapped), depth // 2)))


def convert(chunks: tuple[int, ...], source: Path) -> Path:
    """A copy of a .npy as uncompressed Zarr. Making it is not timed."""
    x, path = np.load(source, "r"), source.with_name("x".join(map(str, chunks)) + ".zarr")
    _open(path, x.shape, chunks).write(x).result()
    return path


def over_zarr(source: Path, out: Path) -> None:
    x = _open(source)
    small = ts.downsample(x, [2, 2, 2], "mean")
    chunks = [(size + 1) // 2 for size in x.chunk_layout.read_chunk.shape]
    _open(out, small.shape, chunks).write(small).result()


def load(path: Path) -> np.ndarray:
    return _open(path).read().result()


def _open(path: Path, shape=None, chunks=None) -> ts.TensorStore:
    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": str(path)},
        "context": {"file_io_sync": False},  # No contender waits for the disk.
    }
    if shape is None:
        return ts.open(spec).result()
    layout = ts.ChunkLayout(chunk_shape=list(map(min, chunks, shape)))
    return ts.open(spec, create=True, dtype=ts.uint16, shape=shape, chunk_layout=layout).result()
