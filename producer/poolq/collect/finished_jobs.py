"""`FinishedJobs`: the result of each finished job of a batch, with the entry that it came in."""

import zlib
from array import array
from collections.abc import Sequence
from functools import lru_cache, partial

from poolq_shared.host.threads import on_a_spare_thread
from poolq_shared.ledger.batches import Entry
from poolq_shared.wire.messages import Report, Result, decode_report


class FinishedJobs:
    """A batch of a million files keeps each job's outcome, and seldom looks at it again.

    So a job that is OK and whose file is written may be shelved, where it takes a few bytes.
    """

    def __init__(self) -> None:
        self.at_hand: dict[int, tuple[Result, Entry]] = {}
        self.arrivals = array("q")
        self.shelved = 0
        self._shelves: list[_Shelf | None] = []
        self._last: tuple[object, list[int], int, int] = None, [], 0, 0

    def __len__(self) -> int:
        return len(self.at_hand) + self.shelved

    def __contains__(self, index: int) -> bool:
        return index in self.at_hand or self.is_shelved(index)

    def __getitem__(self, index: int) -> tuple[Result, Entry]:
        if index < len(self._shelves) and (shelf := self._shelves[index]):
            return shelf.record(index)
        return self.at_hand[index]

    def is_shelved(self, index: int) -> bool:
        return index < len(self._shelves) and self._shelves[index] is not None

    def keep(self, entry: Entry, to_shelve: Sequence[int] = ()) -> None:
        """A job comes twice only if Redis lost its last writes, and with them the first output."""
        results = entry.report.results
        if to_shelve:
            self._shelve(entry, [index for index in to_shelve if index not in self.at_hand])
            if len(to_shelve) == len(results) and self.at_hand.keys().isdisjoint(to_shelve):
                return
        if self.shelved:
            results = [result for result in results if not self.is_shelved(result.index)]
            entry = entry._replace(report=Report(results, entry.report.profiles), encoded=b"")
        new = [result.index for result in results if result.index not in self.at_hand]
        self.at_hand.update({result.index: (result, entry) for result in results})
        self.arrivals.extend(new)

    def forget(self, index: int) -> None:
        """Of a stream, which shelves nothing and needs no order of arrival."""
        del self.at_hand[index], self.arrivals[:]

    def _shelve(self, entry: Entry, indices: Sequence[int]) -> None:
        """After an interruption the entry comes again, and this then finishes what it began."""
        shelves, shelf = self._shelves, _Shelf(entry)
        shelves += [None] * (max(indices, default=0) + 1 - len(shelves))
        if self._last[0] != entry.position:
            new = [index for index in indices if shelves[index] is None]
            self._last = entry.position, new, self.shelved, len(self.arrivals)
        _, new, before, at = self._last
        for index in new:
            shelves[index] = shelf
        self.arrivals[at : at + len(new)], self.shelved = array("q", new), before + len(new)


class _Shelf:
    def __init__(self, entry: Entry) -> None:
        self._entry = entry._replace(report=Report([]), encoded=b"")
        self._encoded = partial(bytes, entry.encoded)
        on_a_spare_thread(self._compress)  # A large fleet keeps the producer's own thread busy.

    def record(self, index: int) -> tuple[Result, Entry]:
        results, entry = self._unpacked()
        return results[index], entry

    def _compress(self) -> None:
        self._encoded = partial(zlib.decompress, zlib.compress(self._encoded(), 1))

    @lru_cache(maxsize=8)  # noqa: B019 - the last few may stay.
    def _unpacked(self) -> tuple[dict[int, Result], Entry]:
        report = decode_report(self._encoded())
        results = {result.index: result for result in report.results}
        return results, self._entry._replace(report=report)
