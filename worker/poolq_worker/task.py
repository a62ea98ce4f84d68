"""The one Celery task: claim a request, run its jobs, commit their outcomes."""

import time
from functools import cache
from typing import Any

from billiard.exceptions import WorkerLostError
from celery import signals
from celery.worker.request import Request

from poolq_shared.errors import GeneralError
from poolq_shared.ledger.attempts import claim, commit
from poolq_worker.app import app
from poolq_worker.heartbeat import Casualty, note_casualty
from poolq_worker.logs import configure_logging, log
from poolq_worker.runner import Runner
from poolq_worker.settings import ledger_server, read_settings


class WatchedRequest(Request):  # type: ignore[misc]
    """The parent's view of a delivery. It tells the ledger when the child that ran it is gone."""

    def on_timeout(self, soft: bool, timeout: float) -> None:
        note_casualty(Casualty(self.id, "time_limit", ""))
        super().on_timeout(soft, timeout)

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> None:
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        detail = str(error) if isinstance(error, WorkerLostError) else type(error).__name__
        note_casualty(Casualty(self.id, "crash", detail))
        super().on_failure(exc_info, *args, **kwargs)


@cache
def _runner() -> Runner:
    return Runner(ledger_server(), read_settings())


def _run(task: Any, request: str) -> None:
    runner, server = _runner(), ledger_server()
    settings = runner.settings
    started = time.perf_counter()
    try:
        attempt = claim(
            server, request, task.request.id, settings.name, settings.device, settings.lease
        )
        if attempt is None:
            return
        finished = runner.run(attempt)
        committed = commit(server, attempt, finished)
    except GeneralError as error:  # Its lease will expire, and it will run again.
        log.warning("request %s was dropped: %s", request, error)
        return
    log.info(
        "request %s, attempt %d: %d jobs, %d failed, %.1f ms%s",
        request,
        attempt.number,
        len(finished),
        sum(bool(job.result.status) for job in finished),
        (time.perf_counter() - started) * 1000,
        "" if committed else "; rejected, as the attempt is stale",
    )


def _set_up_logging(**_: Any) -> None:
    configure_logging(read_settings())


run = app.task(_run, name="poolq.run", bind=True, Request=WatchedRequest)
signals.setup_logging.connect(_set_up_logging)
