"""PyTorch on one CPU thread, or on the GPU, where it reads poolq's own input where it lies."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.cases import Case, Contender

NAME = "PyTorch"
VERSION = torch.__version__

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

torch.set_num_threads(1)


def contenders(case: Case, x: Any) -> Iterator[Contender]:
    if x.dtype.kind != "f":
        return
    for tensor in _tensors(case, x):
        for way in _ways(case):
            yield _contender(partial(way, tensor))


def masked_contenders(case: Case, x: Any, mask: Any) -> Iterator[Contender]:
    """The usual mean of token embeddings, and the same as a matrix product."""
    tokens, weights = torch.from_dlpack(x), torch.from_dlpack(mask.astype(x.dtype))
    yield _contender(lambda: ((tokens * weights).sum(1) / weights.sum(1))[..., None])
    yield _contender(lambda: (weights.mT @ tokens).mT / weights.sum(1, keepdim=True))


def backward_contenders(case: Case, x: Any, y: Any, gradient: Any) -> Iterator[Contender]:
    for tensor, given in zip(_tensors(case, x), _tensors(case, gradient), strict=True):
        output = _pool(case)(tensor.requires_grad_())
        run = partial(torch.autograd.grad, output, tensor, given, retain_graph=True)
        yield Contender(NAME, run, lambda run=run: _array(run()[0]))


def _tensors(case: Case, x: Any) -> list[torch.Tensor]:
    """On the CPU, a copy in each memory format, made off the clock."""
    tensor = torch.from_dlpack(case.channels_first(x))
    if not isinstance(x, np.ndarray):
        return [tensor]
    if case.rank == 1:
        return [tensor.contiguous(), tensor.mT.contiguous().mT]
    return [tensor.contiguous(), tensor.contiguous(memory_format=_CHANNELS_LAST[tensor.ndim])]


def _ways(case: Case) -> list[Any]:
    ways = [_pool(case)]
    if case.is_global:
        reduce = torch.amax if case.mode == "max" else torch.mean
        ways.append(partial(reduce, dim=tuple(range(2, 2 + case.rank)), keepdim=True))
    if case.mode == "gem":
        return [lambda x, mean=mean: mean(x.clamp(min=1e-6).pow_(3)).pow_(1 / 3) for mean in ways]
    return ways


def _pool(case: Case) -> Any:
    name = f"{'max' if case.mode == 'max' else 'avg'}_pool{case.rank}d"
    if case.output_size:
        adaptive = getattr(torch.nn.functional, f"adaptive_{name}")
        return partial(adaptive, output_size=case.output_size)
    settings = {"count_include_pad": False} if case.mode == "average" else {}
    if case.with_indices:
        settings["return_indices"] = True
    pool = getattr(torch.nn.functional, name)
    return partial(pool, kernel_size=case.kernel, stride=case.stride, padding=case.pad, **settings)


def _contender(run: Any) -> Contender:
    return Contender(NAME, run, lambda: _array(run()))


def _array(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_array, result))
    if result.is_cuda:
        import cupy

        return cupy.from_dlpack(result)
    return result.numpy()
