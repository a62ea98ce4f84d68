"""`Recipe`: which kernels run a problem, and how. Making one needs no GPU."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from poolq_shared.arrays.dtypes import NAMES, Array, DType
from poolq_shared.pooling.plan import Problem
from poolq_worker.engine.cuda.sizes import Divisor, write_sizes

_HEADERS = (
    "numbers.cuh",
    "packs.cuh",
    "geometry.cuh",
    "context.cuh",
    "reducers.cuh",
    "powers.cuh",
    "folds.cuh",
    "outputs.cuh",
    "gradients.cuh",
)

Dimensions = tuple[int, ...]


class Hardware(NamedTuple):
    """What a strategy knows besides the problem."""

    alignment: int  # A power of two, up to 16, that divides the address of every operand.
    processors: int
    dedicated: bool  # Whether the kernel will serve this problem alone, with constant sizes.
    shared_bytes: int = 2**16  # Of one processor.
    mask_bytes: int = 1  # Of one element. Making a tokenizer's mask bool would take a kernel more.

    def widest(self, dtype: DType) -> int:
        """The elements that one instruction can move."""
        return max(1, self.alignment // dtype.itemsize)


class Program(NamedTuple):
    """A .cu file, and the values of its parameters: numbers and the names of types."""

    file: str
    constants: tuple[tuple[str, int | str], ...]
    headers: tuple[str, ...] = _HEADERS

    def source(self) -> str:
        defines = (f"#define {name} {value}" for name, value in self.constants)
        return "\n".join((*defines, *map(_read, (*self.headers, self.file))))


class KernelCall(NamedTuple):
    kernel: str
    grid: Dimensions
    block: Dimensions
    shared_bytes: int = 0
    shared_percent: int = 0  # Of the most that a processor offers; 0 leaves it to the driver.


@dataclass(frozen=True, slots=True)
class Recipe:
    """Each step is called with the operands, the scratch and then `arguments`."""

    name: str
    program: Program
    arguments: tuple[Array, Array]  # The sizes and the settings.
    steps: tuple[KernelCall, ...]
    scratch_bytes: int = 0
    # Whether the scratch is instead a flag for a stray index, which only the first step may set.
    finds_strays: bool = False


def build(
    file: str,
    problem: Problem,
    target: Hardware,
    fields: list[int | Divisor],
    constants: dict[str, int | str],
) -> tuple[Program, tuple[Array, Array]]:
    """A recipe's program and arguments, from the file's own `fields` of sizes and `constants`."""
    sizes = write_sizes(problem, fields, target.dedicated)
    every = {
        "ALIGNMENT": target.alignment,
        "FLAG": f"uint{8 * target.mask_bytes}",
        **sizes.constants,
        **context_constants(problem),
        **constants,
    }
    return Program(file, tuple(every.items())), (sizes.argument, write_settings(problem))


@cache
def _read(name: str) -> str:
    return (files("poolq_worker.engine.cuda") / "kernels" / name).read_text()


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
