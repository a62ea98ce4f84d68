"""Runs a problem on its compiled kernel, or on NumPy while that is cheaper."""

import math
import os
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from poolq_shared.dtypes import Array
from poolq_shared.errors import not_one_of
from poolq_shared.problem import Problem
from poolq_worker.engine.backend import Operands
from poolq_worker.engine.cpu.choose import choose, simplify
from poolq_worker.engine.cpu.kernels import LazyKernel, kernel_for
from poolq_worker.engine.cpu.spec import size_table
from poolq_worker.engine.cpu.threads import split
from poolq_worker.engine.numpy import NumpyBackend

_POLICIES = ("auto", "always", "never")

# Roughly what NumPy takes: for any call, and for each tap along each axis.
_NUMPY_CALL_SECONDS = 5e-5
_NUMPY_TAP_SECONDS = 1e-9

# Waking a thread takes about as long as pooling this much input.
_BYTES_PER_THREAD = 2**20


@dataclass(frozen=True, slots=True)
class _Launch:
    """All that a call needs and that follows from its problem."""

    kernel: LazyKernel
    name: str
    sizes: Array
    pixels: int
    scratch: int  # Accumulators, for each thread.
    most_threads: int
    numpy_seconds: float


class CpuBackend:
    """Safe to share between threads, and to use after a fork.

    `compile` is "always", "never", or "auto": NumPy serves until a kernel would have paid for
    itself. It defaults to $POOLQ_COMPILE, and failing that to "auto".
    """

    def __init__(self, compile: str | None = None) -> None:
        field = "POOLQ_COMPILE" if compile is None else "compile"
        self._policy = os.environ.get(field) or "auto" if compile is None else compile
        if self._policy not in _POLICIES:
            raise not_one_of(field, self._policy, _POLICIES)
        self._numpy = NumpyBackend()

    def run(self, problem: Problem, operands: Operands, threads: int = 1) -> str:
        launch = None if self._policy == "never" else _launch_for(problem)
        if launch is None or not self._is_due(launch):
            return self._numpy.run(problem, operands, threads)
        if _execute(launch.kernel, launch, operands, threads):
            spec = launch.kernel.spec
            wider = kernel_for(replace(spec, reducer=spec.reducer.widened()))
            _execute(wider, launch, operands, threads)
        return launch.name

    def _is_due(self, launch: _Launch) -> bool:
        kernel = launch.kernel
        return bool(
            kernel.function or self._policy == "always" or kernel.earn(launch.numpy_seconds)
        )


def _execute(kernel: LazyKernel, launch: _Launch, operands: Operands, threads: int) -> bool:
    """Fills the output, and says whether it has to be done again with a wider accumulator."""
    function = kernel.require()

    def work(begin: int, end: int) -> bool:
        scratch = np.empty(launch.scratch, kernel.spec.reducer.accumulator)
        return function(operands.x, operands.y, launch.sizes, scratch, begin, end)

    parts = min(threads, launch.most_threads)
    return split(work, launch.pixels, parts) if parts > 1 else work(0, launch.pixels)


@lru_cache(maxsize=1024)
def _launch_for(problem: Problem) -> _Launch | None:
    problem = simplify(problem)
    spec = choose(problem)
    if spec is None:
        return None
    elements, pixels = math.prod(problem.in_shape), math.prod(problem.out_shape[:4])
    row = problem.axes[2].size * problem.inner
    taps, left = 0, elements
    for axis in problem.axes:
        left = left // axis.size * axis.out
        taps += left * min(axis.kernel, axis.size)
    return _Launch(
        kernel=kernel_for(spec),
        name=spec.name,
        sizes=size_table(problem),
        pixels=pixels,
        scratch=row * len(spec.reducer.start()) if spec.staged else 0,
        most_threads=min(pixels, elements * problem.dtype.itemsize // _BYTES_PER_THREAD),
        numpy_seconds=_NUMPY_CALL_SECONDS + taps * _NUMPY_TAP_SECONDS,
    )
