"""`RowStore`: the rows that a stack has so far, each under its recipe.

They are saved in the output's hidden folder as they come. The matrix is made from those and from
its own earlier version, so a later run pools only the rows that it lacks.
"""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import msgspec
import numpy as np

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DTYPES, NAMES, Array
from poolq_shared.host import threads
from poolq_shared.outputs import records
from poolq_shared.outputs.target import Target
from poolq_shared.storage import outputs_of, store_of
from poolq_shared.storage.locations import Location, private

# Of the rows that are copied at once, and of a chunk in Zarr.
BLOCK_BYTES = 2**22
_READ_AT_ONCE = 16


class _Saved(msgspec.Struct):
    """Rows that are not in the matrix yet. A stored format, like `Listed`."""

    recipes: list[str]
    dtype: str
    shape: Shape
    data: bytes


class Listed(msgspec.Struct, array_like=True):
    """One row of a finished matrix."""

    position: int
    id: bytes
    recipe: str


class RowStore:
    def __init__(self, path: Location) -> None:
        self._path, self._store = path, store_of(path)
        self.folder = private(path, "rows")

    @cached_property
    def recipes(self) -> set[str]:
        listed = {row.recipe for row in self.listed()}
        return listed.union(*(saved.recipes for saved in self._saved()))

    def save(self, rows: Sequence[tuple[Target, Array]]) -> None:
        rows = sorted(rows, key=lambda pair: pair[0].row.position if pair[0].row else 0)
        target, first = rows[0]
        assert target.row is not None
        data = b"".join(array.tobytes() for _, array in rows)
        saved = _Saved(
            [each.recipe for each, _ in rows], NAMES[first.dtype], target.row.shape, data
        )
        with records.writing(self._path):
            place = self.folder / f"{secrets.token_hex(8)}.saved-1"
            outputs_of(place).write(place, msgspec.msgpack.encode(saved))

    def blocks(self) -> Iterator[tuple[list[str], Array]]:
        """All the rows that there are, with their recipes."""
        for saved in self._saved():
            rows = np.frombuffer(saved.data, DTYPES[saved.dtype])
            yield saved.recipes, rows.reshape(len(saved.recipes), *saved.shape)
        if recipes := [row.recipe for row in self.listed()]:
            with formats.open_path(self._path) as old:
                step = max(1, BLOCK_BYTES // max(1, np.prod(old.shape[1:], dtype=int) * 8))
                for box in boxes.cut(
                    boxes.whole(old.shape), (step, *(n or 1 for n in old.shape[1:]))
                ):
                    yield recipes[slice(*box[0])], old.read(box)

    def _saved(self) -> Iterator[_Saved]:
        places = [each for each in self._store.children(self.folder) if each.suffix == ".saved-1"]
        for at in range(0, len(places), _READ_AT_ONCE):
            for data in threads.gather(
                self._store.read, places[at : at + _READ_AT_ONCE], self._store.threads
            ):
                with suppress(msgspec.DecodeError):
                    yield msgspec.msgpack.decode(data or b"", type=_Saved)

    def listed(self) -> list[Listed]:
        """The rows of the finished matrix, if it is as poolq wrote it."""
        with suppress(OSError, msgspec.DecodeError):
            if recipe := records.recipe_of(self._path):
                data = self._store.read(self.list_file(recipe)) or b""
                return msgspec.msgpack.decode(data, type=list[Listed])
        return []

    def list_file(self, recipe: str) -> Location:
        return self.folder / f"{recipe}.listed-1"
