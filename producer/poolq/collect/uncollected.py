"""A client's batches that still have outputs to collect."""

import threading
from collections.abc import MutableMapping
from weakref import WeakValueDictionary

from poolq.collect.collector import Collector


class Uncollected:
    """Thread-safe.

    An output whose handle was dropped stays in Redis, for whoever holds its id. One that goes to a
    file is still this client's to write.
    """

    def __init__(self) -> None:
        self._collectors: MutableMapping[str, Collector] = WeakValueDictionary()
        self._writing: list[Collector] = []
        self._prune_at = 0
        self._lock = threading.Lock()

    def add(self, collector: Collector, *, writes_files: bool) -> None:
        with self._lock:
            self._collectors[collector.batch] = collector
            if writes_files and collector not in self._writing[-1:]:
                if len(self._writing) >= self._prune_at:
                    self._writing = [each for each in set(self._writing) if not each.settled]
                    self._prune_at = 2 * len(self._writing) + 1
                self._writing.append(collector)

    def collect_some(self) -> bool:
        """Collects the finished outputs of the oldest batch that has any."""
        with self._lock:
            for batch in [batch for batch, each in self._collectors.items() if each.settled]:
                self._collectors.pop(batch, None)
            collectors = list(self._collectors.values())
        return any(collector.collect_finished() for collector in collectors)

    def write_finished(self) -> None:
        """Writes the files of the jobs that are finished."""
        with self._lock:
            collectors = list(self._writing)
        for collector in collectors:
            while not collector.settled and collector.refresh():
                pass
