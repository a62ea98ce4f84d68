"""The separable modes. Each takes the input and which of its elements are kept, if not all."""

from typing import Any

import numpy as np

from poolq_shared.arrays.dtypes import DTYPES, Array, DType, is_float
from poolq_shared.pooling.problem import Problem
from poolq_worker.engine.numpy.folding import fold

_FLOAT64, _INT64 = DTYPES["float64"], DTYPES["int64"]


def extreme(problem: Problem, x: Array, kept: Array | None) -> Array:
    dtype = DTYPES["float32"] if is_float(x.dtype) and x.itemsize == 2 else x.dtype
    lowest, highest = _range(dtype)
    ufunc, start = (np.maximum, lowest) if problem.mode == "max" else (np.minimum, highest)
    x = x.astype(dtype, copy=False)
    return fold(_only(x, kept, start), problem.axes, ufunc, start, dtype)


def total(problem: Problem, x: Array, kept: Array | None) -> Array:
    dtype = _FLOAT64 if is_float(x.dtype) else problem.out_dtype
    return fold(_only(x, kept, 0), problem.axes, np.add, 0, dtype)


def mean(problem: Problem, x: Array, kept: Array | None) -> Array:
    count = divisors(problem)
    if kept is not None:
        count = np.maximum(count - fold(~kept, problem.axes, np.add, 0, _INT64), 1)
        x = _only(x, kept, 0)
    if is_float(x.dtype):
        return np.asarray(fold(x, problem.axes, np.add, 0, _FLOAT64) / count.astype(_FLOAT64))
    if int(count.max()) * 2 ** (8 * x.itemsize) < 2**52:
        # A float64 quotient of such numbers is too close to the true one to round differently.
        return np.asarray(np.rint(fold(x, problem.axes, np.add, 0, _INT64) / count))
    wide = x.astype(np.uint64 if x.dtype.kind == "u" else _INT64, copy=False)
    high, low = (fold(half, problem.axes, np.add, 0, wide.dtype) for half in divmod(wide, 2**32))
    exact = high.astype(object) * 2**32 + low.astype(object)
    quotient, twice_rest = exact // count, exact % count * 2
    rounds_up = (twice_rest > count) | ((twice_rest == count) & (quotient % 2 == 1))
    return np.asarray(quotient + rounds_up)


def divisors(problem: Problem) -> Array:
    """The taps that each window's mean counts, shaped to broadcast over the output."""
    inclusive = problem.mode == "average_inclusive"
    tables = (axis.windows() for axis in problem.axes)
    d, h, w = (table.padded if inclusive else table.count for table in tables)
    # Three padded kernels can pass 2**63 taps.
    kind = object if int(d.max()) * int(h.max()) * int(w.max()) >= 2**62 else _INT64
    return np.asarray(d.astype(kind)[:, None, None, None] * h[:, None, None] * w[:, None])


def _range(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind == "b":
        return False, True
    return (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _only(x: Array, kept: Array | None, neutral: Any) -> Array:
    return x if kept is None else np.where(kept, x, np.array(neutral, x.dtype))
