"""The one Celery task: claim a request, run its jobs, commit their outcomes."""

import gc
import sys
import time
from functools import lru_cache
from typing import Any

from billiard.exceptions import TimeLimitExceeded, WorkerLostError
from celery import signals
from celery.worker.request import Request

from poolq_shared.errors import GeneralError
from poolq_shared.ledger.attempts import claim, commit
from poolq_shared.ledger.tiles import park
from poolq_worker.celery_app.app import app
from poolq_worker.celery_app.heartbeat import Casualty, note_casualty
from poolq_worker.celery_app.settings import ledger_server, pinned_settings, read_settings
from poolq_worker.run.logs import configure_logging, log, log_request
from poolq_worker.run.pack import run_attempt


class WatchedRequest(Request):  # type: ignore[misc]
    """The parent's view of a delivery. It tells the ledger when the child that ran it is gone."""

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> None:
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        cause = "time_limit" if isinstance(error, TimeLimitExceeded) else "crash"
        detail = str(error) if isinstance(error, WorkerLostError) else type(error).__name__
        note_casualty(Casualty(self.id, cause, detail))
        super().on_failure(exc_info, *args, **kwargs)


def _run(task: Any, request: str) -> None:
    settings, server = pinned_settings(), ledger_server()
    started = time.perf_counter()
    try:
        attempt = claim(
            server, request, task.request.id, settings.name, settings.device, settings.lease
        )
        if attempt is None:
            return
        finished = run_attempt(server, settings, attempt)
        if finished is None:
            park(server, attempt)
            ending = "tiled"
        else:
            ending = "committed" if commit(server, attempt, finished) else "stale"
    except GeneralError as error:  # Its lease will expire, and it will run again.
        log.warning("request %s was dropped: %s", request, error)
        return
    log_request(attempt, ending, finished or [], time.perf_counter() - started)
    _freeze_imports(len(sys.modules))


@lru_cache(maxsize=1)
def _freeze_imports(modules: int) -> None:
    """Once numba is loaded, each full garbage collection would take as long as 400 small files."""
    gc.collect()
    gc.freeze()


def _drop_cancelled_timers(sender: Any, **_: Any) -> None:
    """kombu keeps each finished request's timer for its whole `time_limit`, an hour by default."""
    timers = sender.timer._queue
    if len(timers) % 256 == 0:
        timers[:] = sorted(timer for timer in timers if not timer.entry.canceled)


def _set_up_logging(**_: Any) -> None:
    configure_logging(read_settings())


run = app.task(_run, name="poolq.run", bind=True, Request=WatchedRequest)
signals.task_received.connect(_drop_cancelled_timers)
signals.setup_logging.connect(_set_up_logging)
