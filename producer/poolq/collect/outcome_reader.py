"""`OutcomeReader`: reads one batch's outcomes from the ledger, and waits for them."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from numbers import Real
from typing import Any

from poolq.collect.finished_jobs import FinishedJobs
from poolq.outcome import Outcome
from poolq_shared.errors import NotFound, invalid
from poolq_shared.ledger import batches, fleet, overview
from poolq_shared.ledger.batches import Entry
from poolq_shared.ledger.connection import Server, outages_until
from poolq_shared.profile import profile_of
from poolq_shared.status import StatusCode
from poolq_shared.wire.messages import Result

# A wait blocks in Redis for this long, then runs the tick in case no worker is left to.
_BLOCK_SECONDS = 1.0
SUBMITTING_PAUSE = 0.2
_NOTHING_RAN = profile_of()
_profile = lru_cache(maxsize=64)(profile_of)


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, Real) or not float(timeout) >= 0:
        raise invalid("timeout", timeout, "None or a number of seconds, 0 or more")
    return time.monotonic() + float(timeout)


def outcome_of(result: Result, entry: Entry, output: Any = None) -> Outcome:
    """As the ledger has it."""
    return Outcome(
        result.index,
        result.status,
        result.message,
        output,
        None,
        entry.attempts,
        entry.worker,
        entry.device,
        entry.request,
        entry.started,
        entry.finished,
        _NOTHING_RAN
        if result.profile is None
        else _profile(*entry.report.profiles[result.profile]),
    )


class OutcomeReader:
    """Thread-safe. `owner` says that this process submitted the batch."""

    def __init__(self, server: Server, batch: str, *, size: int = 0, owner: bool = False) -> None:
        self.server = server
        self.batch = batch
        self.size = size  # The jobs that are known to be recorded.
        self.records = FinishedJobs()
        self.is_owner = owner
        self._is_whole = False
        self.position = self._trimmed = (0, 0)
        self._lock = threading.RLock()

    def has_cancelled(self) -> bool:
        results = (result for result, _ in self.records.at_hand.values())
        return any(result.status == StatusCode.INFER_CANCELLED for result in results)

    def confirm(self, name: str) -> None:
        """Raises NotFound unless Redis holds every job that it is known to have recorded."""
        known = self.size
        size = batches.size_of(self.server, self.batch)
        if size is None or size < known:
            raise batches.unknown(name)
        self.size = max(self.size, size)

    def refresh(self, block: float = 0) -> bool:
        """Reads new outcomes, blocking up to `block` seconds. Returns whether there were any."""
        entries = batches.read_entries(self.server, self.batch, self.position, block)
        with self._lock:
            for entry in entries:
                if entry.position > self.position:
                    self._note(entry)
                    self.position = entry.position
        return bool(entries)

    def await_all_recorded(self, deadline: float, name: str) -> bool:
        """Another process may still be adding jobs. One that falls silent is not waited for."""
        while not self.is_owner and not self._is_whole:
            ((own, *tiles),) = overview.progress_of(self.server, [self.batch])
            if overview.state_of(own, tiles)[0] != "submitting":
                self.confirm(name)
                self._is_whole = True
            elif time.monotonic() >= deadline:
                return False
            else:
                time.sleep(SUBMITTING_PAUSE)
        return True

    def wait(self, done: Callable[[], bool], deadline: float, name: str) -> bool:
        """Blocks until `done()`, or returns False at the deadline."""
        if done():
            return True
        with outages_until(deadline):
            if not self.is_owner and not self.records:
                self.confirm(name)
            while not done():
                self.while_waiting()
                left = deadline - time.monotonic()
                if not self.refresh(min(left, _BLOCK_SECONDS)):
                    self.look_into_silence(name)
                    if time.monotonic() >= deadline:
                        return done()
        return True

    def look_into_silence(self, name: str) -> None:
        """Raises NotFound if no outcome can come. Runs the tick, in case no worker is left to."""
        self.confirm(name)
        if not self.is_owner and batches.noted(self.server, self.batch, "trimmed"):
            raise NotFound(f"{name} is a stream, whose outcomes only its reader gets")
        fleet.tick(self.server)

    def trim(self) -> None:
        """Drops from Redis, once a second, the outcomes that this reader has read."""
        if self.position[0] - self._trimmed[0] >= 1000:
            self._trimmed = self.position
            batches.trim(self.server, self.batch, self.position)

    def discard(self) -> None:
        """Cancels what is unfinished, and frees what nobody will collect."""
        batches.cancel_batch(self.server, self.batch)
        while self.refresh():
            pass
        kept = defaultdict(list)
        for result, entry in self.records.at_hand.values():
            if result.status != StatusCode.INFER_CANCELLED:
                kept[entry.inputs if result.status else entry.outputs].append(result.index)
        for store, jobs in kept.items():
            if store:  # An output that its worker wrote has none.
                batches.release(self.server, store, jobs)

    def _note(self, entry: Entry) -> None:
        self.records.keep(entry)

    def while_waiting(self) -> None:
        """Runs about once a second in a wait."""
