"""The reducer of kernels/reducers.cuh that serves a problem, with the narrowest safe types."""

import math
from collections.abc import Callable
from typing import NamedTuple

from poolq_shared.dtypes import NAMES, is_float
from poolq_shared.problem import Problem
from poolq_worker.engine.cuda.sizes import most_inside

# A float32 sum of this many float16 values errs by under an eighth of a float16's last place.
_FLOAT32_TAPS = 1024


class Reducer(NamedTuple):
    type: str
    state_bytes: int
    counts_padding: bool = False


def reducer_for(problem: Problem) -> Reducer:
    return _REDUCERS[problem.mode](problem)


def _max(problem: Problem) -> Reducer:
    element = "uint8" if problem.dtype.kind == "b" else NAMES[problem.dtype]
    return Reducer(f"Max<{element}>", max(4, problem.dtype.itemsize))


def _average(problem: Problem) -> Reducer:
    element, inclusive = NAMES[problem.dtype], problem.mode == "average_inclusive"
    elements = math.prod(map(most_inside, problem.axes))
    count = math.prod(axis.kernel for axis in problem.axes) if inclusive else elements
    if is_float(problem.dtype):
        # Even a short float32 sum of float32 or bfloat16 values can overflow where the mean fits.
        bits = 32 if element == "float16" and count <= _FLOAT32_TAPS else 64
        total, divisor = f"float{bits}", "uint32" if count < 2**32 else "float64"
    else:
        largest = max(elements << 8 * problem.dtype.itemsize, 2 * count)
        bits = next(bits for bits in (32, 64, 128) if largest < 2**bits)
        total, divisor = f"{'u' if problem.dtype.kind == 'u' else ''}int{bits}", f"uint{bits}"
    return Reducer(f"Average<{element}, {total}, {divisor}, {inclusive:d}>", bits // 8, inclusive)


_REDUCERS: dict[str, Callable[[Problem], Reducer]] = {
    "max": _max,
    "average": _average,
    "average_inclusive": _average,
}
