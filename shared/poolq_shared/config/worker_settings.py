"""How a worker process is started: its settings, as they pass from one process to the next."""

import sys

import msgspec

from poolq_shared.ledger.fleet import DEFAULT_LEASE

# The settings travel in the environment, like the Redis URL, so that spawned children see them.
SETTINGS_VARIABLE = "POOLQ_WORKER_SETTINGS"
WORKER_COMMAND = (sys.executable, "-P", "-m", "poolq_worker")


class WorkerSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of `poolq worker`. The worker resolves them, and passes them on to its children."""

    device: str = ""
    match: tuple[str, ...] = ()
    cores: str = ""
    affinity: str = "none"
    nireq: int = 0
    nthreads: int = 0
    memory: int = 0  # For all its requests together; once resolved, for each.
    allow: tuple[str, ...] = ()
    lease: float = DEFAULT_LEASE
    log_format: str = "text"
    quiet: bool = False
    name: str = ""

    def to_environment(self) -> dict[str, str]:
        return {SETTINGS_VARIABLE: msgspec.json.encode(self).decode()}
