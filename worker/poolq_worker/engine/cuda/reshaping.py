"""Other axes for the same problem. Memory order, results and indices all stay as they are."""

from dataclasses import replace

from poolq_shared.pooling.plan import Problem
from poolq_shared.pooling.windows import Axis
from poolq_worker.engine.cuda.sizes import is_even

# Up to this many channels, one thread takes them all, and packs run across elements.
FLAT_CHANNELS = 4


def with_rows(problem: Problem, is_flat: bool = False) -> Problem:
    """Gives a 1-D problem rows: its own elements if they are wide and not flat, or its signals."""
    d, h, w = problem.axes
    if (d, h) != (Axis(), Axis()):
        return problem
    if problem.inner > FLAT_CHANNELS and not is_flat:
        return replace(problem, axes=(d, w, h))
    if problem.index_mode == "image":  # Its indices would count across signals.
        return problem
    return replace(problem, outer=1, axes=(d, Axis(problem.outer, problem.outer), w))


def as_forward(problem: Problem) -> Problem | None:
    """The forward problem that equals this backward one, if there is one.

    At stride 1, the windows that hold an element are themselves a window over the gradient.
    """
    if problem.index_mode or any(
        a.adaptive or a.stride > 1 or a.dilation > 1 for a in problem.axes
    ):
        return None
    mode = problem.mode
    if mode != "sum":
        # A sum of float64 gradients could overflow where the sum of their shares does not.
        if problem.dtype.itemsize == 8 or not is_even(problem, mode == "average_inclusive"):
            return None
        mode = "average_inclusive"
    d, h, w = (
        Axis(a.out, a.size, a.kernel, 1, 1, a.kernel - 1 - a.before, a.size + a.before - a.out)
        for a in problem.axes
    )
    return replace(problem, mode=mode, axes=(d, h, w), backward=False)


def flattened(problem: Problem) -> Problem:
    """Joins W to H while a window takes whole rows, so that a global pooling has one axis."""
    d, h, w = problem.axes
    for _ in range(2):
        whole = w.out == 1 and w.kernel == w.size and w.dilation == 1 and not w.clipped
        if not whole or h.adaptive or h.dilation > 1:
            break
        n = w.size
        w = Axis(h.size * n, h.out, h.kernel * n, h.stride * n, 1, h.before * n, h.after * n)
        d, h = Axis(), d
    return replace(problem, axes=(d, h, w))
