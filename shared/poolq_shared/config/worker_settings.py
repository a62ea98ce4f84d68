"""What passes from one process to the next: the URL of Redis, and a worker's settings."""

import os
import sys

import msgspec

# A worker that is silent for this many seconds loses its requests.
DEFAULT_LEASE = 5.0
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


URL_VARIABLE = "POOLQ_REDIS_URL"
DEFAULT_URL = "redis://127.0.0.1:6379/0"


def resolve_url(url: str | None) -> str:
    return url or os.environ.get(URL_VARIABLE) or DEFAULT_URL
