"""Runs tiles, for a worker, for a producer that streams, and for `--direct`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from poolq_shared.arrays.dtypes import Array
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.pooling.plan import Plan, plan
from poolq_shared.profile import Stage, Stopwatch, totals
from poolq_shared.tiling.assembly import Assembly
from poolq_shared.tiling.tiles import Tile, TileSource, source_of, whole_tile

# Pools one tile on some device.
PoolTile = Callable[[Plan, Tile, TileSource], tuple[Sequence[Array], Sequence[Stage]]]
OpenSource = Callable[[], AbstractContextManager[TileSource]]


def run_tile(
    whole: Plan, tile: Tile, open_source: OpenSource, pool: PoolTile, into: Assembly | None = None
) -> tuple[Sequence[Array], list[Stage]]:
    """Reads a tile's part of the input, pools it, and perhaps puts it `into` its output."""
    if tile.step and into is not None:
        open_source = into.level_before(tile.step).opened
    with open_source() as source:
        arrays, stages = map(list[Any], pool(whole, tile, source))
    for _ in range(tile.deeper):
        level = plan(whole.pooling, arrays[-1].shape, arrays[-1].dtype)
        (array,), more = pool(level, whole_tile(level), source_of(Inputs(arrays[-1])))
        arrays, stages = [*arrays, array], [*stages, *more]
    if into is not None:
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
    """Runs the tiles that an output lacks. A round is one level's tiles, or the `most` of them.

    `hand_out` may give a round to other processes. This then returns None, and is to be called
    again once they have finished.
    """
    stages: list[Stage] = []
    while tiles := assembly.pending(most):
        if hand_out(tiles):
            return None
        for tile in tiles:
            _, more = run_tile(assembly.steps[tile.step].plan, tile, open_source, pool, assembly)
            stages = totals([*stages, *more])
    return stages
