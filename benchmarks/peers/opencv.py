"""OpenCV on one CPU thread: `resize` for disjoint averages, and its filters for the rest."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np

from benchmarks.cases import Case, Contender

NAME = "OpenCV"
VERSION = cv2.__version__

_MOST_CHANNELS = 128
_MOST_RESIZED_CHANNELS = 4

cv2.setNumThreads(1)


def contenders(case: Case, x: Any) -> Iterator[Contender]:
    """It is given planes, and planes interleaved as an image's channels, made off the clock."""
    if case.rank == 3 or case.dtype == "float16" or case.with_indices or not case.is_plain:
        return
    x = case.channels_first(x)
    sizes = [(n + 2 * case.pad - case.kernel) // case.stride + 1 for n in x.shape[2:]]
    shape = (*x.shape[:2], *sizes)
    if case.mode != "max" and case.stride == case.kernel and not case.pad:
        x = x[(..., *(slice(n * case.kernel) for n in sizes))]
        way, most = _resize, _MOST_RESIZED_CHANNELS
    elif (
        case.stride <= 2 and 2 * case.pad < case.kernel and (case.mode != "average" or not case.pad)
    ):
        way, most = _filter, _MOST_CHANNELS
    else:
        return
    # Signals are the rows of one plane.
    planes = x.reshape(-1, *x.shape[2:]) if case.rank == 2 else x.reshape(1, -1, x.shape[2])
    deepest = max(n for n in range(1, most + 1) if len(planes) % n == 0)
    for depth in sorted({1, deepest}):
        images = np.moveaxis(planes.reshape(-1, depth, *planes.shape[1:]), 1, -1)
        run = way(case, np.ascontiguousarray(images))
        # It rounds halves up.
        yield Contender(NAME, run, partial(_channels_first, run, shape), slack=1)


def _resize(case: Case, images: Any) -> Any:
    """Windows are disjoint, so one call serves a stack of images."""
    count, height, width, depth = images.shape
    height, width = height // case.kernel ** (case.rank - 1), width // case.kernel
    stack, y = (
        images.reshape(-1, *images.shape[2:]),
        np.empty((count * height, width, depth), images.dtype),
    )

    def run() -> Any:
        result = cv2.resize(stack, (width, count * height), y, interpolation=cv2.INTER_AREA)
        return result.reshape(count, height, width, depth)

    return run


def _filter(case: Case, images: Any) -> Any:
    """Its filters have no stride, so the answer is a view of every position's result."""
    across = (case.kernel, case.stride, case.pad)
    down = across if case.rank == 2 else (1, 1, 0)
    size, anchor, y = (across[0], down[0]), (across[2], down[2]), np.empty_like(images)
    if case.mode == "max":
        apply = partial(cv2.dilate, kernel=np.ones(size[::-1], np.uint8))
    else:
        apply = partial(cv2.boxFilter, ddepth=-1, ksize=size, borderType=cv2.BORDER_CONSTANT)
    rows, columns = (
        slice(0, n + 2 * pad - kernel + 1, stride)
        for n, (kernel, stride, pad) in zip(images.shape[1:3], (down, across), strict=True)
    )

    def run() -> Any:
        for image, target in zip(images, y, strict=True):
            apply(image, dst=target, anchor=anchor)
        return y[:, rows, columns]

    return run


def _channels_first(run: Any, shape: tuple[int, ...]) -> Any:
    return np.moveaxis(run(), -1, 1).reshape(shape)
