"""`RowList`: the jobs whose rows a stack's matrix has, in their order.

It is made a pack at a time, while the workers pool, and keeps no object for each job.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, Self

import msgspec
import numpy as np

from poolq_shared.arrays.dtypes import Array
from poolq_shared.outputs.row_ids import Id, as_lines, ids_of
from poolq_shared.outputs.target import Target

_JOBS_IN_A_PIECE = 4096


class Listed(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """The rows that one job has in a matrix. A stored format, with the fields of its `Row`."""

    position: int
    id: bytes
    recipe: str
    count: int | None = None  # Set with concat.
    ids: bytes = b""
    source: bytes = b""
    columns: bytes = b""

    @classmethod
    def of(cls, target: Target) -> Self:
        row = target.row
        assert row is not None
        count = row.count if row.concat else None
        return cls(row.position, row.id, target.recipe, count, row.ids, row.source, row.columns)

    @property
    def size(self) -> int:
        return 1 if self.count is None else self.count

    @property
    def row_ids(self) -> Sequence[Id]:
        return ids_of(self.id, self.count, self.ids)

    @property
    def spelt_ids(self) -> list[bytes]:
        return [str(id).encode(errors="surrogateescape") for id in self.row_ids]


decode_listed = msgspec.msgpack.Decoder(list[Listed]).decode


def hashes_of(items: Iterable[str | bytes]) -> Array:
    """They hold only within this process."""
    return np.fromiter(map(hash, items), np.int64)


class _Piece(NamedTuple):
    """Some jobs, in the order of their positions."""

    first: int
    last: int
    encoded: bytes
    recipes: Array
    recipe_hashes: Array
    sizes: Array
    id_hashes: Array
    lines: bytes | None  # Its ids, unless they may take far more memory than its jobs' names.

    @classmethod
    def of(cls, jobs: Sequence[Listed]) -> Self:
        recipes = [job.recipe for job in jobs]
        names = [job.id for job in jobs if job.count is None and not job.ids]
        are_ids = len(names) == len(jobs)
        return cls(
            jobs[0].position,
            jobs[-1].position,
            msgspec.msgpack.encode(jobs),
            np.array(recipes, "S"),
            hashes_of(recipes),
            np.ones(len(jobs), int) if are_ids else np.array([job.size for job in jobs]),
            hashes_of(names if are_ids else (id for job in jobs for id in job.spelt_ids)),
            as_lines(names) if are_ids else None,
        )

    @property
    def jobs(self) -> list[Listed]:
        return decode_listed(self.encoded)


def _pieces_of(jobs: Iterable[Listed]) -> Iterator[_Piece]:
    latest = sorted({job.position: job for job in jobs}.values(), key=attrgetter("position"))
    for at in range(0, len(latest), _JOBS_IN_A_PIECE):
        yield _Piece.of(latest[at : at + _JOBS_IN_A_PIECE])


class RowList:
    def __init__(self, jobs: Iterable[Listed] = ()) -> None:
        self._pieces = [*_pieces_of(jobs)]
        self._is_in_order = True

    def add(self, jobs: Iterable[Listed]) -> None:
        """In any order. A job replaces an earlier one at its position."""
        self._pieces += _pieces_of(jobs)
        self._is_in_order = False

    def __len__(self) -> int:
        return sum(len(piece.sizes) for piece in self._in_order())

    def __iter__(self) -> Iterator[Listed]:
        return itertools.chain.from_iterable(piece.jobs for piece in self._in_order())

    def recipes(self) -> tuple[Array, Array]:
        """Each job's, and their hashes."""
        return self._joined("recipes"), self._joined("recipe_hashes")

    def sizes(self) -> Array:
        return self._joined("sizes")

    def repeated_ids(self) -> int:
        hashes = np.sort(self._joined("id_hashes"))
        return int(np.sum(hashes[1:] == hashes[:-1]))

    def id_lines(self) -> Iterator[bytes]:
        for piece in self._in_order():
            if piece.lines is None:
                yield from (as_lines(job.spelt_ids) for job in piece.jobs)
            else:
                yield piece.lines

    def encode(self) -> bytes:
        """As one list, which `decode_listed` reads."""
        items = (memoryview(p.encoded)[len(_head(len(p.sizes))) :] for p in self._in_order())
        return b"".join([_head(len(self)), *items])

    def _joined(self, field: str) -> Array:
        return np.concatenate([getattr(piece, field) for piece in self._in_order()])

    def _in_order(self) -> list[_Piece]:
        """Pieces overlap where a pack ended in several steps, or some of it was up to date."""
        if not self._is_in_order:
            pieces, groups, last = self._pieces, list[list[int]](), -1
            for at in sorted(range(len(pieces)), key=lambda at: pieces[at].first):
                if pieces[at].first > last:
                    groups.append([])
                groups[-1].append(at)
                last = max(last, pieces[at].last)
            self._pieces = [
                piece for group in groups for piece in _merged([pieces[at] for at in sorted(group)])
            ]
            self._is_in_order = True
        return self._pieces


def _merged(pieces: Sequence[_Piece]) -> Iterable[_Piece]:
    return pieces if len(pieces) == 1 else _pieces_of(job for each in pieces for job in each.jobs)


def _head(count: int) -> bytes:
    """What starts a MessagePack list of one or more items. None takes one byte."""
    return msgspec.msgpack.encode([None] * count)[:-count]
