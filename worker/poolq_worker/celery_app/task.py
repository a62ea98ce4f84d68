"""The one Celery task, which runs a request."""

import gc
import os
import signal
import sys
import threading
from functools import lru_cache
from typing import Any

from billiard.exceptions import TimeLimitExceeded, WorkerLostError
from celery import signals
from celery.worker.request import Request

from poolq_worker.celery_app.app import app
from poolq_worker.celery_app.celery_internals import end_quietly_if_orphaned
from poolq_worker.celery_app.heartbeat import DeadChild, note_dead_child
from poolq_worker.celery_app.settings import ledger_server, pinned_settings, read_settings
from poolq_worker.run.logs import configure_logging
from poolq_worker.run.request import run_request


class WatchedRequest(Request):  # type: ignore[misc]
    """The parent's view of a delivery. It tells the ledger when the child that ran it is gone."""

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> None:
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        cause = "time_limit" if isinstance(error, TimeLimitExceeded) else "crash"
        detail = str(error) if isinstance(error, WorkerLostError) else type(error).__name__
        note_dead_child(DeadChild(self.id, cause, detail))
        super().on_failure(exc_info, *args, **kwargs)


def _run(task: Any, request: str) -> None:
    run_request(ledger_server(), pinned_settings(), request, task.request.id)
    _freeze_imports(len(sys.modules))


@lru_cache(maxsize=1)
def _freeze_imports(modules: int) -> None:
    """Once numba is loaded, each full garbage collection would take as long as 400 small files."""
    gc.collect()
    gc.freeze()


def drop_cancelled_timers(sender: Any, **_: Any) -> None:
    """kombu keeps each finished request's timer for its whole `time_limit`, an hour by default."""
    timer = sender.timer
    if len(timer) % 256 == 0:
        live = [each for each in timer.queue if not each.entry.canceled]
        timer.clear()
        for eta, priority, entry in live:
            timer.enter_at(entry, eta, priority)


def _set_up_slot(**_: Any) -> None:
    """systemd and SLURM send SIGTERM to every process. The parent then waits for its slots."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=_exit_when_the_parent_asks, daemon=True).start()
    end_quietly_if_orphaned()


def _exit_when_the_parent_asks() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)


def _set_up_logging(**_: Any) -> None:
    configure_logging(read_settings())


run = app.task(_run, name="poolq.run", bind=True, Request=WatchedRequest)
signals.task_received.connect(drop_cancelled_timers)
signals.worker_process_init.connect(_set_up_slot)
signals.setup_logging.connect(_set_up_logging)
