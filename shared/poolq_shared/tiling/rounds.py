"""Cuts a pyramid into rounds, whose tiles each make several levels from one read.

A tile writes the levels whose chunks it completes, and leaves the next in scratch. The following
round begins with that one, which is small.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from poolq_shared.arrays.boxes import Shape
from poolq_shared.formats.chunking import Chunking
from poolq_shared.limits import MAX_FILE_BYTES
from poolq_shared.pooling.plan import Plan
from poolq_shared.pooling.plan import plan as plan_of
from poolq_shared.pooling.pooling import pooling_to_dict
from poolq_shared.tiling.blueprint import Destination, Output
from poolq_shared.tiling.sizing import TILE_BYTES, choose_grid
from poolq_shared.tiling.tiles import Grid, uncut_axes

# A tile grows until the next round has no more than this share of its input to read.
_MOST_LEFT = 1 / 32
# Such a tile is read in blocks, and holds only its smaller levels whole.
_LARGEST_TILE_BYTES = 8 * TILE_BYTES
_LARGEST_BLOCK_BYTES = 4 * TILE_BYTES
# A shorter run of a plain file costs as much as one of this length.
_RUN_BYTES = 2**15
# With this many of the source's chunks on an axis, those that a tile shares no longer matter.
_ENOUGH_CHUNKS = 16


class Level(NamedTuple):
    plan: Plan  # For the first, the plan that copies the input.
    chunking: Chunking
    array: int | str | None  # None if it is there already.


class Reading(NamedTuple):
    """How a round gets its input."""

    memory: int
    chunks: Shape | None = None  # Of the source, as `Source` has them.
    is_streamed: bool = False  # Whether each tile travels whole.
    at_once: bool = False  # Whether one tile has to read it all.
    is_remote: bool = False  # Whether the input or the output lies at a URL.


def outputs_of_pyramid(levels: Sequence[Level], reading: Reading) -> list[Output]:
    outputs: list[Output] = []
    while levels:
        first = levels[0]
        depth, grid = _grids(tuple(each._replace(array=0) for each in levels), reading)
        if first.array is not None or depth:
            to: Destination = "nowhere" if first.array is None else "output"
            outputs.append(
                Output(_described(first.plan), grid, copies=True, to=to, array=first.array or 0)
            )
        for plan, (chunks, shards), array in levels[1:depth]:
            outputs.append(
                Output(
                    _described(plan), Grid((), chunks, None, shards), follows=True, array=array or 0
                )
            )
        if levels := levels[max(depth, 1) :]:
            plan = levels[0].plan
            # Where not even the next level fits in a tile, it takes a round of its own.
            own = (
                Grid((), ())
                if depth
                else choose_grid(
                    plan, plan.output_shape, reading.memory, None, first.chunking.chunks
                )
            )
            outputs.append(Output(_described(plan), own, follows=bool(depth), to="scratch"))
            copy = plan_of(
                first.plan.pooling, plan.output_shape, plan.problem.out_dtype, MAX_FILE_BYTES
            )
            levels = [levels[0]._replace(plan=copy), *levels[1:]]
        reading = reading._replace(chunks=None, at_once=False)
    return outputs


@lru_cache(maxsize=64)
def _grids(levels: tuple[Level, ...], reading: Reading) -> tuple[int, Grid]:
    """How many levels a round writes, and its grid. 0 if it writes one, and leaves no scratch."""
    shape, itemsize = levels[0].plan.output_shape, levels[0].plan.problem.out_dtype.itemsize
    budget = min(TILE_BYTES, reading.memory // 4) // itemsize
    block_limit = min(_LARGEST_BLOCK_BYTES, reading.memory // 4) // itemsize
    tile_limit = (
        block_limit
        if reading.is_streamed
        else min(_LARGEST_TILE_BYTES, reading.memory // 2) // itemsize
    )
    source = reading.chunks or _runs(shape, itemsize)
    # Decoding a chunk many times costs more than a large block does.
    most = reading.memory // 4 // itemsize if reading.chunks else 0
    factors = list(itertools.accumulate((_strides(each.plan) for each in levels), _times))
    files = [
        _times(each.chunking.shards or each.chunking.chunks, f)
        for each, f in zip(levels, factors, strict=True)
    ]

    uncut = uncut_axes(levels[-1].plan)
    pixel = tuple(size if at in uncut else 1 for at, size in enumerate(shape))

    def option(written: int, made: int) -> _Option:
        block = _common(shape, levels[0].chunking.chunks, factors[made], pixel)
        unit = shape if reading.at_once else _common(shape, block, *files[: written + 1])
        left = 0 if written == len(levels) - 1 else 1 / math.prod(factors[made])
        return _Option(
            made + (not left), block, _aligned(unit, source, shape, tile_limit, most), left
        )

    best = option(0, 0)
    least_block, least_tile = (
        math.prod(best.block),
        0 if reading.is_streamed else math.prod(best.tile),
    )
    for written in range(len(levels)):
        deeper = option(written, min(written + 1, len(levels) - 1))
        room = max(tile_limit if best.left > _MOST_LEFT else budget, least_tile)
        if math.prod(deeper.tile) > room or math.prod(deeper.block) > max(block_limit, least_block):
            break
        best = deeper
    tile = _grown(best.tile, shape, budget)
    # A block this small stays in the cache, and the allocator reuses its memory without zeroing it.
    # But a store's requests overlap only within a block.
    room = budget // (2 if reading.is_remote else 4)
    block = _grown(_aligned(best.block, source, tile, block_limit, most), tile, room)
    return best.depth, Grid(tile, levels[0].chunking.chunks, None, levels[0].chunking.shards, block)


class _Option(NamedTuple):
    depth: int
    block: Shape
    tile: Shape
    left: float  # The share of its input that the next round reads.


def _described(plan: Plan) -> dict[str, Any]:
    return pooling_to_dict(plan.pooling)


def _strides(plan: Plan) -> Shape:
    axes = plan.axes
    return tuple(axes[at].stride if at in axes else 1 for at in range(len(plan.fine_shape)))


def _times(one: Shape, other: Shape) -> Shape:
    return tuple(map(operator.mul, one, other))


def _common(shape: Shape, *units: Shape) -> Shape:
    """The smallest box that holds whole ones of each, or that reaches the edge."""
    return tuple(
        max(1, min(size, math.lcm(*sizes))) for size, *sizes in zip(shape, *units, strict=True)
    )


def _runs(shape: Shape, itemsize: int) -> Shape:
    """What a plain file has for chunks."""
    runs: Shape = ()
    for size in reversed(shape):
        runs = (max(1, min(size, _RUN_BYTES // (math.prod(runs) * itemsize))), *runs)
    return runs


def _aligned(unit: Shape, source: Shape, shape: Shape, limit: int, most: int) -> Shape:
    """Takes more units, until it ends where the source's chunks do or has `limit` elements.

    To hold one chunk of the source, it may have `most`.
    """
    steps = list(unit)
    while axes := [
        at
        for at, step in enumerate(steps)
        if step < min(shape[at], _ENOUGH_CHUNKS * source[at]) and step % source[at]
    ]:
        at = min(axes, key=lambda at: steps[at] / source[at])
        longer = min(steps[at] + unit[at], shape[at])
        if math.prod(steps) // steps[at] * longer > max(
            limit, most if steps[at] < source[at] else 0
        ):
            break
        steps[at] = longer
    return tuple(steps)


def _grown(unit: Shape, shape: Shape, budget: int) -> Shape:
    """As many units as the budget has room for, along the last axes first."""
    steps = list(unit)
    for at in reversed(range(len(shape))):
        steps[at] = max(1, min(shape[at], steps[at] * max(1, budget // math.prod(steps))))
    return tuple(steps)
