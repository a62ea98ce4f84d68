"""The strategy for short windows that lie end to end in memory: kernels/runs.cu."""

from poolq_shared.pooling.plan import Problem
from poolq_shared.pooling.windows import Axis
from poolq_worker.engine.cuda.recipe import Hardware, KernelCall, Recipe, build
from poolq_worker.engine.cuda.reducers import reducer_for
from poolq_worker.engine.cuda.reshaping import flattened
from poolq_worker.engine.cuda.sizes import Divisor, divide_up, pack_along

_BLOCK = 128
# The bytes that a block stages.
_STAGED_BYTES = 2**14
# A shorter window is unrolled whole, and a longer one keeps a team's loads in whole lines.
# A block so holds a multiple of 16 windows, and begins on a pack's edge.
_MIN_TAPS, _MAX_BYTES = 9, 1024


def fits(problem: Problem) -> bool:
    d, h, w = flattened(problem).axes
    if (d, h) != (Axis(), Axis()) or problem.inner > 1 or w.adaptive or w.dilation > 1:
        return False
    abutting = w.before == 0 and w.out * w.kernel == w.size and (w.out == 1 or w.stride == w.kernel)
    return abutting and _MIN_TAPS <= w.kernel <= _MAX_BYTES // problem.dtype.itemsize


def suits(problem: Problem, target: Hardware) -> bool:
    """Whether a team would be slower: with narrow loads, or with costly lanes left idle."""
    if not fits(problem):
        return False
    pack = pack_along(flattened(problem), target.widest(problem.dtype))
    return pack * problem.dtype.itemsize < 16 or reducer_for(problem).effort > 2


def recipe(problem: Problem, target: Hardware) -> Recipe:
    problem = flattened(problem)
    w, itemsize = problem.axes[2], problem.dtype.itemsize
    windows, pack = problem.outer * w.out, target.widest(problem.dtype)
    room = min(_BLOCK, _STAGED_BYTES // (w.kernel * itemsize))
    block_windows = 1 << room.bit_length() - 1
    team = _BLOCK // block_windows
    constants: dict[str, int | str] = {
        "REDUCER": reducer_for(problem).type,
        "BLOCK": _BLOCK,
        "PACK": pack,
        "BATCH": _STAGED_BYTES // (_BLOCK * pack * itemsize),
    }
    fields: list[int | Divisor] = [windows, block_windows, team]
    code = build("runs.cu", problem, target, fields, constants)
    grid, staged = divide_up(windows, block_windows), block_windows * w.kernel * itemsize
    return Recipe("cuda.runs", *code, (KernelCall("runs", (grid,), (block_windows, team), staged),))
