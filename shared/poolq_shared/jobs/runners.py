"""`Runners`: what planning a job needs to know of the processes that will run it."""

import math
from typing import NamedTuple, Protocol

from poolq_shared.storage.locations import Location


class Runners(Protocol):
    """The processes that will pool a job."""

    @property
    def memory(self) -> int:
        """What one request may take in the smallest of them."""

    @property
    def most_room(self) -> float:
        """The bytes of Redis that one job may take."""

    def can_open(self, real: str) -> bool: ...

    def can_write(self, path: Location, real: str) -> bool: ...


class ThisProcess(NamedTuple):
    """Runs a job with no queue, so it hands no path to anyone."""

    memory: int
    most_room: float = math.inf

    def can_open(self, real: str) -> bool:
        return False

    def can_write(self, path: Location, real: str) -> bool:
        return False
