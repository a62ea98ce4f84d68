"""What a kernel's work takes: its units, its scratch memory, and NumPy's time in its place."""

import math

from poolq_shared.pooling.plan import Problem
from poolq_worker.engine.cpu.reducers.base import Reducer
from poolq_worker.engine.cpu.spec import BAND_SLACK, SLACK, Spec
from poolq_worker.engine.recycling import CACHE_LINE

# Roughly what NumPy takes: for any call, for each tap along each axis where it folds one axis at
# a time, for each run of those in memory, for each tap of each window where it cannot fold, and for
# each index that it follows.
_CALL_SECONDS = 5e-5
_FOLDED_SECONDS = 1e-9
_RUN_SECONDS = 1e-8
_GATHERED_SECONDS = 1.5e-8
_INDEX_SECONDS = 5e-8

# A band fits the first-level cache, unless it would then be mostly rows that the next one repeats.
_BAND_ELEMENTS = 4096
_BAND_OVERLAP = 4


def units_of_work(spec: Spec, problem: Problem) -> int:
    """How many things threads can share: items, rows or output pixels."""
    if spec.strategy == "scatter":
        return problem.outer
    if spec.strategy == "bands":
        return math.prod(problem.out_shape[:3])
    return math.prod(problem.in_shape[:3] if spec.strategy == "spread" else problem.out_shape[:4])


def scratch_size(spec: Spec, problem: Problem) -> int:
    """Accumulators, for each thread."""
    mode, w, inner = spec.mode, problem.axes[2], problem.inner
    if spec.strategy == "tally":
        return 4 * min(_taps(problem), 1 << 8 * problem.dtype.itemsize)
    if spec.strategy == "bands" and isinstance(mode, Reducer):
        h, pitch = problem.axes[1], (w.out + w.kernel - 1) * inner
        rows = min(h.out, max(_BAND_OVERLAP * h.kernel, _BAND_ELEMENTS // pitch))
        size = (rows + h.kernel - 1) * pitch + BAND_SLACK
        return 2 * len(mode.start()) * (size + -size % CACHE_LINE)
    if spec.strategy == "strips" and isinstance(mode, Reducer):
        return len(mode.start()) * (inner + BAND_SLACK)
    if spec.strategy == "scatter":
        return 0 if mode.accumulator == mode.dtype else math.prod(problem.in_shape[1:])
    if spec.strategy == "spread":
        padding = 0 if spec.inner is None else w.before + w.extent
        return (2 * w.out + w.size + padding) * inner + 3 * SLACK
    return w.size * inner * len(mode.start()) if spec.staged and isinstance(mode, Reducer) else 0


def numpy_seconds(problem: Problem) -> float:
    results = math.prod(problem.out_shape)
    if problem.backward and problem.index_mode:
        return _CALL_SECONDS + results * _INDEX_SECONDS
    if problem.index_mode or problem.mode in ("lp", "gem", "mode"):
        return 3 * _CALL_SECONDS + results * _taps(problem) * _GATHERED_SECONDS
    tap = _FOLDED_SECONDS * (1 if problem.mode in ("max", "min") else 2)  # Sums are widened.
    seconds, left = _CALL_SECONDS, math.prod(problem.in_shape)
    for at, axis in enumerate(problem.axes, 2):
        left, run = left // axis.size * axis.out, math.prod(problem.in_shape[at:])
        run *= axis.out if axis.stride == 1 or run == 1 else 1
        seconds += left * min(axis.kernel, axis.size) * (tap + _RUN_SECONDS / run)
    return seconds * (3 if problem.leaves_out or problem.backward else 1)


def _taps(problem: Problem) -> int:
    return math.prod(min(axis.kernel, axis.size) for axis in problem.axes)
