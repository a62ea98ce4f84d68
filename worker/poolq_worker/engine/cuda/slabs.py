"""The strategy for overlapping windows of any rank and channels: kernels/slabs.cu."""

import math
from dataclasses import replace

from poolq_shared.pooling.plan import Problem
from poolq_shared.pooling.windows import Axis
from poolq_worker.engine.cuda.recipe import Hardware, KernelCall, Recipe, build
from poolq_worker.engine.cuda.reducers import sliding_reducer
from poolq_worker.engine.cuda.reshaping import FLAT_CHANNELS, with_rows
from poolq_worker.engine.cuda.sizes import WARP, Divisor, axis_constants, divide_up
from poolq_worker.engine.cuda.slab_sizes import RESERVED_BYTES, THREADS, slabs_of

_MAX_KERNEL = 64
# How many more windows than one hold an element, summed over the axes, for the passes to pay.
_SHARED_TAPS = 6
# A disjoint window of more taps has a team, whose loads are not whole lines.
_LONG_KERNEL = 8
# Blocks that need few registers would otherwise crowd in, until shared memory had taken the whole
# cache that holds their loads in flight.
_SHARED_PERCENT = 55
# The widest load.
_PACK_BYTES = 16


def fits(problem: Problem, target: Hardware) -> bool:
    plain = all(
        not a.adaptive and a.dilation == 1 and a.stride <= a.kernel <= _MAX_KERNEL
        for a in problem.axes
    )
    return plain and any(slabs_of(_by_planes(problem), target))


def suits(problem: Problem, target: Hardware) -> bool:
    """Whether `columns` would repeat much work, or read its rows in scraps.

    A tile follows the problem's sizes, so only a dedicated kernel is worth compiling.
    """
    d, h, w = with_rows(problem, _is_ragged(problem)).axes
    if not target.dedicated or w.out == 1:
        return False
    shared = sum(a.kernel / a.stride - 1 for a in (d, h, w) if a.out > 1)
    if problem.dtype.itemsize < 4 or sliding_reducer(problem).effort > 1:
        pays = shared >= 2 * _SHARED_TAPS
    elif problem.inner <= FLAT_CHANNELS:
        is_unaligned = problem.inner == 3 and (w.size % 2 or shared > 0)
        is_wide = w.out >= WARP and (h.kernel > 1 or shared > 0)
        is_long = w.kernel > _LONG_KERNEL and (is_wide or problem.inner > 1)
        is_deep = d.stride < d.kernel and w.size % WARP
        pays = shared > 0 if w.stride == 1 or is_deep else shared >= _SHARED_TAPS / 2
        pays = bool(pays or is_unaligned or is_long)
    elif _is_ragged(problem):
        pays = shared > 0
    else:
        pays = shared >= (_SHARED_TAPS / 2 if d.stride < d.kernel else _SHARED_TAPS)
    return pays and fits(problem, target)


def recipe(problem: Problem, target: Hardware) -> Recipe:
    problem = _by_planes(problem)
    slab = min(slabs_of(problem, target), key=lambda each: each.cost(target))
    block, counts = slab.block(target), slab.counts
    constants: dict[str, int | str] = {
        **sliding_reducer(problem).constants(problem),
        "BLOCK": block,
        "RESIDENT": THREADS // block,
        "LOAD_BATCH": slab.batch(block),
        **axis_constants(problem, kernel="DHW", stride="DHW"),
        "ITEMS": slab.items,
        "TILE_D": slab.d,
        "TILE_H": slab.h,
        "TILE_W": slab.w,
        "CHANNELS": slab.channels,
        "RUN_W": slab.run,
        "WIDE_PITCH": slab.wide_pitch,
        "NARROW_PITCH": slab.narrow_pitch,
        "DIRECT": int(slab.is_direct),
    }
    fields: list[int | Divisor] = [problem.outer, *map(Divisor, counts[:0:-1])]
    code = build("slabs.cu", problem, target, fields, constants)
    needed = THREADS // block * (slab.shared_bytes + RESERVED_BYTES)
    percent = max(_SHARED_PERCENT, divide_up(100 * needed, target.shared_bytes))
    step = KernelCall("slabs", (math.prod(counts),), (block,), slab.shared_bytes, percent)
    return Recipe("cuda.slabs", *code, (step,))


def _by_planes(problem: Problem) -> Problem:
    """Makes rows the first axis where there is no depth, since that is reduced as it is loaded."""
    d, h, w = (problem := with_rows(problem, _is_ragged(problem))).axes
    return replace(problem, axes=(h, d, w)) if d == Axis() else problem


def _is_ragged(problem: Problem) -> bool:
    """Whether its pixels are short and hold no whole packs, so that only rows are read well."""
    return problem.inner < 2 * WARP and problem.inner * problem.dtype.itemsize % _PACK_BYTES > 0
