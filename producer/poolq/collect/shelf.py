"""`Shelf`: the outcomes of a pack whose files are written, at a tenth of their size."""

import zlib
from functools import lru_cache, partial

from poolq_shared.host.threads import on_a_spare_thread
from poolq_shared.ledger.batches import Entry
from poolq_shared.wire.messages import Report, Result, decode_report


class Shelf:
    """A batch of a million files keeps each job's outcome, and seldom looks at it again."""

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
