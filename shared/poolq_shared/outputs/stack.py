"""`Stack`: one matrix with a row for each job of a batch, and the list of their ids."""

import hashlib
import itertools
import operator
import secrets
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

import msgspec

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import NAMES, Array, DType
from poolq_shared.errors import GeneralError, NotAllocated, ParameterMismatch, Unsupported
from poolq_shared.formats.interface import ArraySpec
from poolq_shared.formats.metadata import UNNAMED, Metadata
from poolq_shared.host import threads
from poolq_shared.outputs import records
from poolq_shared.outputs.partial_output import filled_here
from poolq_shared.outputs.rows import BLOCK_BYTES, Listed, RowStore
from poolq_shared.outputs.target import Row, Target, stored_path
from poolq_shared.pooling.plan import Plan
from poolq_shared.storage import outputs_of, store_of
from poolq_shared.storage.interface import Existing, require_free
from poolq_shared.storage.locations import Location


def ids_path(stack: Location) -> Location:
    """Other formats keep their ending in it, so that `e.npy` and `e.h5` share no list."""
    return stack.with_name(f"{stack.name.removesuffix('.npy')}.ids.txt")


def check_stack(path: Location) -> None:
    formats.format_for(path)
    if formats.is_picture(path) or formats.suffix_of(path).startswith(".ome."):
        raise Unsupported(f"{path}: a stack is no picture; write it to .npy, .h5 or .zarr")


def row_of(plan: Plan) -> tuple[Shape, DType]:
    """A job's output without the pooled axes of size 1."""
    dtype, *indices = plan.output_dtypes
    if indices:
        raise ParameterMismatch("stack does not combine with save_index")
    sizes = enumerate(plan.output_shape)
    return tuple(size for at, size in sizes if size != 1 or at not in plan.pooled), dtype


def require_alike(row: Row, plan: Plan, shape: Shape, dtype: DType, name: bytes) -> None:
    if (own := row_of(plan)) != (shape, dtype):
        raise ParameterMismatch(
            f"{_text(row.id)} gives a row of {own[1]} and shape {own[0]}, but {_text(name)} "
            f"gives {dtype} and {shape}; the rows of a stack must be alike"
        )


