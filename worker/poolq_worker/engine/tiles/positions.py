"""Translates indices between a tile and the whole input."""

import math

import numpy as np

from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Box
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import OutOfBounds
from poolq_shared.pooling.plan import Plan
from poolq_worker.engine.interface import STRAY_INDEX

Coordinates = dict[int, Array]  # In the whole input, for each pooled axis.


def to_whole(plan: Plan, box: Box, span: Box, image: Array) -> Array:
    """The job's own indices for the windows in `box`, from `image` indices within `span`."""
    sizes = boxes.shape_of(span)
    local = _unravel(image, {at: sizes[at] for at in plan.pooled})
    coordinates = {at: local[at] + span[at][0] for at in plan.pooled}
    return _encode(plan, box, coordinates).astype(plan.output_dtypes[1], copy=False)


def coordinates_of(plan: Plan, windows: Box, indices: Array) -> Coordinates:
    """Where the job's own indices point. Each must lie in its window."""
    indices, shape, mode = indices.astype(np.int64), plan.fine_shape, plan.pooling.index_mode
    starts, taps = _frames(plan, windows)
    if mode == "mask":
        found = _unravel(indices, taps)
        found = {at: starts[at] + found[at] * axis.dilation for at, axis in plan.axes.items()}
    else:
        counted = plan.pooled if mode == "image" else range(len(shape))
        found = _unravel(indices, {at: shape[at] for at in counted})
    coordinates = {at: found[at] for at in plan.pooled}
    good = _encode(plan, windows, coordinates) == indices
    for at, axis in plan.axes.items():
        tap, rest = np.divmod(found[at] - starts[at], axis.dilation)
        good &= (rest == 0) & (tap >= 0) & (tap < taps[at])
        good &= (found[at] >= 0) & (found[at] < axis.size)
    if not good.all():
        raise OutOfBounds(STRAY_INDEX)
    return coordinates


def along(values: Array, at: int, rank: int) -> Array:
    """A vector that broadcasts along one axis."""
    return values.reshape(-1, *[1] * (rank - 1 - at))


def _encode(plan: Plan, windows: Box, coordinates: Coordinates) -> Array:
    shape, mode, rank = plan.fine_shape, plan.pooling.index_mode, len(windows)
    flat: Array = np.zeros(boxes.shape_of(windows), np.int64)
    if mode == "tensor":
        for at in range(rank):
            position = (
                coordinates[at] if at in coordinates else along(np.arange(*windows[at]), at, rank)
            )
            flat += position * math.prod(shape[at + 1 :])
        return flat
    starts, taps = _frames(plan, windows) if mode == "mask" else ({}, {})
    for at, axis in plan.axes.items():
        flat *= taps.get(at, axis.size)
        flat += (coordinates[at] - starts[at]) // axis.dilation if starts else coordinates[at]
    return flat


def _frames(plan: Plan, windows: Box) -> tuple[Coordinates, Coordinates]:
    """Each window's first tap, which may be padding, and its number of taps."""
    starts, taps = {}, {}
    for at, axis in plan.axes.items():
        table = axis.windows(*windows[at])
        starts[at] = along(table.first - table.skipped * axis.dilation, at, len(windows))
        taps[at] = along(table.taps, at, len(windows))
    return starts, taps


def _unravel(flat: Array, sizes: dict[int, int] | Coordinates) -> Coordinates:
    found = {}
    for at in reversed(sizes):
        flat, found[at] = np.divmod(flat, sizes[at])
    return found
