"""PyTorch on the GPU, reading poolq's own input where it lies."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy
import torch

from benchmarks.cases import Case, Contender

NAME = "PyTorch"
VERSION = torch.__version__


def contenders(case: Case, x: Any) -> Iterator[Contender]:
    tensor = torch.from_dlpack(case.channels_first(x))
    name = f"{'max' if case.mode == 'max' else 'avg'}_pool{case.rank}d"
    settings = {"count_include_pad": False} if case.mode == "average" else {}
    pool = getattr(torch.nn.functional, name)
    ways = [partial(pool, tensor, case.kernel, case.stride, case.pad, **settings)]
    if case.is_global:
        reduce = torch.amax if case.mode == "max" else torch.mean
        ways.append(partial(reduce, tensor, tuple(range(2, tensor.ndim)), keepdim=True))
    for run in ways:
        yield Contender(NAME, run, lambda run=run: cupy.from_dlpack(run()))
