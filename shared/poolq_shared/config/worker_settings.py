"""What passes from one process to the next: the URL of Redis, and a worker's settings."""

import os
import re
import sys

import msgspec

from poolq_shared.errors import invalid

URL_VARIABLE = "POOLQ_REDIS_URL"
NAMESPACE_VARIABLE = "POOLQ_NAMESPACE"
DEFAULT_URL = "redis://127.0.0.1:6379/0"
# A worker that is silent for this many seconds loses its requests.
DEFAULT_LEASE = 3.0
# The settings travel in the environment, like the Redis URL, so that spawned children see them.
SETTINGS_VARIABLE = "POOLQ_WORKER_SETTINGS"
WORKER_COMMAND = (sys.executable, "-P", "-m", "poolq_worker")
# They are read as a process starts. The user's own come first.
_WORKER_DEFAULTS = {
    # glibc would return each request's buffers to the system, and fault them in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
    # Each of the threads that wait for a store would keep a heap of its own.
    "MALLOC_ARENA_MAX": "1",
    # No pooling uses BLAS, whose idle threads would outnumber the cores.
    "OPENBLAS_NUM_THREADS": "1",
    # billiard's helper tidies up after a kill, as it is meant to, and would warn that it does.
    "PYTHONWARNINGS": "ignore:semaphore_tracker",
}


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


def worker_environment(url: str, settings: WorkerSettings) -> dict[str, str]:
    """What `WORKER_COMMAND` is to be run in."""
    return {**_WORKER_DEFAULTS, **os.environ, URL_VARIABLE: url, **settings.to_environment()}


def resolve_url(url: str | None, namespace: str | None = None) -> str:
    """A URL that says all. Its namespace is the one given, else its own, else the environment's."""
    url = url or os.environ.get(URL_VARIABLE) or DEFAULT_URL
    start, _, query = url.strip().partition("?")
    fields = [field for field in query.split("&") if field]
    others = [field for field in fields if not field.startswith("namespace=")]
    if namespace is None and others == fields:
        namespace = os.environ.get(NAMESPACE_VARIABLE) or None
    if namespace is None:
        return url
    return f"{start}?{'&'.join([*others, 'namespace=' + require_namespace(namespace)])}"


def require_namespace(name: object) -> str:
    """The empty one is the default."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_.-]{0,64}", name):
        raise invalid("namespace", name, "up to 64 letters, digits, '_', '.' and '-'")
    return name
