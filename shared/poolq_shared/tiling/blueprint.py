"""`Blueprint`: all that any process needs to know of a tiled job."""

from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DTYPES, NAMES, DType
from poolq_shared.errors import OutOfBounds, ParameterMismatch, PoolqError
from poolq_shared.limits import MAX_FILE_BYTES, MAX_LEVELS
from poolq_shared.pooling.plan import Plan, plan
from poolq_shared.pooling.pooling import Pooling, pooling_to_dict
from poolq_shared.tiling.sizing import choose_grid, chunks_for
from poolq_shared.tiling.tiles import Grid, tiles_of


class Step(NamedTuple):
    """One pass over the data: the whole job, or one level of a pyramid."""

    plan: Plan
    shape: Shape  # Of its input.
    grid: Grid

    @property
    def tile_count(self) -> int:
        shape = self.plan.output_shape
        if self.grid.taps is None:
            return boxes.count(shape, self.grid.steps)
        return sum(1 for _ in tiles_of(self.plan, self.grid, boxes.whole(shape)))

    @property
    def is_one_tile(self) -> bool:
        return not self.grid.taps and boxes.count(self.plan.output_shape, self.grid.steps) <= 1


class Blueprint(msgspec.Struct, frozen=True):
    """A stored format: requests and the folders of unfinished outputs hold one."""

    pooling: dict[str, Any]
    shape: Shape
    dtype: str
    grids: list[Grid]  # One, or one for each level of a pyramid.

    def steps(self) -> list[Step]:
        levels = len(self.grids) - 1
        plans = plans_of(Pooling(**self.pooling), self.shape, DTYPES[self.dtype], levels)
        shapes = [self.shape, *(each.output_shape for each in plans[:-1])]
        return list(map(Step._make, zip(plans, shapes, self.grids, strict=True)))


def plans_of(pooling: Pooling, shape: Shape, dtype: DType, levels: int) -> list[Plan]:
    """A pyramid's first plan copies the source, with windows of one element."""
    first = plan(pooling, shape, dtype, MAX_FILE_BYTES)
    if not levels:
        return [first]
    if levels > MAX_LEVELS:
        raise OutOfBounds(f"a pyramid may have {MAX_LEVELS} levels at most, not {levels}")
    mode = "mode" if pooling.mode == "mode" else "max"
    copy = Pooling(mode, (1,) * len(first.pooled), layout=pooling.layout)
    plans = [plan(copy, shape, dtype, MAX_FILE_BYTES)]
    for level in range(1, levels + 1):
        try:
            above = plans[-1]
            plans.append(plan(pooling, above.output_shape, above.output_dtypes[0], MAX_FILE_BYTES))
        except PoolqError as error:
            raise type(error)(f"level {level}: {error.message}, or fewer levels") from error
    return plans


def for_pyramid(pooling: Pooling) -> Pooling:
    """Ceil mode, so that every level covers all of the source."""
    for name, given in {
        "output_size": pooling.output_size is not None,
        "save_index": pooling.save_index,
        "color": pooling.color != "RAW",
        "backward": pooling.input_shape is not None,
    }.items():
        if given:
            raise ParameterMismatch(f"levels does not combine with {name}")
    return replace(pooling, ceil_mode=True)


def make_blueprint(
    plans: list[Plan], shape: Shape, source_chunks: Shape | None, memory: int, *, chunked: bool
) -> Blueprint:
    """`chunked` says that the output is Zarr. Its input has `shape`, and `source_chunks`."""
    grids: list[Grid] = []
    for each in plans:
        chunks = chunks_for(each) if chunked else None
        if each.pooling.color != "RAW":
            source_chunks = None
        grids.append(choose_grid(each, each.output_shape, memory, chunks, source_chunks))
        source_chunks = grids[-1].chunks
    return Blueprint(
        pooling_to_dict(plans[-1].pooling), shape, NAMES[plans[0].problem.dtype], grids
    )
