"""What a producer knows of the workers that may take a batch's jobs."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from poolq_shared.access import is_allowed, real_path
from poolq_shared.config import ModelConfig
from poolq_shared.ledger.fleet import Worker, live_workers
from poolq_shared.ledger.server import Server
from poolq_shared.outputs import HIDDEN
from poolq_shared.routing import able_devices

# Taken for granted while no worker is live. One with less cuts what it gets for itself.
_UNKNOWN_MEMORY = 2**30


def least_memory(workers: Iterable[Worker]) -> int:
    """What a request may take on the smallest of them."""
    return min((worker.memory for worker in workers), default=_UNKNOWN_MEMORY)


class Audience:
    """Asks Redis once, and only when it must."""

    def __init__(self, server: Server, config: ModelConfig) -> None:
        self._server = server
        self._config = config

    @cached_property
    def workers(self) -> list[Worker]:
        live = live_workers(self._server)
        devices = able_devices(self._config, (worker.device for worker in live))
        return [worker for worker in live if worker.device in devices]

    @property
    def slots(self) -> int:
        return sum(worker.slots for worker in self.workers)

    @cached_property
    def memory(self) -> int:
        return least_memory(self.workers)

    def can_write(self, path: Path | None) -> bool:
        if path is None:
            return False
        return self.can_open(real_path(path)) and self.can_open(real_path(path.with_name(HIDDEN)))

    def can_open(self, real: str) -> bool:
        """Whether the path may travel instead of the data: there are workers, and all allow it."""
        return bool(self._folders) and all(is_allowed(real, folders) for folders in self._folders)

    @cached_property
    def _folders(self) -> set[tuple[str, ...]]:
        return {worker.allow for worker in self.workers}
