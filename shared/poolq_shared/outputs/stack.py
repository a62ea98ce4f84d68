"""`Stack`: one matrix with a row for each job of a batch, and the list of their ids."""

import hashlib
import itertools
import operator
import secrets
from collections import Counter
from contextlib import suppress
from functools import cached_property, partial
from typing import Self

import msgspec
from msgspec.structs import replace

from poolq_shared import formats
from poolq_shared.arrays.dtypes import DTYPES, NAMES, native
from poolq_shared.errors import GeneralError, PoolqError, Unsupported
from poolq_shared.formats import catalog
from poolq_shared.formats.metadata import NO_METADATA
from poolq_shared.host import threads
from poolq_shared.host.cores import own_cores
from poolq_shared.outputs import records
from poolq_shared.outputs.matrix import Matrix, RowKind
from poolq_shared.outputs.matrix_file import Findings, metadata_of, write_matrix
from poolq_shared.outputs.row_ids import as_text
from poolq_shared.outputs.row_list import Listed, RowList
from poolq_shared.outputs.rows import RowStore
from poolq_shared.outputs.target import RELEASED_RECIPE_LENGTH, Row, Target, stored_path
from poolq_shared.storage import outputs_of, store_of
from poolq_shared.storage.interface import Existing, require_free
from poolq_shared.storage.locations import Location, Url


def ids_path(stack: Location) -> Location:
    """Other formats keep their ending in it, so that `e.npy` and `e.h5` share no list."""
    return stack.with_name(f"{stack.name.removesuffix('.npy')}.ids.txt")


def check_stack(path: Location) -> None:
    formats.format_for(path)
    if formats.is_picture(path) or formats.suffix_of(path).startswith(".ome."):
        raise Unsupported(
            f"{path}: a stack is no picture; write it to .npy, .h5, .zarr or .parquet"
        )
    if formats.is_table(path) and formats.format_for(path) is not catalog.PARQUET:
        formats.check_output(path, (), (), NO_METADATA)


