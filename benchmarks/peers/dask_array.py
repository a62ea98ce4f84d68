"""Dask's `coarsen`. Each task maps the files itself, so no chunk travels between processes."""

from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

from benchmarks.peers.plain_numpy import evened, halved


def coarsen(scheduler: str | Executor, chunks: tuple[int, ...], source: Path, out: Path) -> None:
    shape = halved(np.load(source, "r").shape)
    np.lib.format.open_memmap(out, "w+", np.uint16, shape)
    grid = da.core.normalize_chunks(chunks, tuple(2 * size for size in shape))
    meta = np.empty((0, 0, 0), np.uint16)
    x = da.map_blocks(partial(_read, source), chunks=grid, dtype=np.uint16, meta=meta)
    small = da.coarsen(partial(np.mean, dtype=np.float32), x, {0: 2, 1: 2, 2: 2})
    written = small.map_blocks(partial(_write, out), chunks=(1, 1, 1), meta=meta)
    written.compute(scheduler=scheduler, chunksize=1)


def _region(info: dict[str, Any]) -> tuple[slice, ...]:
    return tuple(slice(*span) for span in info["array-location"])


def _read(path: Path, block_info: Any = None) -> np.ndarray:
    """`coarsen` has no ceil mode, so odd edges are filled out."""
    x = np.asarray(np.load(path, "r")[_region(block_info[None])])
    return evened(x) if any(size % 2 for size in x.shape) else x


def _write(path: Path, block: np.ndarray, block_info: Any = None) -> np.ndarray:
    np.load(path, "r+")[_region(block_info[0])] = np.rint(block)
    return np.zeros((1, 1, 1), np.uint16)
