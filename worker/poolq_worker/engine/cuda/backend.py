"""Runs a problem on the current GPU and stream. Only a check of indices waits for it."""

import math
import os
from functools import lru_cache, partial
from typing import Any

import cupy

from poolq_shared.pooling.plan import Problem
from poolq_worker.engine import background
from poolq_worker.engine.cuda.launch import Addresses, Launch, addresses_of
from poolq_worker.engine.cuda.recipe import Hardware
from poolq_worker.engine.cuda.strategies import choose
from poolq_worker.engine.cuda.units import normalizer
from poolq_worker.engine.interface import Operands

# Problems whose launch is remembered. Working one out again compiles nothing.
_PROBLEMS = 4096
# The widest load.
_MAX_ALIGNMENT = 16
# At this call, a problem starts the compile of a kernel with constant sizes.
_EARNING_CALLS = 3
# A smaller problem takes as long as its launch, whatever the kernel.
_LARGE_BYTES = 2**22


class CudaBackend:
    def __init__(self) -> None:
        self.runner = lru_cache(maxsize=_PROBLEMS)(Runner)

    def run(self, problem: Problem, operands: Operands, threads: int = 1) -> str:
        return self.runner(problem, operands.x.data.device_id, 1)(addresses_of(operands))

    def normalize(self, y: Any, axis: int, out: Any) -> None:
        """Gives the vectors of a plain `y` length 1, in `out`."""
        plain = out if out.flags.c_contiguous else cupy.empty(out.shape, out.dtype)
        normalizer(y.shape, axis, y.dtype, out.dtype, y.data.device_id)(y.data.ptr, plain.data.ptr)
        if plain is not out:
            out[...] = plain


class Runner:
    """Serves one problem with a shared kernel, until its own has been compiled on the side."""

    def __init__(self, problem: Problem, device: int, mask_bytes: int) -> None:
        self._problem, self._device, self._mask_bytes = problem, device, mask_bytes
        is_large = math.prod(problem.in_shape) * problem.dtype.itemsize >= _LARGE_BYTES
        self._at_once = is_large and os.environ.get("POOLQ_COMPILE") == "always"
        self._calls_left = _EARNING_CALLS if is_large and not self._at_once else math.inf
        self._launches: dict[int, Launch] = {}

    def __call__(self, addresses: Addresses) -> str:
        x, y, _, indices = addresses  # A mask is never read in packs.
        bits = x | y | indices | _MAX_ALIGNMENT
        alignment = bits & -bits
        if (launch := self._launches.get(alignment)) is None:
            launch = self._launches[alignment] = self._launch(alignment, self._at_once)
        launch(addresses)
        self._calls_left -= 1
        if self._calls_left <= 0 and background.start(partial(self._dedicate, alignment)):
            self._calls_left = math.inf
        return launch.name

    def _dedicate(self, alignment: int) -> None:
        self._launches[alignment] = self._launch(alignment, dedicated=True)

    def _launch(self, alignment: int, dedicated: bool) -> Launch:
        has = _attributes(self._device)
        target = Hardware(
            alignment,
            has["MultiProcessorCount"],
            dedicated,
            has["MaxSharedMemoryPerMultiprocessor"],
            self._mask_bytes,
        )
        return Launch(choose(self._problem, target), self._device)


@lru_cache
def _attributes(device: int) -> dict[str, int]:
    return dict(cupy.cuda.Device(device).attributes)
