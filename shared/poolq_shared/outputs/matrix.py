"""`Matrix`: the rows that a batch's jobs give, which must all be alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DTYPES, NAMES, Array
from poolq_shared.errors import ParameterMismatch
from poolq_shared.outputs.row_ids import as_text
from poolq_shared.outputs.target import Row, Target
from poolq_shared.pooling.plan import Plan
from poolq_shared.pooling.regions import Regions, output_shape


class RowKind(NamedTuple):
    shape: Shape
    dtype: str


def rows_of(
    plans: Sequence[Plan], regions: Regions | None, *, concat: bool, flat: bool
) -> tuple[int, RowKind]:
    """How many rows a job gives, and of what kind. A row lacks the pooled axes of size 1."""
    if len(plans[0].output_dtypes) > 1:
        raise ParameterMismatch("stack does not combine with save_index")
    counts, shapes = set(), []
    for plan in plans:
        shape = output_shape(plan, regions)
        pooled = [at + len(shape) - len(plan.output_shape) for at in plan.pooled]
        counts.add(shape[0] if concat else 1)
        shapes.append(
            tuple(n for at, n in enumerate(shape) if at >= concat and (n != 1 or at not in pooled))
        )
    if len(counts) > 1:
        raise ParameterMismatch(
            f"with concat, its poolings must give as many rows, not {sorted(counts)}"
        )
    shape = (sum(map(math.prod, shapes)),) if flat or len(plans) > 1 else shapes[0]
    dtypes = {plan.problem.out_dtype for plan in plans}
    dtype = (
        dtypes.pop()
        if len(dtypes) == 1
        else np.result_type(*(np.promote_types(t, "f4") for t in dtypes))
    )
    return counts.pop(), RowKind(shape, NAMES[dtype])


def as_rows(row: Row, arrays: Sequence[Array]) -> Array:
    """A job's outputs, with a first axis that counts its rows."""
    if len(arrays) == 1 or not row.count:
        return arrays[0].reshape(row.count, *row.shape)
    flat = [array.reshape(row.count, -1).astype(DTYPES[row.dtype], copy=False) for array in arrays]
    return np.concatenate(flat, 1)


def require_alike(row: Row, own: RowKind, usual: RowKind) -> None:
    if own != usual:
        raise ParameterMismatch(
            f"{as_text(row.id)} gives a row of {own.dtype} and shape {own.shape}, but the stack's "
            f"are {usual.dtype} and {usual.shape}; the rows of a stack must be alike"
        )


class Matrix:
    """One that is returned. A `Stack` is written."""

    def __init__(self) -> None:
        self.kind: RowKind | None = None  # If no vote has set it, the first row does.

    def look(self) -> None:
        """Finds what earlier runs have left. Raises if it may not be written."""

    def admit(self, row: Row) -> None:
        if row.is_blank:
            return
        own = RowKind(row.shape, row.dtype)
        self.kind = self.kind or own
        require_alike(row, own, self.kind)

    def invite_workers(self, batch: str) -> None:
        """Lets them save their rows where it is written, so that those need not travel."""

    def held(self, target: Target) -> Target | None:
        """The same with its count and ids, if an earlier run has made its rows."""
        return None

    @property
    def has_rows(self) -> bool:
        return False

    @property
    def has_released_rows(self) -> bool:
        return False
