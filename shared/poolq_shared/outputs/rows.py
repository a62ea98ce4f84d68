"""`RowStore`: the rows that a stack has so far, each under its recipe.

They are saved in the output's hidden folder as they come, by the producer or by the workers that
it has invited. The matrix is made from those and from its own earlier version, so a later run pools
only the rows that it lacks.
"""

import itertools
import math
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from itertools import repeat
from typing import NamedTuple, cast

import msgspec
import numpy as np

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DTYPES, NAMES, Array, DType
from poolq_shared.formats.interface import Source
from poolq_shared.host import threads
from poolq_shared.outputs import records
from poolq_shared.outputs.matrix import as_rows
from poolq_shared.outputs.row_list import Listed, decode_listed
from poolq_shared.outputs.target import Row, Target
from poolq_shared.storage import outputs_of, store_of
from poolq_shared.storage.locations import Location, private

# Of the rows that are copied at once, and of a chunk in Zarr.
_BLOCK_BYTES = 2**22
_READ_AT_ONCE = 16


class _Saved(msgspec.Struct, omit_defaults=True):
    """Rows that are not in the matrix yet. A stored format, like `Listed`."""

    recipes: list[str]
    dtype: str
    shape: Shape
    data: memoryview
    counts: list[int] = []  # The rows of each recipe, unless each has one.
    ids: list[bytes] = []


class Block(NamedTuple):
    """Rows that follow each other, and whose they are."""

    recipes: list[str]
    counts: list[int]  # How many of each recipe's rows are here.
    skipped: int  # The rows of the first recipe that come before the block.
    rows: Array


class RowStore:
    def __init__(self, path: Location) -> None:
        self._path, self._store = path, store_of(path)
        self.folder = private(path, "rows")

    @cached_property
    def recipes(self) -> dict[str, tuple[int, bytes]]:
        """Each with its count of rows, and its ids."""
        one = 1, b""
        found = {
            r.recipe: one if (r.size, r.ids) == one else (r.size, r.ids) for r in self.listed()
        }
        for saved in self._saved():
            details = zip(saved.counts, saved.ids, strict=True) if saved.counts else repeat(one)
            found.update(zip(saved.recipes, details, strict=False))
        return found

    def invite(self, batch: str) -> None:
        """A worker that sees this shares the folder. Finishing the stack takes it back."""
        with records.writing(self._path):
            outputs_of(self._path).write(self._invitation(batch), b"")

    def invites(self, batch: str) -> bool:
        return self._store.is_file(self._invitation(batch))

    def _invitation(self, batch: str) -> Location:
        return self.folder / f"{batch}.invited"

    def save(self, jobs: Sequence[tuple[Target, Sequence[Array]]]) -> None:
        """Each job comes with its outputs."""
        jobs = sorted(jobs, key=lambda job: cast(Row, job[0].row).position)
        rows = [cast(Row, target.row) for target, _ in jobs]
        parts = [
            arrays[0] if len(arrays) == 1 else as_rows(row, arrays)
            for row, (_, arrays) in zip(rows, jobs, strict=True)
        ]
        data = memoryview(b"".join([part.tobytes() for part in parts]))
        usual = next((at for at, row in enumerate(rows) if row.count), 0)
        saved = _Saved(
            [each.recipe for each, _ in jobs], NAMES[parts[usual].dtype], rows[usual].shape, data
        )
        if rows[0].concat or any(row.ids for row in rows):
            saved.counts, saved.ids = [row.count for row in rows], [row.ids for row in rows]
        with records.writing(self._path):
            place = self.folder / f"{secrets.token_hex(8)}.saved-1"
            outputs_of(place).write(place, msgspec.msgpack.encode(saved))

    def blocks(self) -> Iterator[Block]:
        """All the rows that there are."""
        for saved in self._saved():
            counts = saved.counts or [1] * len(saved.recipes)
            rows = np.frombuffer(saved.data, DTYPES[saved.dtype]).reshape(sum(counts), *saved.shape)
            yield Block(saved.recipes, counts, 0, rows)
        if listed := self.listed():
            starts = [0, *itertools.accumulate(row.size for row in listed)]
            with self.open_matrix() as old:
                step = rows_at_once(old.shape[1:], old.dtype)
                for start in range(0, old.shape[0] or 1, step):
                    stop, first = min(start + step, old.shape[0]), bisect_right(starts, start) - 1
                    own = range(first, bisect_left(starts, stop, hi=len(listed)))
                    yield Block(
                        [listed[at].recipe for at in own],
                        [min(starts[at + 1], stop) - max(starts[at], start) for at in own],
                        start - starts[first],
                        old.read(((start, stop), *boxes.whole(old.shape[1:]))),
                    )

    def open_matrix(self) -> AbstractContextManager[Source]:
        return formats.open_path(self._path, "embedding" if formats.is_table(self._path) else None)

    def _saved(self) -> Iterator[_Saved]:
        places = [each for each in self._store.children(self.folder) if each.suffix == ".saved-1"]
        step = min(_READ_AT_ONCE, self._store.threads)
        for at in range(0, len(places), step):
            for data in threads.gather(self._store.read, places[at : at + step], step):
                with suppress(msgspec.DecodeError):
                    yield msgspec.msgpack.decode(data or b"", type=_Saved)

    def listed(self) -> list[Listed]:
        """The rows of the finished matrix, if it is as poolq wrote it."""
        with suppress(OSError, msgspec.DecodeError):
            if recipe := records.recipe_of(self._path):
                return decode_listed(self._store.read(self.list_file(recipe)) or b"")
        return []

    def list_file(self, recipe: str) -> Location:
        return self.folder / f"{recipe}.listed-1"


def rows_at_once(shape: Shape, dtype: DType) -> int:
    return max(1, _BLOCK_BYTES // max(1, math.prod(shape) * dtype.itemsize))
