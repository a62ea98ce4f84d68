"""The strategies for any window: kernels/teams.cu.

"windows" gives each window a thread, "teams" several, and "parts" several blocks.
"""

import math

from poolq_shared.pooling.plan import Problem
from poolq_worker.engine.cuda.recipe import Hardware, KernelCall, Recipe, build
from poolq_worker.engine.cuda.reducers import reducer_for
from poolq_worker.engine.cuda.reshaping import flattened
from poolq_worker.engine.cuda.sizes import WARP, Divisor, divide_up, most_inside, pack_along

_BLOCK = 256
# CUDA's limit on a grid's y.
_MAX_PARTS = 65535
# The bytes that a thread should have in flight, and the fewest and most loads that carry them.
_FLIGHT_BYTES = 64
_MIN_BATCH, _MAX_BATCH = 4, 16
# The taps that each thread must be left with, for a split to pay for its second launch.
_PART_TAPS = 32
# A float64 sum of this many terms errs by under 1e-12, so no thread adds more one by one.
_LONGEST_CHAIN = 4096
# Threads for each processor: those that run at once, and enough waves that the last, part-filled
# one matters little.
_ONE_WAVE, _MANY_WAVES = 1024, 4096
# Lone threads read rows as short as this from the same few sectors as their neighbours.
_SHORT_ROW_BYTES = 64
# The widest pack whose states fit the 48 KB of shared memory with room for several blocks.
_MAX_CHANNELS, _STATE_BYTES = 8, 128


def recipe(problem: Problem, target: Hardware) -> Recipe:
    problem = flattened(problem)
    reducer = reducer_for(problem)
    d, h, w = problem.axes
    widest = target.widest(problem.dtype)
    pack = pack_along(problem, widest)
    along = pack > 0
    if not along:
        room = min(_MAX_CHANNELS, _STATE_BYTES // reducer.state_bytes)
        pack = math.gcd(widest, problem.inner, 1 << room.bit_length() - 1)
    taps_w = most_inside(w) // (pack if along else 1)
    taps = most_inside(d) * most_inside(h) * taps_w
    windows = problem.outer * d.out * h.out * w.out
    packs = divide_up(problem.inner, pack)
    channel_blocks = divide_up(packs, WARP)
    width = divide_up(packs, channel_blocks)
    batch = min(_MAX_BATCH, _FLIGHT_BYTES // (pack * problem.dtype.itemsize))
    if taps < 2 * batch or reducer.effort > 2:
        batch = _MIN_BATCH
    # A team reads a window's row in whole lines of memory, as lone threads would not.
    is_short = most_inside(w) * problem.inner * problem.dtype.itemsize <= _SHORT_ROW_BYTES
    to_coalesce = 1 if is_short else min(taps_w, WARP // width)
    spare = _spare(windows * packs, width, target)
    team, parts = _share(taps, width, batch, to_coalesce, spare)
    depth = _BLOCK // (width * team)

    only_mask = not problem.skip_nan and problem.nodata is None
    by_pixel = only_mask and problem.mask_inner == 1 < problem.inner
    divisors = map(Divisor, (width, channel_blocks, most_inside(h), taps_w))
    constants: dict[str, int | str] = {
        "REDUCER": reducer.type,
        "BLOCK": _BLOCK,
        "BATCH": batch,
        "ALONG": int(along),
        "BY_PIXEL": int(by_pixel),
        "PACK": pack,
    }
    code = build("teams.cu", problem, target, [windows, taps, team, parts, *divisors], constants)
    grid = (divide_up(windows, depth) * channel_blocks, parts)
    step = KernelCall("teams", grid, (width * team, depth))
    if parts == 1:
        name = "cuda.teams" if team > 1 else "cuda.windows"
        return Recipe(name, *code, (step,))
    outputs = windows * problem.inner
    joiners = min(_BLOCK, 1 << (parts - 1).bit_length())
    join = KernelCall("join", (divide_up(outputs * joiners, _BLOCK),), (_BLOCK // joiners, joiners))
    scratch = outputs * parts * reducer.state_bytes
    return Recipe("cuda.parts", *code, (step, join), scratch)


def _spare(outputs: int, width: int, target: Hardware) -> int:
    """The threads for each output that keep the GPU busy. Many waves do not pay for a split."""
    one, many = (each * target.processors // outputs for each in (_ONE_WAVE, _MANY_WAVES))
    return many if many < 2 * (_BLOCK // width) else one


def _share(taps: int, width: int, batch: int, to_coalesce: int, spare: int) -> tuple[int, int]:
    """The threads of a block that share a window, and the blocks that do."""
    for_accuracy = divide_up(taps, _LONGEST_CHAIN)
    members = max(for_accuracy, min(max(to_coalesce, spare), taps // batch))
    team = 1 << min(members, _BLOCK // width).bit_length() - 1
    parts = max(divide_up(for_accuracy, team), min(spare, taps // _PART_TAPS) // team)
    return team, min(parts, _MAX_PARTS)