class Stack:
    def __init__(self, path: Location, *, overwrite: bool) -> None:
        self._path = path
        self._overwrite, self._outputs = overwrite, outputs_of(path)
        self.rows = RowStore(path)
        self._first: tuple[Shape, DType, bytes] | None = None

    @classmethod
    def of(cls, target: Target) -> Self:
        return cls(target.file, overwrite=target.overwrite)

    def check_free(self) -> list[Existing | None]:
        """Returns what there is of the matrix and of its ids."""
        found = threads.gather(records.existing, self._paths(), store_of(self._path).threads)
        for path, each in zip(self._paths(), found, strict=True):
            require_free(path, each, self._overwrite)
        return found

    def admit(self, row: Row, plan: Plan) -> Row:
        """The job's row, which must be like the first."""
        shape, dtype = row_of(plan)
        if self._first is None:
            formats.check_output(self._path, (1, *shape), [dtype], _metadata(shape))
            self._first = self._kind_to_join(row) or (shape, dtype, row.id)
        require_alike(row, plan, *self._first)
        return msgspec.structs.replace(row, shape=shape)

    def expect(self, row: Row) -> Row | None:
        """The row of a job that is not opened yet. None until one has been admitted."""
        return self._first and msgspec.structs.replace(
            row, shape=self._first[0], dtype=NAMES[self._first[1]]
        )

    def holds(self, target: Target) -> bool:
        return target.recipe in self.rows.recipes

    def finish(self, targets: Sequence[Target], failures: int = 0) -> str:
        """Returns the matrix's recipe.

        The ids go before the matrix is replaced and come after it, so they never mislead.
        """
        rows = {
            t.row.position: Listed(t.row.position, t.row.id, t.recipe) for t in targets if t.row
        }
        if (first := targets[0].row) and first.joins:
            rows = {row.position: row for row in self._joined_by(first)} | rows
        listed = [rows[position] for position in sorted(rows)]
        recipe = hashlib.blake2b(msgspec.msgpack.encode(listed), digest_size=16).hexdigest()
        matrix, ids = (
            Target(stored_path(p), self._overwrite, recipe=recipe, options=targets[0].options)
            for p in self._paths()
        )
        with records.writing(self._path):
            blocks = self.rows.blocks()
            (old_matrix, old_ids), block = threads.together(
                self.check_free, partial(next, blocks, None)
            )
            if failures and not self._overwrite:
                self._keep_fuller_matrix(listed, failures)
            if is_new := not old_matrix or old_matrix.recipe != recipe:
                self._write_matrix(
                    matrix,
                    listed,
                    itertools.chain([block] if block else [], blocks),
                    has_ids=old_ids is not None,
                )
            files = store_of(self._path).children(self.rows.folder)
            steps = [
                partial(self._outputs.remove, each)
                for each in set(files) - {self.rows.list_file(recipe)}
            ]
            if is_new or not old_ids or old_ids.recipe != recipe:
                steps.insert(0, partial(self._write_ids, ids, listed))
            threads.each(operator.call, steps, self._outputs.threads)
        return recipe

    def _write_ids(self, target: Target, listed: list[Listed]) -> None:
        draft = self._outputs.draft(self.rows.folder / secrets.token_hex(8))
        draft.write_bytes(b"".join(_line(row.id) for row in listed))
        records.publish(draft, target)

    def _paths(self) -> tuple[Location, Location]:
        return self._path, ids_path(self._path)

    def _keep_fuller_matrix(self, listed: list[Listed], failures: int) -> None:
        if lost := {row.id for row in self.rows.listed()} - {row.id for row in listed}:
            raise GeneralError(
                f"{self._path} is left as it was: {failures} inputs failed, and it would lose "
                f"{len(lost)} rows, such as {_text(min(lost))}; put those right, or allow "
                "overwrite (--overwrite)"
            )

    def _write_matrix(
        self,
        target: Target,
        listed: list[Listed],
        blocks: Iterator[tuple[list[str], Array]],
        *,
        has_ids: bool,
    ) -> None:
        places: dict[str, list[int]] = {}
        for place, row in enumerate(listed):
            places.setdefault(row.recipe, []).append(place)
        blocks = (block for block in blocks if not places.keys().isdisjoint(block[0]))
        first = next(blocks, None)
        if first is None:
            raise _rows_gone(self._path)
        shape, dtype = first[1].shape[1:], first[1].dtype
        chunks = min(len(listed), max(1, BLOCK_BYTES // max(first[1][0].nbytes, 1))), *shape
        spec = ArraySpec((len(listed), *shape), dtype, chunks, _metadata(shape))
        target = msgspec.structs.replace(target, metadata=spec.metadata)
        with filled_here(target, [spec], self.rows.folder / secrets.token_hex(8)) as output:
            with output.open(0) as writable:
                for recipes, rows in itertools.chain([first], blocks):
                    pairs = [(to, at) for at, r in enumerate(recipes) for to in places.pop(r, ())]
                    for _, group in itertools.groupby(enumerate(pairs), _offsets):
                        run = [pair for _, pair in group]
                        (to, at), count = run[0], len(run)
                        writable.write(
                            ((to, to + count), *boxes.whole(shape)), rows[at : at + count]
                        )
                    if not places:
                        break
            if places:
                raise _rows_gone(self._path)
            self._outputs.write(self.rows.list_file(target.recipe), msgspec.msgpack.encode(listed))
            if has_ids:
                self._outputs.remove(ids_path(self._path))

    def _joined_by(self, row: Row) -> list[Listed]:
        if records.recipe_of(self._path) != row.joins or not (listed := self.rows.listed()):
            raise GeneralError(f"{self._path} has changed since its batch; run all of it again")
        return listed

    def _kind_to_join(self, row: Row) -> tuple[Shape, DType, bytes] | None:
        """A retried row must be like those that the matrix has."""
        if not row.joins:
            return None
        listed = self._joined_by(row)
        with formats.open_path(self._path) as old:
            return old.shape[1:], old.dtype, listed[0].id


def _offsets(numbered: tuple[int, tuple[int, int]]) -> tuple[int, int]:
    """The same for rows that follow each other both in a block and in the matrix."""
    number, (to, at) = numbered
    return to - number, at - number


def _metadata(row: Shape) -> Metadata:
    return Metadata(UNNAMED * (1 + len(row)))


def _line(id: bytes) -> bytes:
    return id.replace(b"\n", b"\\n").replace(b"\r", b"\\r") + b"\n"


def _text(id: bytes) -> str:
    return id.decode(errors="backslashreplace")


def _rows_gone(path: Location) -> NotAllocated:
    return NotAllocated(
        f"some rows of {path} are gone: they expired, or were collected on another host; "
        "run it again"
    )
