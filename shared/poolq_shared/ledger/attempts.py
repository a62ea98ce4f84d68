"""The worker's way through the ledger: claim a request, then commit its outcomes."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from poolq_shared.arrays.dtypes import Array
from poolq_shared.ledger.connection import Full, Server
from poolq_shared.ledger.stores import to_fields, writes
from poolq_shared.profile import Stage, Stopwatch
from poolq_shared.status import StatusCode
from poolq_shared.wire.messages import Report, Result, encode_report, tally_of

# base.lua's retention. It only matters if this process dies before its commit.
_ORPHAN_SECONDS = 24 * 3600
_FULL_PAUSE = 0.2
# Outputs this small go in the round trip of their commit.
_SMALL_BYTES = 2**16


@dataclass(frozen=True, slots=True)
class Attempt:
    """One run of a request. Only the attempt whose token is current can commit."""

    request: str
    token: str
    jobs: list[int]  # Those that have no outcome yet.
    inputs: str
    number: int
    can_pass_on: bool  # Whether a later device of a HETERO list is live.
    description: bytes | None
    lone_chunk: bytes | None  # All that its inputs hold, if that is one small chunk.


class Finished(NamedTuple):
    """A job's result, with the arrays that go with it."""

    result: Result
    arrays: Sequence[Array] = ()
    stages: Sequence[Stage] = ()  # Jobs that ran together share the one object.


def claim(
    server: Server, request: str, delivery: str, worker: str, device: str, lease: float
) -> Attempt | None:
    """Starts an attempt, unless the request is running elsewhere or is over."""
    token = secrets.token_hex(8)
    reply = server.run("claim", request, token, delivery, worker, device, int(lease * 1000))
    if not reply:
        return None
    jobs, inputs, number, can_pass_on, *stored = reply
    return Attempt(
        request, token, _numbers(jobs), inputs.decode(), number, bool(can_pass_on), *stored
    )


def commit(server: Server, attempt: Attempt, finished: Sequence[Finished]) -> bool:
    """Records the results, waiting for as long as Redis is full. False if the attempt is stale.

    The attempt's jobs that have no result here move on to the request's next device. Those
    that are INFER_NOT_STARTED go back to its queue.
    """
    jobs, upload = attempt.jobs, True
    while True:
        try:
            answer, *detail = server.persist(
                lambda: _commit_once(server, attempt, jobs, finished, upload)  # noqa: B023
            )
        except Full:
            time.sleep(_FULL_PAUSE)
            upload = False  # Asks first whether the outputs are still wanted.
            continue
        if answer in (b"committed", b"stale"):
            return bool(answer == b"committed")
        jobs, upload = _numbers(detail[0]) if answer == b"changed" else jobs, True


def still_wanted(server: Server, attempt: Attempt) -> set[int]:
    """The attempt's jobs that are not cancelled; none, if the attempt is stale."""
    return set(_numbers(server.run("wanted", attempt.request, attempt.token)))


def report_dead_child(server: Server, delivery: str, worker: str, cause: str, detail: str) -> None:
    """Says that the process running a delivery crashed, or was stopped at its `time_limit`."""
    server.run("child_died", delivery.partition("#")[0], delivery, worker, cause, detail)


def _numbers(text: bytes) -> list[int]:
    return [int(word) for word in text.split()]


def _report(finished: Sequence[Finished], store: Stage) -> Report:
    report = Report([])
    numbers: dict[int, int] = {}
    for result, arrays, stages in finished:
        if id(stages) not in numbers:
            numbers[id(stages)] = len(report.profiles)
            report.profiles.append([store, *stages] if arrays else [*stages])
        result.profile = numbers[id(stages)]
        report.results.append(result)
    return report


def _commit_once(
    server: Server, attempt: Attempt, jobs: list[int], finished: Sequence[Finished], upload: bool
) -> list[bytes]:
    wanted = set(jobs)
    finished = [job for job in finished if job.result.index in wanted]
    stays = len(finished) == len(wanted)
    finished = [job for job in finished if job.result.status != StatusCode.INFER_NOT_STARTED]
    results = [job.result for job in finished]
    watch = Stopwatch()
    fields = [field for job in finished for field in to_fields(job.result.index, job.arrays)]
    outputs = server.keys.outputs(attempt.request, attempt.token)
    size = sum([len(chunk) for _, chunk in fields])
    expire = ("EXPIRE", outputs, _ORPHAN_SECONDS)
    trips = [[write, expire] for write in writes(outputs, fields)] if upload else []
    along = trips.pop() if trips and size <= _SMALL_BYTES else []
    for trip in trips:
        server.exchange(trip)
    store = watch.stage("store", "redis").shared_by(max(len(finished), 1))
    report = _report(finished, store)
    reply: list[bytes] = server.run_once(
        "commit",
        attempt.request,
        attempt.token,
        " ".join(map(str, jobs)),
        encode_report(report),
        len(results),
        " ".join(str(result.index) for result in results if result.status != StatusCode.OK),
        " ".join(map(str, sorted(wanted.difference(result.index for result in results)))),
        len(fields),
        size,
        tally_of(report),
        int(stays),
        after=along,
        lasting=True,
    )
    return reply


def park(server: Server, attempt: Attempt) -> None:
    """Sets a tiled job's request aside until its tiles are over."""
    server.run("park", attempt.request, attempt.token)


def leave(server: Server, attempt: Attempt) -> None:
    """Gives a request back, as if it had not been claimed."""
    server.run("leave", attempt.request, attempt.token)
