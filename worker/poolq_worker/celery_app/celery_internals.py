"""All that poolq takes from the undocumented parts of Celery and of its pool, billiard."""

import signal

from billiard import semaphore_tracker
from celery.worker import state


def running_deliveries() -> list[str]:
    """The ids of the messages that this worker has taken and not finished."""
    return list(state.requests)


def start_tidier() -> None:
    """billiard's helper removes the pool's semaphores from /dev/shm once the worker is gone.

    It ignores SIGTERM only once it has loaded, so it starts with that blocked.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    semaphore_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
