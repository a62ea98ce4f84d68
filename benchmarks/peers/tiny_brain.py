"""tinybrain, whose compiled kernels halve images and volumes by mean or by mode."""

from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import tinybrain

from benchmarks.cases import Case, Contender

NAME = "tinybrain"
VERSION = version("tinybrain")

_FUNCTIONS = {
    "average": tinybrain.downsample_with_averaging,
    "average_inclusive": tinybrain.downsample_with_averaging,
    "mode": tinybrain.downsample_segmentation,
}


def contenders(case: Case, x: Any) -> Iterator[Contender]:
    """It wants Fortran order, which is the transpose of a channels-first copy."""
    halves = (case.kernel, case.stride, case.pad) == (2, 2, 0)
    if not halves or case.mode not in _FUNCTIONS or case.rank == 1 or case.dtype == "float16":
        return
    x = case.channels_first(x)
    sizes = [n // 2 for n in x.shape[2:]]
    even = np.ascontiguousarray(x[(..., *(slice(2 * n) for n in sizes))])
    # With even sizes no window spans two images or volumes, so they stack along the third axis.
    stack = even.reshape(-1, *even.shape[-2:]).T
    run = partial(_FUNCTIONS[case.mode], stack, (2, 2, case.rank - 1))
    # It truncates integer means.
    yield Contender(NAME, run, lambda: run()[0].T.reshape(*x.shape[:2], *sizes), slack=1)
