"""The one interface behind which every back end computes."""

from typing import Any, NamedTuple, Protocol

from poolq_shared.pooling.problem import Problem

STRAY_INDEX = (
    "an index lies outside its window; give the indices of the same pooling, in the same index_mode"
)


class Operands(NamedTuple):
    """The arrays of a problem, in the back end's own memory.

    Each has five axes, C order, native byte order and at least one element. Each is aligned to
    its element and no further. `x` may be read-only; `y` comes uninitialised and overlaps nothing.
    """

    x: Any
    y: Any
    mask: Any = None  # Of bool, shaped like `x` but for its last axis. Any byte but 0 keeps.
    indices: Any = None  # Of `problem.out_shape`. Forward fills them, and backward reads them.


class Backend(Protocol):
    def run(self, problem: Problem, operands: Operands, threads: int = 1) -> str:
        """Fills `operands.y` on at most `threads` CPU threads, and names the kernel that ran.

        Backward raises OutOfBounds(STRAY_INDEX) for an index outside its window.
        """
