"""NumPy with no queue: GeM over files, and the mean that other answers are checked against."""

from concurrent.futures import Executor
from pathlib import Path

import numpy as np


def loop(paths: list[Path], out: Path) -> None:
    """GeM as its formula is written, a file at a time."""
    rows = [(np.maximum(np.load(path), 1e-6) ** 3).mean(axis=(1, 2)) ** (1 / 3) for path in paths]
    np.save(out, rows)


def tuned_gem(path: Path | str) -> np.ndarray:
    """Multiplies instead of calling `pow`, and makes no temporary array."""
    x = np.load(path)
    x = np.maximum(x, 1e-6, out=x).reshape(len(x), -1)
    return np.cbrt(np.einsum("cn,cn,cn->c", x, x, x) / x.shape[1])


def tuned_loop(processes: Executor, paths: list[Path], out: Path) -> None:
    np.save(out, list(processes.map(tuned_gem, map(str, paths), chunksize=50)))


def halved(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple((size + 1) // 2 for size in shape)


def evened(x: np.ndarray) -> np.ndarray:
    """Repeats the last element of odd axes, which leaves the mean of a partial window as it is."""
    return np.pad(x, [(0, size % 2) for size in x.shape], "edge")


def mean2(x: np.ndarray) -> np.ndarray:
    """The 2x2x2 ceil-mode mean of uint16, rounded half to even. Its sums are exact in float32."""
    y = evened(x).astype(np.float32)
    y = y[::2] + y[1::2]
    y = y[:, ::2] + y[:, 1::2]
    return np.rint((y[..., ::2] + y[..., 1::2]) / 8).astype(x.dtype)
