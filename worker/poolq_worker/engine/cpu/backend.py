"""Runs a problem on its compiled kernel, or on NumPy while that is cheaper."""

import math
import os
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from poolq_shared.arrays.dtypes import DTYPES, Array
from poolq_shared.errors import OutOfBounds, not_one_of
from poolq_shared.host.threads import split
from poolq_shared.pooling.problem import Problem
from poolq_worker.engine.backend import STRAY_INDEX, Operands
from poolq_worker.engine.cpu.choose import choose
from poolq_worker.engine.cpu.kernels import LazyKernel, kernel_for
from poolq_worker.engine.cpu.needs import numpy_seconds, scratch_size, units_of_work
from poolq_worker.engine.cpu.reducers.base import Reducer
from poolq_worker.engine.cpu.simplify import simplify
from poolq_worker.engine.cpu.spec import OVERFLOWED, STRAYED, Spec, size_table
from poolq_worker.engine.numpy import NumpyBackend
from poolq_worker.engine.recycling import aligned_bytes

_POLICIES = ("auto", "always", "never")

# Waking a thread takes about as long as pooling this much input.
_BYTES_PER_THREAD = 2**20


@dataclass(frozen=True, slots=True)
class _Launch:
    """All that a call needs and that follows from its problem."""

    problem: Problem  # Simplified.
    kernel: LazyKernel
    name: str
    sizes: Array
    units: int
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
        status, spec = _execute(launch, operands, threads), launch.kernel.spec
        if status & STRAYED:
            raise OutOfBounds(STRAY_INDEX)
        if status & OVERFLOWED:
            assert isinstance(spec.mode, Reducer)
            wider = replace(spec, mode=spec.mode.widened())
            _execute(_launch(wider, launch.problem), operands, threads)
        return launch.name

    def _is_due(self, launch: _Launch) -> bool:
        kernel = launch.kernel
        return bool(
            kernel.function or self._policy == "always" or kernel.earn(launch.numpy_seconds)
        )


def _execute(launch: _Launch, operands: Operands, threads: int) -> int:
    """Fills the output, and gives the kernel's status."""
    function, parts = launch.kernel.require(), min(threads, launch.most_threads)

    def work(begin: int, end: int) -> int:
        dtype = DTYPES[launch.kernel.spec.mode.accumulator]
        size = launch.scratch * dtype.itemsize
        scratch = aligned_bytes(size).view(dtype) if size else np.empty(0, dtype)
        return function(*operands, launch.sizes, scratch, begin, end)

    return split(work, launch.units, parts) if parts > 1 else work(0, launch.units)


@lru_cache(maxsize=1024)
def _launch_for(problem: Problem) -> _Launch | None:
    problem = simplify(problem)
    spec = choose(problem)
    return None if spec is None else _launch(spec, problem)


def _launch(spec: Spec, problem: Problem) -> _Launch:
    units = units_of_work(spec, problem)
    input_bytes = math.prod(problem.in_shape) * problem.dtype.itemsize
    return _Launch(
        problem=problem,
        kernel=kernel_for(spec),
        name=spec.name,
        sizes=size_table(problem),
        units=units,
        scratch=scratch_size(spec, problem),
        most_threads=min(units, input_bytes // _BYTES_PER_THREAD),
        numpy_seconds=numpy_seconds(problem),
    )
