"""`Recipe`: which kernels run a problem, and how. Making one needs no GPU."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from poolq_shared.dtypes import Array

_HEADERS = ("numbers.cuh", "reducers.cuh", "packs.cuh", "geometry.cuh")

Dimensions = tuple[int, ...]


class Target(NamedTuple):
    """What a strategy knows besides the problem."""

    alignment: int  # A power of two, up to 16, that divides the address of every operand.
    processors: int
    dedicated: bool  # Whether the kernel will serve this problem alone, with constant sizes.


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


@dataclass(frozen=True, slots=True)
class Recipe:
    """Each step is called with the input, the output, `sizes` and, unless None, the scratch."""

    name: str
    program: Program
    sizes: Array
    steps: tuple[Step, ...]
    scratch_bytes: int | None = None


@cache
def _read(name: str) -> str:
    return (files("poolq_worker.engine.cuda") / "kernels" / name).read_text()
