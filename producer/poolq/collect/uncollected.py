"""A client's batches that still have outputs to collect."""

import threading
from collections.abc import MutableMapping
from weakref import WeakValueDictionary

from poolq.collect.collector import Tracker


class Unsettled:
    """Thread-safe.

    An output whose handle was dropped stays in Redis, for whoever holds its id. One that goes to a
    file is still this client's to write.
    """

    def __init__(self) -> None:
        self._trackers: MutableMapping[str, Tracker] = WeakValueDictionary()
        self._writing: list[Tracker] = []
        self._prune_at = 0
        self._lock = threading.Lock()

    def add(self, tracker: Tracker, *, writes_files: bool) -> None:
        with self._lock:
            self._trackers[tracker.batch] = tracker
            if writes_files and tracker not in self._writing[-1:]:
                if len(self._writing) >= self._prune_at:
                    self._writing = [each for each in set(self._writing) if not each.settled]
                    self._prune_at = 2 * len(self._writing) + 1
                self._writing.append(tracker)

    def collect_some(self) -> bool:
        """Collects the finished outputs of the oldest batch that has any."""
        with self._lock:
            for batch in [batch for batch, each in self._trackers.items() if each.settled]:
                self._trackers.pop(batch, None)
            trackers = list(self._trackers.values())
        return any(tracker.collect_finished() for tracker in trackers)

    def write_finished(self) -> None:
        """Writes the files of the jobs that are finished."""
        with self._lock:
            trackers = list(self._writing)
        for tracker in trackers:
            while not tracker.settled and tracker.refresh():
                pass
