"""Runs a problem on the current GPU and stream. Only a check of indices waits for it."""

import os
from functools import lru_cache

import cupy

from poolq_shared.pooling.plan import Problem
from poolq_worker.engine.cuda.launch import Launch
from poolq_worker.engine.cuda.recipe import Hardware
from poolq_worker.engine.cuda.strategies import choose
from poolq_worker.engine.interface import Operands

# Problems whose launch is remembered. Working one out again compiles nothing.
_PROBLEMS = 4096
# The widest load.
_MAX_ALIGNMENT = 16
# A problem earns a kernel with constant sizes once it has read this much: some tenths of a second
# of GPU time, about what the compile takes.
_EARNING_BYTES = 2**39
# A smaller problem takes as long as its launch, whatever the kernel.
_LARGE_BYTES = 2**22


class CudaBackend:
    def __init__(self) -> None:
        self._runner = lru_cache(maxsize=_PROBLEMS)(_Runner)

    def run(self, problem: Problem, operands: Operands, threads: int = 1) -> str:
        x, y, _, indices = operands
        # A mask is read by the byte, so its address does not matter.
        addresses = x.data.ptr | y.data.ptr | _MAX_ALIGNMENT
        if indices is not None:
            addresses |= indices.data.ptr
        runner = self._runner(problem, x.data.device_id, addresses & -addresses)
        launch = runner.launch((y if problem.backward else x).nbytes)
        launch(operands)
        return launch.name


class _Runner:
    """Serves one problem with a shared kernel, until it has earned its own."""

    def __init__(self, problem: Problem, device: int, alignment: int) -> None:
        self._problem, self._device, self._alignment = problem, device, alignment
        self._owed = 0 if os.environ.get("POOLQ_COMPILE") == "always" else _EARNING_BYTES
        self._launches: dict[bool, Launch] = {}

    def launch(self, input_bytes: int) -> Launch:
        self._owed -= input_bytes
        dedicated = self._owed < 0 and input_bytes >= _LARGE_BYTES
        if dedicated not in self._launches:
            target = Hardware(self._alignment, _processors(self._device), dedicated)
            self._launches[dedicated] = Launch(choose(self._problem, target), self._device)
        return self._launches[dedicated]


@lru_cache
def _processors(device: int) -> int:
    return int(cupy.cuda.Device(device).attributes["MultiProcessorCount"])
