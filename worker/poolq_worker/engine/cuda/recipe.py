"""`Recipe`: which kernels run a problem, and how. Making one needs no GPU."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.pooling.problem import Problem
from poolq_worker.engine.cuda.context import context_constants, write_settings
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


class Target(NamedTuple):
    """What a strategy knows besides the problem."""

    alignment: int  # A power of two, up to 16, that divides the address of every operand.
    processors: int
    dedicated: bool  # Whether the kernel will serve this problem alone, with constant sizes.

    def widest(self, dtype: DType) -> int:
        """The elements that one instruction can move."""
        return max(1, self.alignment // dtype.itemsize)


class Program(NamedTuple):
    """A .cu file, and the values of its parameters: numbers and the names of types."""

    file: str
    constants: tuple[tuple[str, int | str], ...]

    def source(self) -> str:
        defines = (f"#define {name} {value}" for name, value in self.constants)
        return "\n".join((*defines, *map(_read, (*_HEADERS, self.file))))


class Step(NamedTuple):
    kernel: str
    grid: Dimensions
    block: Dimensions
    shared_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Recipe:
    """Each step is called with the operands, the scratch and then `arguments`."""

    name: str
    program: Program
    arguments: tuple[Array, Array]  # The sizes and the settings.
    steps: tuple[Step, ...]
    scratch_bytes: int = 0
    # Whether the scratch is instead a flag for a stray index, which only the first step may set.
    finds_strays: bool = False


def build(
    file: str,
    problem: Problem,
    target: Target,
    fields: list[int | Divisor],
    constants: dict[str, int | str],
) -> tuple[Program, tuple[Array, Array]]:
    """A recipe's program and arguments, from the file's own `fields` of sizes and `constants`."""
    sizes = write_sizes(problem, fields, target.dedicated)
    every = {
        "ALIGNMENT": target.alignment,
        **sizes.constants,
        **context_constants(problem),
        **constants,
    }
    return Program(file, tuple(every.items())), (sizes.argument, write_settings(problem))


@cache
def _read(name: str) -> str:
    return (files("poolq_worker.engine.cuda") / "kernels" / name).read_text()
