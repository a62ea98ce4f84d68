"""All that poolq takes from the undocumented parts of Celery and of its pool, billiard."""

import os
import signal

from billiard import semaphore_tracker
from celery.worker import state


def running_deliveries() -> list[str]:
    """The ids of the messages that this worker has taken and not finished."""
    return list(state.requests)


def keep_tidier_running() -> None:
    """billiard's helper removes the pool's semaphores from /dev/shm once the worker is gone.

    billiard would never start it again, and would end the worker at its next write to it.
    """
    tracker, names = semaphore_tracker._semaphore_tracker, set[str]()
    send = tracker._send

    def start() -> None:
        # It ignores SIGTERM only once it has loaded, so it starts with that blocked.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def send_or_restart(command: str, name: str) -> None:
        (names.add if command == "REGISTER" else names.discard)(name)
        try:
            send(command, name)
        except BrokenPipeError:
            os.close(tracker._fd)
            tracker._fd = None
            start()
            for each in list(names):
                send("REGISTER", each)

    tracker._send = send_or_restart
    start()
