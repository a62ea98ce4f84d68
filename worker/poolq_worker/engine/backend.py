"""The one interface behind which every back end computes."""

from typing import Any, NamedTuple, Protocol

from poolq_shared.problem import Problem


class Operands(NamedTuple):
    """The arrays of a problem, in the back end's own memory.

    Each has five axes, C order, native byte order and at least one element. Each is aligned to
    its element and no further. `x` may be read-only; `y` comes uninitialised and overlaps nothing.
    """

    x: Any
    y: Any


class Backend(Protocol):
    def run(self, problem: Problem, operands: Operands, threads: int = 1) -> str:
        """Fills `operands.y` on at most `threads` CPU threads, and names the kernel that ran."""
