"""All that poolq takes from the undocumented parts of Celery and of its pool, billiard."""

import gc
import os
import signal
from typing import Any

from billiard import context, semaphore_tracker
from celery.concurrency import asynpool, prefork
from celery.worker import state


class _ForksAtFirst(asynpool.AsynPool):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._is_starting = True
        gc.freeze()  # Or each slot would copy those pages, and finalize its parent's garbage.
        super().__init__(*arguments, **options)
        self._is_starting = False

    def Process(self, *arguments: Any, **options: Any) -> Any:
        kind = context.ForkProcess if self._is_starting else context.SpawnProcess
        return kind(*arguments, **options)


class QuickPool(prefork.TaskPool):  # type: ignore[misc]
    """Forks its first slots, which spares each of them importing everything anew.

    A slot that replaces another is spawned, since the heartbeat may hold a lock by then.
    """

    Pool = _ForksAtFirst


def end_quietly_if_orphaned() -> None:
    """A slot's first word to its parent would end in a traceback, if that was killed meanwhile."""
    announce = asynpool.Worker.on_loop_start

    def announce_or_end(slot: Any, pid: int) -> None:
        try:
            announce(slot, pid)
        except BrokenPipeError:
            os._exit(0)

    asynpool.Worker.on_loop_start = announce_or_end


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
