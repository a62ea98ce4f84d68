"""Pools one tile of a larger job, so that it equals that part of the untiled result."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Box
from poolq_shared.arrays.dtypes import Array
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.errors import NotAllocated
from poolq_shared.pooling.plan import Plan, plan_for
from poolq_shared.pooling.plan import plan as plan_of
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.profile import Stage, Stopwatch, totals
from poolq_shared.tiling.assembly import MemoryAssembly
from poolq_shared.tiling.blueprint import Step
from poolq_shared.tiling.levels import needed, shares
from poolq_shared.tiling.merging import joined
from poolq_shared.tiling.sizing import choose_grid, fits, tile_bytes
from poolq_shared.tiling.tiles import (
    Tile,
    TileSource,
    dilations,
    holding,
    pieces_of,
    span_of,
    tile_span,
)
from poolq_worker.engine.interface import Engine, Level, Profiled, Tuning
from poolq_worker.engine.tiles.backward import pool_backward
from poolq_worker.engine.tiles.forward import in_rgb, pool_forward, pooling_of
from poolq_worker.engine.tiles.pieces import pool_piece

# If this little is out of memory, a smaller tile would be too.
_SMALLEST_RETRY_BYTES = 2**16
_ALONE = nullcontext()


def pool_tile(
    engine: Engine,
    tuning: Tuning,
    plans: Sequence[Plan],
    tile: Tile,
    source: TileSource,
    memory: int,
    turn: AbstractContextManager[Any] = _ALONE,
) -> Profiled:
    """The tile's outputs; or the partial result of a piece; or its share of several levels.

    It is cut further if it exceeds `memory`, or if the device runs out of memory. The engine is
    called within `turn`, which lets threads that read at once share it.
    """
    pooler = _Pooler(engine, tuning, plans[0], source, turn)
    arrays = pooler.levels(plans, tile.box, memory) if tile.deeper else pooler.within(tile, memory)
    return Profiled(arrays, totals(pooler.stages))


@dataclass
class _Pooler:
    engine: Engine
    tuning: Tuning
    plan: Plan
    source: TileSource
    turn: AbstractContextManager[Any]
    stages: list[Stage] = field(default_factory=list)

    def within(self, tile: Tile, memory: int) -> Sequence[Array]:
        size = self._bytes(tile)
        if not fits(size, memory) and (arrays := self._in_parts(tile, memory)):
            return arrays
        try:
            return self._at_once(tile)
        except (NotAllocated, MemoryError) as error:
            message = getattr(error, "message", f"the worker is out of memory: {error}")
        # Out here, the traceback no longer holds on to the arrays that did not fit.
        if size > _SMALLEST_RETRY_BYTES and (arrays := self._in_parts(tile, size)):
            return arrays
        raise NotAllocated(message)

    def levels(self, plans: Sequence[Plan], box: Box, memory: int) -> list[Array]:
        wanted, own = needed(plans, box), shares(plans, box)
        arrays: Sequence[Array] = []
        if fits(self._bytes(Tile(wanted[0])), memory):
            with suppress(NotAllocated, MemoryError):
                arrays = self._levels_at_once(plans, wanted)
        arrays = arrays or list(self._levels_in_turn(plans, wanted, memory))
        found = [
            array[boxes.slices(*pair)] for array, *pair in zip(arrays, own, wanted, strict=False)
        ]
        empty = zip(own[len(found) :], plans[len(found) :], strict=True)
        return found + [
            np.empty(boxes.shape_of(box), plan.problem.out_dtype) for box, plan in empty
        ]

    def _levels_at_once(self, plans: Sequence[Plan], wanted: Sequence[Box]) -> Sequence[Array]:
        x, levels = self.source.read(held := span_of(self.plan, wanted[0])), []
        for whole, box in zip(plans, wanted, strict=False):
            span = span_of(whole, box)
            own = plan_of(pooling_of(whole, box), boxes.shape_of(span), whole.problem.dtype)
            levels.append(Level(boxes.slices(span, held), own))
            held = box
        with self.turn:
            arrays, stages = self.engine.run_levels(levels, x, self.tuning)
        self.stages += stages
        return arrays

    def _levels_in_turn(
        self, plans: Sequence[Plan], wanted: Sequence[Box], memory: int
    ) -> Iterator[Array]:
        source = self.source
        for plan, box in zip(plans, wanted, strict=False):
            (array,) = replace(self, plan=plan, source=source).within(Tile(box), memory)
            source = holding(plan.output_shape, array, box)
            yield array

    def _bytes(self, tile: Tile) -> int:
        if tile.piece is None:
            return tile_bytes(self.plan, boxes.shape_of(tile.box))
        return math.prod(boxes.shape_of(tile.piece)) * 8

    def _in_parts(self, tile: Tile, memory: int) -> Sequence[Array] | None:
        """None if the tile cannot be cut."""
        plan = self.plan
        if tile.piece is not None:
            sizes = zip(boxes.shape_of(tile.piece), dilations(plan), strict=True)
            taps = [-(-size // gap) for size, gap in sizes]
            if (at := next((at for at in plan.pooled if taps[at] > 1), None)) is None:
                return None
            taps[at] = -(-taps[at] // 2)
            halves = pieces_of(plan, tile.piece, taps)
            return joined([self.within(Tile(tile.box, half), memory) for half in halves])
        shape = boxes.shape_of(tile.box)
        grid = choose_grid(plan, shape, memory)
        if grid.steps == shape and not grid.taps:
            return None
        assembly = MemoryAssembly(Step.plain(plan, self.source.shape, grid), tile.box)
        while parts := assembly.pending():
            for part in parts:
                assembly.put(part, self.within(part, memory))
        return assembly.arrays

    def _at_once(self, tile: Tile) -> Sequence[Array]:
        plan, span, watch = self.plan, tile_span(self.plan, tile), Stopwatch()
        inputs = self.source.inputs(plan, span)
        self.stages.append(watch.stage("load", ""))
        if plan.problem.backward:
            watch = Stopwatch()
            gradient, kernel = pool_backward(self._run, plan, tile.box, span, inputs)
            self.stages += [watch.stage("pool", kernel)] if kernel else []
            return [gradient]
        inputs = in_rgb(plan, inputs)
        if tile.piece is not None:
            return pool_piece(self._run, plan, tile.box, span, inputs)
        return pool_forward(self._run, plan, tile.box, span, inputs)

    def _run(self, pooling: Pooling, inputs: Inputs) -> Sequence[Any]:
        with self.turn:
            arrays, stages = self.engine.run(plan_for(pooling, *inputs), inputs, self.tuning)
        self.stages += stages
        return arrays
