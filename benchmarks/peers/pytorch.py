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
    ways = [partial(_pool(case), tensor)]
    if case.is_global:
        reduce = torch.amax if case.mode == "max" else torch.mean
        ways.append(partial(reduce, tensor, tuple(range(2, tensor.ndim)), keepdim=True))
    for run in ways:
        yield Contender(NAME, run, lambda run=run: cupy.from_dlpack(run()))


def backward_contenders(case: Case, x: Any, y: Any, gradient: Any) -> Iterator[Contender]:
    tensor = torch.from_dlpack(case.channels_first(x)).requires_grad_()
    output, given = _pool(case)(tensor), torch.from_dlpack(case.channels_first(gradient))
    run = partial(torch.autograd.grad, output, tensor, given, retain_graph=True)
    yield Contender(NAME, run, lambda: cupy.from_dlpack(run()[0]))


def _pool(case: Case) -> Any:
    name = f"{'max' if case.mode == 'max' else 'avg'}_pool{case.rank}d"
    settings = {"count_include_pad": False} if case.mode == "average" else {}
    pool = getattr(torch.nn.functional, name)
    return partial(pool, kernel_size=case.kernel, stride=case.stride, padding=case.pad, **settings)
