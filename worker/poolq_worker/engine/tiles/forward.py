"""A box of a forward pooling, as ordinary poolings of the input that it spans."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Box
from poolq_shared.arrays.dtypes import Array
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.pooling.plan import Plan
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.pooling.windows import Axis
from poolq_shared.tiling.tiles import TileSource, span_of
from poolq_worker.engine.color import as_rgb
from poolq_worker.engine.tiles.positions import to_whole

Run = Callable[[Pooling, Inputs], Sequence[Array]]


def in_rgb(plan: Plan, inputs: Inputs) -> Inputs:
    if plan.pooling.color == "RAW":
        return inputs
    return inputs._replace(x=as_rgb(np, inputs.x, plan.pooling.color, plan.channel_axis))


def pool_forward(run: Run, plan: Plan, box: Box, span: Box, inputs: Inputs) -> Sequence[Array]:
    """`inputs` hold `span`."""
    if inputs.mask is None and _copies(plan):
        return [inputs.x.astype(plan.problem.dtype, copy=False)]
    held = TileSource((), lambda part: inputs.x[boxes.slices(part, span)], inputs.mask, None, span)
    runs = [_runs(plan.axes.get(at), *ends) for at, ends in enumerate(box)]
    parts = list(itertools.product(*runs))
    if len(parts) == 1:
        return _pool_part(run, plan, box, held)
    outputs = [np.empty(boxes.shape_of(box), dtype) for dtype in plan.output_dtypes]
    for part in parts:
        for output, array in zip(outputs, _pool_part(run, plan, part, held), strict=True):
            output[boxes.slices(part, box)] = array
    return outputs


def _copies(plan: Plan) -> bool:
    problem = plan.problem
    same = all(axis.kernel == 1 and axis.out == axis.size for axis in problem.axes)
    selects = problem.mode in ("max", "min", "mode") and len(plan.output_dtypes) == 1
    is_plain = plan.pooling.color == "RAW" and plan.alpha_axis is None
    is_plain &= problem.out_dtype == problem.dtype and not problem.normalizes
    return same and selects and is_plain and not problem.leaves_out


def _runs(axis: Axis | None, first: int, stop: int) -> Iterator[tuple[int, int]]:
    """Adaptive windows form a pooling of their own only in whole periods, or one at a time."""
    period = axis.period if axis else 1
    while first < stop:
        count = (stop - first) // period * period if first % period == 0 else 0
        yield first, first + (count or 1)
        first += count or 1


def _pool_part(run: Run, plan: Plan, box: Box, held: TileSource) -> Sequence[Array]:
    span = span_of(plan, box)
    output, *indices = run(pooling_of(plan, box), Inputs(held.read(span), held.mask_of(span)))
    return [output, *(to_whole(plan, box, span, each) for each in indices)]


def pooling_of(plan: Plan, box: Box) -> Pooling:
    if plan.pooling.output_size is not None:
        return _pooling_of(plan, output_size=tuple(box[at][1] - box[at][0] for at in plan.pooled))
    pads = []
    for at, axis in plan.axes.items():
        low, high = axis.bounds(*box[at])
        pads.append((max(-low, 0), min(max(high - axis.size, 0), axis.after)))
    # The span ends with its last window, so ceil mode only restores what overhung in the whole.
    return _pooling_of(plan, pad=tuple(pads), ceil_mode=True)


@lru_cache(maxsize=256)
def _pooling_of(plan: Plan, **own: Any) -> Pooling:
    """Most boxes of a job share theirs."""
    plain = replace(
        plan.pooling, layout=plan.layout, color="RAW", index_mode="image", index_type="int64"
    )
    return replace(plain, **own)
