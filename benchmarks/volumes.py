"""Data for the benchmarks on volumes."""

import numpy as np

_RANDOM = np.random.default_rng()


def image_like(shape: tuple[int, ...]) -> np.ndarray:
    """Smooth brightness with noise, which compresses about as a microscope's images do."""
    y, x = np.ogrid[: shape[1], : shape[2]]
    light = (600 + 500 * np.sin(y / 90) * np.cos(x / 70)).astype(np.uint16)
    return light + _RANDOM.integers(0, 48, shape, np.uint16)
