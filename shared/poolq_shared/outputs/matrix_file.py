"""Writes a stack's rows in their order, as a matrix or as a table, in bounded memory."""

import itertools
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import NotAllocated
from poolq_shared.formats import catalog, npy
from poolq_shared.formats.interface import ArraySpec, WritableArray
from poolq_shared.formats.metadata import UNNAMED, Metadata
from poolq_shared.host import threads
from poolq_shared.outputs import records
from poolq_shared.outputs.partial_output import filled_here
from poolq_shared.outputs.row_ids import as_text
from poolq_shared.outputs.row_list import RowList, hashes_of
from poolq_shared.outputs.rows import Block, rows_at_once
from poolq_shared.outputs.target import Target
from poolq_shared.storage import outputs_of
from poolq_shared.storage.locations import Location
from poolq_shared.storage.paths import remove

# The rows of a table that are written, and later read, at once.
_BLOCKS_IN_A_GROUP = 8
# One is read and checked while one is written.
_BLOCKS_AT_ONCE = 2

_Run = list[int]  # Where rows go, where they lie in their block, and how many follow each other.


class Findings(msgspec.Struct, omit_defaults=True):
    """What a stack's user should know of it. A stored format."""

    repeated_ids: int = 0
    rows_not_finite: int = 0


def write_matrix(
    target: Target,
    listed: RowList,
    blocks: Iterator[Block],
    name: Location,
    before_publishing: Callable[[Findings], None],
) -> None:
    """`name` is a private one, to work under."""
    places = _Places(listed)
    total = places.total
    placed = ((runs, each.rows) for each in blocks if (runs := places.runs(each)) or not total)
    if (first := next(placed, None)) is None:
        raise _rows_gone(target.file)
    shape, dtype = first[1].shape[1:], first[1].dtype
    chunks = max(1, min(total, rows_at_once(shape, dtype))), *shape
    spec = ArraySpec((total, *shape), dtype, chunks, metadata_of(shape))
    findings = Findings(listed.repeated_ids())

    def fill(writable: WritableArray) -> None:
        rest = itertools.chain([first], placed)
        findings.rows_not_finite = _fill(writable, total, rest, target.file)

    if formats.is_table(target.file):
        draft = outputs_of(target.file).draft(name)
        try:
            _write_table(draft, spec, listed, fill)
            before_publishing(findings)
            records.publish(draft, target)
        finally:
            remove(draft)
        return
    with filled_here(replace(target, metadata=spec.metadata), [spec], name) as output:
        with output.open(0) as writable:
            fill(writable)
        before_publishing(findings)


def metadata_of(row: Shape) -> Metadata:
    return Metadata(UNNAMED * (1 + len(row)))


class _Places:
    """Where the rows of each recipe go. A file may be an input twice, and then has two places."""

    def __init__(self, listed: RowList) -> None:
        self._starts = np.cumsum(np.concatenate([[0], listed.sizes()]))
        self.total = int(self._starts[-1])
        self._recipes, hashes = listed.recipes()
        self._jobs = np.argsort(hashes)
        self._hashes = hashes[self._jobs]
        self._has_twins = bool((self._hashes[1:] == self._hashes[:-1]).any())

    def runs(self, block: Block) -> list[_Run]:
        if len(block.rows) and not self._has_twins:  # Most blocks go into the matrix as they are.
            at = self._jobs.take(self._hashes.searchsorted(hash(block.recipes[0])), mode="clip")
            if (
                self._recipes[at:][: len(block.recipes)].tobytes()
                == "".join(block.recipes).encode()
            ):
                return [[int(self._starts[at]) + block.skipped, 0, len(block.rows)]]
        recipes, counts = np.array(block.recipes, "S"), np.array(block.counts, int)
        hashes, own = np.unique(hashes_of(block.recipes), return_index=True)
        low, high = self._hashes.searchsorted(hashes), self._hashes.searchsorted(hashes, "right")
        many = high - low
        jobs = self._jobs[np.arange(many.sum()) + np.repeat(high - many.cumsum(), many)]
        own = np.repeat(own, many)
        (pairs,) = np.nonzero((self._recipes[jobs] == recipes[own]) & (counts[own] > 0))
        pairs = pairs[np.argsort(jobs[pairs])]
        jobs, own = jobs[pairs], own[pairs]
        to = self._starts[jobs] + block.skipped * (own == 0)
        return _joined(to, (counts.cumsum() - counts)[own], counts[own])


def _joined(to: Array, here: Array, counts: Array) -> list[_Run]:
    """Makes one run of those that follow each other, both in the matrix and in their block."""
    is_first = np.ones(len(to), bool)
    is_first[1:] = (np.diff(to) != counts[:-1]) | (np.diff(here) != counts[:-1])
    (firsts,) = np.nonzero(is_first)
    return [*np.stack([to[firsts], here[firsts], np.add.reduceat(counts, firsts)], 1).tolist()]


def _fill(
    writable: WritableArray, total: int, placed: Iterator[tuple[list[_Run], Array]], path: Location
) -> int:
    """Returns how many rows are not finite."""
    missing, not_finite, turn = np.ones(total, bool), np.zeros(total, bool), threading.Lock()

    def wanted() -> Iterator[tuple[list[_Run], Array]]:
        for runs, rows in placed:
            new = [[to, here, count] for to, here, count in runs if missing[to : to + count].any()]
            for to, _, count in new:
                missing[to : to + count] = False
            yield new, rows
            if not missing[-1:].any() and not missing.any():
                return
        raise _rows_gone(path)

    def write(block: tuple[list[_Run], Array]) -> None:
        runs, rows = block
        is_finite = np.asarray(np.isfinite(rows).all(tuple(range(1, rows.ndim))))
        with turn:
            for to, here, count in runs:
                box = ((to, to + count), *boxes.whole(rows.shape[1:]))
                writable.write(box, rows[here : here + count])
                not_finite[to : to + count] = ~is_finite[here : here + count]

    threads.each(write, wanted(), _BLOCKS_AT_ONCE)
    return int(not_finite.sum())


def _write_table(
    draft: Path, spec: ArraySpec, listed: RowList, fill: Callable[[WritableArray], None]
) -> None:
    """Rows come in any order and a table is written in one, so they pass through a .npy."""
    parquet, staged = catalog.load(catalog.PARQUET), draft.with_suffix(".npy")
    columns: dict[str, list[Any]] = defaultdict(lambda: [None] * len(listed))
    columns["source"] = [as_text(row.source or row.id) for row in listed]
    for at, row in enumerate(listed):
        for name, cell in json.loads(row.columns).items() if row.columns else ():
            columns[name][at] = cell
    are_numbers = all(row.ids and not isinstance((row.row_ids or [0])[0], str) for row in listed)
    labels = (
        (id if isinstance(id, int) else as_text(id), at)
        for at, row in enumerate(listed)
        for id in row.row_ids
    )
    step = _BLOCKS_IN_A_GROUP * rows_at_once(spec.shape[1:], spec.dtype)
    try:
        npy.create(staged, spec)
        with staged.open("r+b") as file:
            fill(npy.open_writable(file))
        with formats.open_path(staged) as matrix:
            parquet.write_table(draft, matrix, step, int if are_numbers else str, labels, columns)
    finally:
        remove(staged)


def _rows_gone(path: Location) -> NotAllocated:
    return NotAllocated(
        f"some rows of {path} are gone: they expired, or were collected on another host; "
        "run it again"
    )
