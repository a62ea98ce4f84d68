"""Runs a problem on its compiled kernel, or on NumPy while that is cheaper."""

import math
import os
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from operator import or_

import numpy as np

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DTYPES, Array, DType
from poolq_shared.errors import OutOfBounds, not_one_of
from poolq_shared.host.cores import usable_cores
from poolq_shared.host.threads import split
from poolq_shared.pooling.plan import Problem
from poolq_worker.engine import recycling
from poolq_worker.engine.cpu.choose import choose
from poolq_worker.engine.cpu.costs import numpy_seconds, scratch_size, units_of_work
from poolq_worker.engine.cpu.kernels import LazyKernel, kernel_for
from poolq_worker.engine.cpu.reducers.base import Reducer
from poolq_worker.engine.cpu.simplify import simplify
from poolq_worker.engine.cpu.spec import OVERFLOWED, STRAYED, Spec, size_table
from poolq_worker.engine.interface import STRAY_INDEX, Operands
from poolq_worker.engine.numpy import NumpyBackend
from poolq_worker.engine.recycling import CACHE_LINE

_Arrays = tuple[Array, Array, Array | None, Array | None]  # As `Operands`.

_POLICIES = ("auto", "always", "never")

# Waking a thread takes about as long as pooling this much input.
_BYTES_PER_THREAD = 2**20
# Large work is cut into more shares than threads, so that one on a busy core takes fewer.
_SHARES_PER_THREAD = 16
_BYTES_PER_SHARE = 4 * _BYTES_PER_THREAD


@dataclass(frozen=True, slots=True)
class _Launch:
    """All that a call needs and that follows from its problem."""

    problem: Problem  # Simplified.
    kernel: LazyKernel
    name: str
    sizes: Array
    units: int
    scratch: tuple[int, DType]  # For each thread, with room for the kernel to align it.
    most_threads: int
    most_shares: int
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
        _run(launch, operands, threads)
        return launch.name

    def shortcut(self, problem: Problem, shape: Shape) -> "Shortcut | None":
        """For a forward problem with no mask and no indices, whose output has this shape."""
        launch = None if self._policy == "never" else _launch_for(problem)
        return Shortcut(launch, problem.in_shape, problem.out_shape, shape) if launch else None

    def _is_due(self, launch: _Launch) -> bool:
        kernel = launch.kernel
        return bool(
            kernel.function or self._policy == "always" or kernel.earn(launch.numpy_seconds)
        )


@dataclass(frozen=True, slots=True)
class Shortcut:
    """Repeats a call with little Python, which otherwise outlasts the kernel on small arrays."""

    launch: _Launch
    in_shape: Shape
    out_shape: Shape
    shape: Shape

    def __call__(self, x: Array, threads: int) -> Array | None:
        """None if it has to go the long way. No `threads` means every core."""
        launch, flags = self.launch, x.flags
        if launch.kernel.function is None or not (flags.c_contiguous and flags.aligned):
            return None
        try:
            y = recycling.empty(self.out_shape, launch.problem.out_dtype)
            threads = threads or (usable_cores() if launch.most_threads > 1 else 1)
            _run(launch, (x.reshape(self.in_shape), y, None, None), threads)
        except MemoryError:
            return None
        return y.reshape(self.shape)


def _run(launch: _Launch, operands: _Arrays, threads: int) -> None:
    if threads < 2 or launch.most_threads < 2:
        status = _run_share(launch, operands, 0, launch.units)
    else:
        threads = min(threads, launch.most_threads)
        shares = threads * (min(_SHARES_PER_THREAD, launch.most_shares // threads) or 1)
        status = reduce(
            or_, split(partial(_run_share, launch, operands), launch.units, shares, threads)
        )
    if status & STRAYED:
        raise OutOfBounds(STRAY_INDEX)
    if status & OVERFLOWED:
        spec = launch.kernel.spec
        assert isinstance(spec.mode, Reducer)
        if (wider := spec.mode.widened()) != spec.mode:
            _run(_launch(replace(spec, mode=wider), launch.problem), operands, threads)


def _run_share(launch: _Launch, operands: _Arrays, begin: int, end: int) -> int:
    """Fills its part of the output, and gives the kernel's status."""
    function = launch.kernel.function or launch.kernel.require()
    return function(*operands, launch.sizes, np.empty(*launch.scratch), begin, end)


@lru_cache(maxsize=1024)
def _launch_for(problem: Problem) -> _Launch | None:
    problem = simplify(problem)
    spec = choose(problem)
    return None if spec is None else _launch(spec, problem)


def _launch(spec: Spec, problem: Problem) -> _Launch:
    units, dtype = units_of_work(spec, problem), DTYPES[spec.mode.accumulator]
    input_bytes = math.prod(problem.in_shape) * problem.dtype.itemsize
    return _Launch(
        problem=problem,
        kernel=kernel_for(spec),
        name=spec.name,
        sizes=size_table(problem),
        units=units,
        scratch=(scratch_size(spec, problem) + CACHE_LINE // dtype.itemsize, dtype),
        most_threads=min(units, input_bytes // _BYTES_PER_THREAD),
        most_shares=min(units, input_bytes // _BYTES_PER_SHARE),
        numpy_seconds=numpy_seconds(problem),
    )
