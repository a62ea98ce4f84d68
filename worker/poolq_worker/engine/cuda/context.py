"""Writes a problem's types and settings in the form that kernels/context.cuh reads."""

import numpy as np

from poolq_shared.arrays.dtypes import NAMES, Array, DType
from poolq_shared.pooling.problem import Problem

# Beyond these, no result changes, and within them a power's exponent stays a normal double.
_LOWEST_P, _HIGHEST_P = 1e-30, 1e30


def context_constants(problem: Problem) -> dict[str, int | str]:
    masks = {1: "pixel_mask", problem.inner: "element_mask", 0: "no_mask"}
    return {
        "IN": _element(problem.dtype),
        "OUT": _element(problem.out_dtype),
        "NUMBER": "uint8" if problem.index_dtype is None else _element(problem.index_dtype),
        "INDEX_MODE": f"{problem.index_mode or 'no'}_indices",
        "MASK_MODE": masks[problem.mask_inner],
        "SKIP_NAN": int(problem.skip_nan),
        "NODATA": int(problem.nodata is not None),
    }


def write_settings(problem: Problem) -> Array:
    """A kernel's `Settings`, as one opaque element that CuPy passes by value."""
    fields = (
        np.array(min(max(problem.p, _LOWEST_P), _HIGHEST_P), np.float64),
        np.array(problem.nodata or 0, problem.dtype),
        np.array(problem.fill, problem.out_dtype),
    )
    data = b"".join(field.tobytes().ljust(8, b"\0") for field in fields)
    return np.frombuffer(data, f"V{len(data)}").copy()


def _element(dtype: DType) -> str:
    return "uint8" if dtype.kind == "b" else NAMES[dtype]
