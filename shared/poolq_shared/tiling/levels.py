"""What one tile makes and needs of several levels, each of which is pooled from the one before."""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Box
from poolq_shared.pooling.plan import Plan
from poolq_shared.tiling.tiles import Tile, span_of


def share_of(plan: Plan, box: Box) -> Box:
    """The outputs that belong to a box of the input. Boxes that fill the input fill the output."""
    share = list(box)
    for at, axis in plan.axes.items():
        start, stop = (
            axis.out if end >= axis.size else min(end // axis.stride, axis.out) for end in box[at]
        )
        share[at] = start, stop
    return tuple(share)


def shares(plans: Sequence[Plan], box: Box) -> list[Box]:
    """`box` of the first plan's output, and what belongs to it of each later one."""
    return list(
        itertools.accumulate(plans[1:], lambda above, plan: share_of(plan, above), initial=box)
    )


def needed(plans: Sequence[Plan], box: Box) -> list[Box]:
    """The `shares`, each with the halo that the next level reads. Empty ones are left out."""
    found = [share for share in shares(plans, box) if 0 not in boxes.shape_of(share)]
    for at in reversed(range(1, len(found))):
        found[at - 1] = boxes.hull(found[at - 1], span_of(plans[at], found[at]))
    return found


def with_halo(plans: Sequence[Plan], tile: Tile) -> Tile:
    """The tile of the first plan that all its levels depend on."""
    return replace(tile, box=needed(plans, tile.box)[0]) if tile.deeper else tile
