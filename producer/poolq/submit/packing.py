"""Decides where one request ends and the next begins."""

from poolq_shared.config.model_config import ModelConfig
from poolq_shared.ledger.stores import CHUNK

# Past these, a request's fixed cost no longer shows beside that of its jobs.
_PACK_JOBS = 256
_PACK_BYTES = 2 * CHUNK
# Files that workers read do not pass through Redis.
_PACK_READ_BYTES = 2**26
# Requests for each slot of the fleet, so that a small batch still spreads evenly.
_REQUESTS_PER_SLOT = 4


class Packer:
    """Counts the jobs of the open request. With no `expected` total, packs grow with the batch."""

    def __init__(self, expected: int, slots: int, most: int = _PACK_JOBS) -> None:
        self._most = most
        self._expected = expected
        self._shares = _REQUESTS_PER_SLOT * max(slots, 1)
        self.total = 0
        self.reset()

    def reset(self) -> None:
        self.jobs = self._bytes = 0
        self._limit = min(max(self._expected, self.total) // self._shares, self._most)

    def add(self, config: ModelConfig, sent: int, returned: int, read: int) -> bool:
        """Counts a job by its bytes, and says whether the request must go now."""
        self.total += 1
        self.jobs += 1
        self._bytes += sent + returned + read * _PACK_BYTES // _PACK_READ_BYTES
        # An array beyond one chunk is not copied, so it must go before the caller can change it.
        alone = sent > CHUNK or config.performance == "latency"
        return alone or self.jobs >= self._limit or self._bytes >= _PACK_BYTES
