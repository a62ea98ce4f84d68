"""tinybrain over a mapped .npy, a slab at a time on every core."""

from concurrent.futures import Executor
from functools import partial
from pathlib import Path

import numpy as np
import tinybrain

from benchmarks.peers.plain_numpy import halved


def halve(workers: Executor, depth: int, source: Path, out: Path) -> None:
    shape = np.load(source, "r").shape
    np.lib.format.open_memmap(out, "w+", np.uint16, halved(shape))
    list(workers.map(partial(_halve_slab, source, out, depth), range(0, shape[0], depth)))


def _halve_slab(source: Path, out: Path, depth: int, start: int) -> None:
    # It refuses a read-only array, and wants Fortran order, which is the transpose.
    slab = np.asarray(np.load(source, "r+")[start : start + depth])
    if len(slab) == 1:  # Or it would leave its fast path.
        slab = np.repeat(slab, 2, axis=0)
    small = tinybrain.downsample_with_averaging(slab.T, (2, 2, 2))[0].T
    np.load(out, "r+")[start // 2 : (start + depth) // 2] = small