class Stack(Matrix):
    def __init__(self, path: Location, *, overwrite: bool) -> None:
        super().__init__()
        self._path = path
        self._overwrite, self._outputs = overwrite, outputs_of(path)
        self.rows = RowStore(path)
        self._is_checked = False

    @classmethod
    def of(cls, target: Target) -> Self:
        return cls(target.file, overwrite=target.overwrite)

    def look(self) -> None:
        if isinstance(self._path, Url):  # Each step is a request, so the rows are read meanwhile.
            threads.together(self.check_free, lambda: self.rows.recipes)
        else:
            self.check_free()

    def check_free(self) -> list[Existing | None]:
        """Returns what there is of the matrix and of its ids."""
        found = threads.gather(records.existing, self._paths(), store_of(self._path).threads)
        for path, each in zip(self._paths(), found, strict=True):
            require_free(path, each, self._overwrite)
        return found

    def _join(self, row: Row) -> None:
        """A retried row must be like those that the matrix has."""
        self._joined_by(row)
        with self.rows.open_matrix() as old:
            self.kind = RowKind(old.shape[1:], NAMES[native(old.dtype)]) if old.shape[0] else None

    def admit(self, row: Row) -> None:
        if row.is_blank:
            return
        if not self._is_checked:
            if formats.is_table(self._path):
                catalog.load(catalog.PARQUET).check_rows(row.shape, DTYPES[row.dtype])
            else:
                formats.check_output(
                    self._path, (1, *row.shape), [DTYPES[row.dtype]], metadata_of(row.shape)
                )
            if row.joins:
                self._join(row)
        super().admit(row)
        self._is_checked = True

    def invite_workers(self, batch: str) -> None:
        if not isinstance(self._path, Url):  # There, each pack would wait for two more requests.
            with suppress(PoolqError):  # Saving a row meets that again.
                self.rows.invite(batch)

    def held(self, target: Target) -> Target | None:
        if (found := self.rows.recipes.get(target.recipe)) is None or target.row is None:
            return None
        return replace(target, row=replace(target.row, count=found[0], ids=found[1]))

    @cached_property
    def has_rows(self) -> bool:
        return bool(self.rows.recipes)

    @cached_property
    def has_released_rows(self) -> bool:
        return any(len(recipe) == RELEASED_RECIPE_LENGTH for recipe in self.rows.recipes)

    def findings(self) -> Findings:
        data = store_of(self._path).read(self._findings_file(records.recipe_of(self._path) or ""))
        return msgspec.msgpack.decode(data, type=Findings) if data else Findings()

    def finish(self, first: Target, listed: RowList, jobs: int) -> str:
        """Takes those of its `jobs` that are OK, and returns the matrix's recipe.

        The ids go before the matrix is replaced and come after it, so they never mislead.
        """
        failures = jobs - len(listed)
        if first.row and first.row.joins:
            listed = RowList([*self._joined_by(first.row), *listed])
        encoded = listed.encode()
        recipe = hashlib.blake2b(encoded, digest_size=16).hexdigest()
        matrix, *ids = (
            Target(stored_path(p), self._overwrite, recipe=recipe, options=first.options)
            for p in self._paths()
        )
        kept = self.rows.list_file(recipe), self._findings_file(recipe)

        def before_publishing(findings: Findings) -> None:
            self._outputs.write(kept[0], encoded)
            if findings != Findings():
                self._outputs.write(kept[1], msgspec.msgpack.encode(findings))
            if any(old_ids):
                self._outputs.remove(ids_path(self._path))

        # Two handles of one batch would remove each other's drafts.
        turn = self._outputs.locked(self._path.with_name(f"{self._path.name}.rows"))
        with records.writing(self._path), turn:
            blocks = self.rows.blocks()
            (old_matrix, *old_ids), block = threads.together(
                self.check_free, partial(next, blocks, None)
            )
            if failures and not self._overwrite:
                self._keep_fuller_matrix(listed, failures)
            if is_new := not old_matrix or old_matrix.recipe != recipe:
                blocks = itertools.chain([block] if block else [], blocks)
                name = self.rows.folder / secrets.token_hex(8)
                with records.unless_done(matrix):
                    write_matrix(matrix, listed, blocks, name, before_publishing)
            steps = [
                partial(self._write_ids, target, listed)
                for target, old in zip(ids, old_ids, strict=True)
                if is_new or not old or old.recipe != recipe
            ]
            files = store_of(self._path).children(self.rows.folder)
            steps += [partial(self._outputs.remove, each) for each in set(files) - set(kept)]
            threads.each(operator.call, steps, max(self._outputs.threads, own_cores()))
        return recipe

    def _write_ids(self, target: Target, listed: RowList) -> None:
        draft = self._outputs.draft(self.rows.folder / secrets.token_hex(8))
        with draft.open("wb") as file:
            file.writelines(listed.id_lines())
        records.publish(draft, target)

    def _paths(self) -> list[Location]:
        """A table holds its ids."""
        return [self._path, *([] if formats.is_table(self._path) else [ids_path(self._path)])]

    def _findings_file(self, recipe: str) -> Location:
        return self.rows.folder / f"{recipe}.findings-1"

    def _keep_fuller_matrix(self, listed: RowList, failures: int) -> None:
        """A row stays if it is made as it was, or if one that is made anew has its id."""
        if not (old := self.rows.listed()):
            return
        same = {row.recipe for row in old} & {row.recipe for row in listed}
        gone, new = (
            Counter(row.id for row in rows if row.recipe not in same) for rows in (old, listed)
        )
        if lost := gone - new:
            raise GeneralError(
                f"{self._path} is left as it was: {failures} inputs failed, and it would lose "
                f"{lost.total()} rows, such as {as_text(min(lost))}; put those right, or allow "
                "overwrite (--overwrite)"
            )

    def _joined_by(self, row: Row) -> list[Listed]:
        if records.recipe_of(self._path) != row.joins or not (listed := self.rows.listed()):
            raise GeneralError(f"{self._path} has changed since its batch; run all of it again")
        return listed
