"""What a producer knows of the workers that may take a batch's jobs."""

import math
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from poolq.submit.session import Session
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.routing import able_devices
from poolq_shared.ledger.fleet import live_workers
from poolq_shared.storage import real_of
from poolq_shared.storage.locations import HIDDEN, Location, is_allowed
from poolq_shared.wire.messages import Worker

# Taken for granted while no worker is live. One with less cuts what it gets for itself.
_UNKNOWN_MEMORY = 2**30
# Workers join and leave while a long batch is submitted.
_FRESH_SECONDS = 1.0


def least_memory(workers: Iterable[Worker]) -> int:
    """What a request may take on the smallest of them."""
    return min((worker.memory for worker in workers), default=_UNKNOWN_MEMORY)


class _View(NamedTuple):
    slots: int
    memory: int
    allowed: set[tuple[str, ...]]
    records_allowed: dict[str, bool]  # For each folder of outputs that has been asked about.


class WorkerView:
    """The `Runners` of a queue. It asks Redis only when it must, and at most once a second."""

    def __init__(self, session: Session, config: ModelConfig) -> None:
        self._session = session
        self._config = config
        self._seen = _View(0, 0, set(), {})
        self._seen_at = -math.inf

    @property
    def slots(self) -> int:
        return self._view().slots

    @property
    def memory(self) -> int:
        return self._view().memory

    @property
    def most_room(self) -> float:
        return self._session.most_room

    def can_open(self, real: str) -> bool:
        """Whether the path may travel instead of the data: there are workers, and all allow it."""
        allowed = self._view().allowed
        return bool(allowed) and all(is_allowed(real, folders) for folders in allowed)

    def can_write(self, path: Location, real: str) -> bool:
        known, folder = self._view().records_allowed, os.path.dirname(str(path))
        if folder not in known:
            known[folder] = self.can_open(real_of(path.parent / HIDDEN))
        return known[folder] and self.can_open(real)

    def _view(self) -> _View:
        if time.monotonic() - self._seen_at > _FRESH_SECONDS:
            live = live_workers(self._session.server)
            devices = able_devices(self._config, (worker.device for worker in live))
            able = [worker for worker in live if worker.device in devices]
            slots, allowed = sum(worker.slots for worker in able), {each.allow for each in able}
            self._seen, self._seen_at = (
                _View(slots, least_memory(able), allowed, {}),
                time.monotonic(),
            )
        return self._seen
