"""Each mode, as folds of the input."""

from collections.abc import Callable
from typing import Any

import numpy as np

from poolq_shared.dtypes import DTYPES, Array, DType, is_float
from poolq_shared.problem import Problem
from poolq_worker.engine.numpy.folding import fold

_FLOAT64, _INT64 = DTYPES["float64"], DTYPES["int64"]


def _lowest(dtype: DType) -> Any:
    if dtype.kind == "b":
        return False
    return -np.inf if is_float(dtype) else np.iinfo(dtype).min


def _max(problem: Problem, x: Array) -> Array:
    dtype = DTYPES["float32"] if is_float(x.dtype) and x.itemsize == 2 else x.dtype
    return fold(x.astype(dtype, copy=False), problem.axes, np.maximum, _lowest(dtype), dtype)


def _divisors(problem: Problem) -> Array:
    """What each window's sum is divided by, shaped to broadcast over the output."""
    inclusive = problem.mode == "average_inclusive"
    tables = (axis.windows() for axis in problem.axes)
    d, h, w = (table.padded if inclusive else table.count for table in tables)
    # Three padded kernels can pass 2**63 taps.
    kind = object if int(d.max()) * int(h.max()) * int(w.max()) >= 2**62 else _INT64
    counts: Array = d.astype(kind)[:, None, None, None] * h[:, None, None] * w[:, None]
    return counts


def _average(problem: Problem, x: Array) -> Array:
    count = _divisors(problem)
    if is_float(x.dtype):
        mean: Array = fold(x, problem.axes, np.add, 0, _FLOAT64) / count.astype(_FLOAT64)
        return mean
    if int(count.max()) * 2 ** (8 * x.itemsize) < 2**52:
        # A float64 quotient of such numbers is too close to the true one to round differently.
        mean = fold(x, problem.axes, np.add, 0, _INT64) / count
        np.rint(mean, out=mean)
        return mean
    wide = x.astype(np.uint64 if x.dtype.kind == "u" else _INT64, copy=False)
    high, low = (fold(half, problem.axes, np.add, 0, wide.dtype) for half in divmod(wide, 2**32))
    total = high.astype(object) * 2**32 + low.astype(object)
    quotient, twice_rest = total // count, total % count * 2
    rounds_up = (twice_rest > count) | ((twice_rest == count) & (quotient % 2 == 1))
    return np.asarray(quotient + rounds_up)


REDUCERS: dict[str, Callable[[Problem, Array], Array]] = {
    "max": _max,
    "average": _average,
    "average_inclusive": _average,
}
