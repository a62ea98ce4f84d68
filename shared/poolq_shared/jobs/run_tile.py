"""Runs tiles, for a worker, for a producer that streams, and for `--direct`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from msgspec.structs import replace

from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Box, Shape
from poolq_shared.arrays.dtypes import Array, contiguous
from poolq_shared.formats.interface import WritableArray
from poolq_shared.host import threads
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.pooling.effort import first_of
from poolq_shared.pooling.plan import Plan
from poolq_shared.profile import Stage, Stopwatch, totals
from poolq_shared.tiling.assembly import Assembly
from poolq_shared.tiling.blueprint import Image
from poolq_shared.tiling.levels import needed, share_of, shares
from poolq_shared.tiling.siblings import narrowed
from poolq_shared.tiling.tiles import Tile, TileSource, holding

# Pools one tile on some device. It gives no arrays if it has sent the tile elsewhere.
PoolTile = Callable[[Sequence[Plan], Tile, TileSource], tuple[Sequence[Array], Sequence[Stage]]]
# Opens one image of a blueprint, or else the job's one input.
OpenSource = Callable[[Image | None], AbstractContextManager[TileSource]]


def run_tile(
    plans: Sequence[Plan],
    tile: Tile,
    open_source: OpenSource,
    pool: PoolTile,
    into: Assembly | None = None,
    *,
    in_blocks: bool = True,
    turn: AbstractContextManager[Any] | None = None,
) -> tuple[Sequence[Array], list[Stage]]:
    """Reads a tile's part of the input once, pools it, and perhaps puts it `into` its outputs.

    A tile of a pyramid holds `turn` while it works, but not while it waits for its writes.
    """
    step = into.steps[tile.step] if into else None
    if into and step and tile.step and step.image is None:
        open_source = into.level_before(tile.step).opened
    opened = open_source(step.image if step else None)
    if isinstance(into, DiskAssembly) and step and step.output.copies:
        return [], _run_levels(tile, opened, pool, into, in_blocks, turn or nullcontext())
    with opened as source:
        source = narrowed(step, source) if step else source
        arrays, stages = map(list[Any], pool(plans, tile, source))
    if into is not None and arrays:
        watch = Stopwatch()
        into.put(tile, arrays)
        stages.append(watch.stage("store", "file"))
    return arrays, stages


def run_rounds(
    assembly: Assembly,
    open_source: OpenSource,
    pool: PoolTile,
    hand_out: Callable[[list[Tile]], bool] = lambda tiles: False,
    most: int | None = None,
) -> list[Stage] | None:
    """Runs the tiles that an output lacks, a round at a time, or the `most` of a round.

    `hand_out` may give a round to other processes. This then returns None, and is to be called
    again once they have finished.
    """
    stages: list[Stage] = []
    while tiles := assembly.pending(most):
        if hand_out(tiles):
            return None
        for at, tile in enumerate(tiles):
            with first_of(len(tiles) - at):
                _, more = run_tile(assembly.plans_of(tile), tile, open_source, pool, assembly)
            stages = totals([*stages, *more])
    return stages


def _run_levels(
    tile: Tile,
    opened: AbstractContextManager[TileSource],
    pool: PoolTile,
    into: DiskAssembly,
    in_blocks: bool,
    turn: AbstractContextManager[Any],
) -> list[Stage]:
    """Its levels are synced together, since a disk takes many files in one go."""
    output, plans = into.steps[tile.step].output, into.plans_of(tile)
    with opened as source:
        with threads.closed_together() as enter, turn:
            own = enter(into.open(tile.step, like=source.file)) if output.to == "output" else None
            block = output.grid.block if in_blocks or not tile.deeper else None
            levels, stages = _copy(plans, tile, block, source, pool, own)
            watch = Stopwatch()

            def write(at: int) -> None:
                box = shares(plans, tile.box)[at + 1]
                enter(into.open(tile.step + at + 1)).write(box, levels[at])

            threads.each(write, range(len(levels)), into.levels_at_once)
        if into.blueprint.others and not tile.step and not tile.number:
            assert source.file is not None
            assert source.file.folder is not None
            into.copy_others(source.file.folder)
    into.mark(tile.step, tile.number)
    if levels:
        into.mark_levels(_below(plans, tile))
    return [*stages, watch.stage("store", "file")]


def _copy(
    plans: Sequence[Plan],
    tile: Tile,
    steps: Shape | None,
    source: TileSource,
    pool: PoolTile,
    writable: WritableArray | None,
) -> tuple[list[Array], list[Stage]]:
    """Writes a level of a pyramid block by block, and gives the tile's share of those below it."""
    own, levels, stages = shares(plans, tile.box)[1:], list[Array](), list[Stage]()
    blocks, is_pooled = list(boxes.cut(tile.box, steps or boxes.shape_of(tile.box))), False
    for block in blocks:
        watch, span = Stopwatch(), needed(plans, block)[0]
        x = contiguous(source.read(span).astype(plans[0].problem.dtype, copy=False))
        stages.append(watch.stage("load", "file"))
        below = _below(plans, replace(tile, box=block)) if tile.deeper else None
        if below and 0 not in boxes.shape_of(below.box):
            with first_of(len(blocks)):
                arrays, more = pool(plans[1:], below, holding(source.shape, x, span))
            is_pooled, stages = True, [*stages, *more]
            if block == tile.box:
                levels = list(arrays)
            else:
                levels = levels or _blank(plans[1:], own)
                for level, whole, part, array in zip(
                    levels, own, shares(plans[1:], below.box), arrays, strict=True
                ):
                    level[boxes.slices(part, whole)] = array
        if writable is not None:
            watch = Stopwatch()
            writable.write(block, x[boxes.slices(block, span)])
            stages.append(watch.stage("store", "file"))
        del x
    return levels if is_pooled else _blank(plans[1:], own), stages


def _below(plans: Sequence[Plan], tile: Tile) -> Tile:
    """The same tile, without its first level."""
    return Tile(share_of(plans[1], tile.box), None, tile.step + 1, tile.number, tile.deeper - 1)


def _blank(plans: Sequence[Plan], own: Sequence[Box]) -> list[Array]:
    return [
        np.empty(boxes.shape_of(box), plan.problem.out_dtype)
        for plan, box in zip(plans, own, strict=True)
    ]
