"""Takes one request from its claim to its commit."""

import time
from functools import lru_cache

from poolq_shared.config.worker_settings import WorkerSettings
from poolq_shared.errors import GeneralError, PoolqError
from poolq_shared.ledger.attempts import Attempt, Finished, claim, commit, leave, park
from poolq_shared.ledger.connection import Server
from poolq_shared.wire.messages import NewerFormat, failure
from poolq_worker.run.logs import log, log_request
from poolq_worker.run.pack import run_pack
from poolq_worker.run.tiled_job import coordinate
from poolq_worker.run.work import read_request

# After leaving a request, so that another worker gets it and this one does not spin.
_NEWER_PAUSE = 0.1


def run_request(server: Server, settings: WorkerSettings, request: str, delivery: str) -> None:
    started = time.perf_counter()
    try:
        attempt = claim(server, request, delivery, settings.name, settings.device, settings.lease)
        if attempt is None:
            return
        finished = _run(server, settings, attempt)
        if finished is None:
            park(server, attempt)
            ending = "tiled"
        else:
            ending = "committed" if commit(server, attempt, finished) else "stale"
    except NewerFormat:
        time.sleep(_NEWER_PAUSE)
        return
    except GeneralError as error:  # Its lease will expire, and it will run again.
        log.warning("request %s was dropped: %s", request, error)
        return
    log_request(attempt, ending, finished or [], time.perf_counter() - started)


def _run(server: Server, settings: WorkerSettings, attempt: Attempt) -> list[Finished] | None:
    """None means that its job has been handed out as tiles. Raises if Redis is away."""
    try:
        work, specs = read_request(server, settings, attempt)
    except NewerFormat as error:
        leave(server, attempt)
        _say_once(error.message, int(time.time() // 60))
        raise
    except PoolqError as error:
        return [Finished(failure(job, error)) for job in attempt.jobs]
    if len(specs) == 1 and specs[0].tiling is not None:
        result = coordinate(work, specs[0], specs[0].tiling)
        return None if result is None else [result]
    return run_pack(work, specs)


@lru_cache(maxsize=1)
def _say_once(cause: str, minute: int) -> None:
    log.warning("This worker needs upgrading, and leaves jobs to other workers: %s", cause)
