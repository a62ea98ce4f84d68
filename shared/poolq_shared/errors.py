"""One exception for each status code that is not OK."""

import os
from collections.abc import Collection
from difflib import get_close_matches
from reprlib import Repr
from typing import ClassVar

from poolq_shared.limits import MAX_MESSAGE_BYTES
from poolq_shared.status import StatusCode


class PoolqError(Exception):
    """The root of poolq's errors, with a `.status` and a `.message`.

    >>> print(NotFound("no job 7"))
    [ NOT_FOUND ] no job 7
    """

    status: ClassVar[StatusCode] = StatusCode.GENERAL_ERROR

    def __init__(self, message: str) -> None:
        encoded = message.encode(errors="backslashreplace")
        self.message = encoded[:MAX_MESSAGE_BYTES].decode(errors="ignore")
        super().__init__(self.message)

    def __str__(self) -> str:
        return f"[ {self.status.name} ] {self.message}"


class GeneralError(PoolqError):
    """Redis is unreachable, an output is not writable, or `time_limit` passed.

    >>> try:
    ...     connect("unix:///no/such/socket")
    ... except GeneralError as error:
    ...     print(error)
    [ GENERAL_ERROR ] Redis at /no/such/socket is unreachable ...
    """

    status = StatusCode.GENERAL_ERROR


class Unsupported(PoolqError):
    """A dtype, layout, device kind or message version that poolq lacks.

    >>> pool(np.ones(4, complex), Pooling("max", 2))
    Traceback (most recent call last):
    poolq.Unsupported: [ NOT_IMPLEMENTED ] dtype complex128 is not supported; ...
    """

    status = StatusCode.NOT_IMPLEMENTED


class NetworkNotLoaded(PoolqError):
    """No worker came within `queue_timeout`, or a kernel or driver failed to load.

    >>> config = ModelConfig(device="GPU.9", queue_timeout=0.1)
    >>> client.submit(np.ones(4), Pooling("max", 2), config).result()
    Traceback (most recent call last):
    poolq.NetworkNotLoaded: [ NETWORK_NOT_LOADED ] no worker served GPU.9 ...
    """

    status = StatusCode.NETWORK_NOT_LOADED


class ParameterMismatch(PoolqError):
    """An invalid or ambiguous pooling, config or hint.

    >>> Pooling("max", kernel=0)
    Traceback (most recent call last):
    poolq.ParameterMismatch: [ PARAMETER_MISMATCH ] kernel must be ...
    """

    status = StatusCode.PARAMETER_MISMATCH


class NotFound(PoolqError):
    """An unknown or expired id, file, dataset or device.

    >>> client.submit("missing.npy", Pooling("max", 2))
    Traceback (most recent call last):
    poolq.NotFound: [ NOT_FOUND ] missing.npy: there is no such file
    """

    status = StatusCode.NOT_FOUND


class OutOfBounds(PoolqError):
    """An index, number or path lies outside what is allowed.

    >>> pool(np.ones(300), Pooling("max", 2, save_index=True, index_type="uint8"))
    Traceback (most recent call last):
    poolq.OutOfBounds: [ OUT_OF_BOUNDS ] index_mode image has 300 positions ...
    """

    status = StatusCode.OUT_OF_BOUNDS


class Unexpected(PoolqError):
    """The job kept crashing its worker, or met a bug. The worker's log has the details.

    >>> job = client.submit(np.ones(4), Pooling("max", 2))
    >>> try:
    ...     output = job.result()
    ... except Unexpected:
    ...     print("see the log of", job.outcome().worker)
    """

    status = StatusCode.UNEXPECTED


class RequestBusy(PoolqError):
    """Redis has no memory for the job now, or `max_async_requests` is reached.

    >>> config = ModelConfig(device="GPU.9", max_async_requests=1)
    >>> [client.submit(np.ones(4), Pooling("max", 2), config, block=False) for _ in range(2)]
    Traceback (most recent call last):
    poolq.RequestBusy: [ REQUEST_BUSY ] max_async_requests is 1, ...
    """

    status = StatusCode.REQUEST_BUSY


class ResultNotReady(PoolqError):
    """The job is running.

    >>> job = client.submit(np.ones(4), Pooling("max", 2))
    >>> try:
    ...     output = job.result(timeout=0)
    ... except (InferNotStarted, ResultNotReady):
    ...     output = job.result()
    """

    status = StatusCode.RESULT_NOT_READY


class NotAllocated(PoolqError):
    """Out of memory, or a tensor is gone from Redis.

    >>> job = client.submit(np.ones(4), Pooling("max", 2))
    >>> first = job.result()
    >>> client.job(job.id).result()
    Traceback (most recent call last):
    poolq.NotAllocated: [ NOT_ALLOCATED ] the tensor is gone from Redis: ...
    """

    status = StatusCode.NOT_ALLOCATED


class InferNotStarted(PoolqError):
    """The job is queued.

    >>> client.submit(np.ones(4), Pooling("max", 2), ModelConfig(device="GPU.9")).result(0)
    Traceback (most recent call last):
    poolq.InferNotStarted: [ INFER_NOT_STARTED ] job ... is queued, and no live worker ...
    """

    status = StatusCode.INFER_NOT_STARTED


class NetworkNotRead(PoolqError):
    """An input file or message cannot be read.

    >>> client.submit(io.BytesIO(b"junk"), Pooling("max", 2))
    Traceback (most recent call last):
    poolq.NetworkNotRead: [ NETWORK_NOT_READ ] the open file: the file is not ...
    """

    status = StatusCode.NETWORK_NOT_READ


class InferCancelled(PoolqError):
    """The job was cancelled.

    >>> job = client.submit(np.ones(4), Pooling("max", 2), ModelConfig(device="GPU.9"))
    >>> job.cancel() and job.result()
    Traceback (most recent call last):
    poolq.InferCancelled: [ INFER_CANCELLED ] the job was cancelled
    """

    status = StatusCode.INFER_CANCELLED


_BY_STATUS = {error.status: error for error in PoolqError.__subclasses__()}
for _error in (PoolqError, *_BY_STATUS.values()):
    _error.__module__ = "poolq"  # A traceback names it as users import it.
_BRIEF = Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


def error_for(status: StatusCode, message: str) -> PoolqError:
    """The exception of a status that travelled as data."""
    return _BY_STATUS[status](message)


def naming(error: PoolqError, path: object, key: str | None = None) -> PoolqError:
    """The error, with the name of the file that it is about. `key` is one match of a pattern."""
    name = os.fsdecode(path) if isinstance(path, bytes | os.PathLike) else str(path)
    message = error.message if name in error.message else f"{name}: {error.message}"
    message = f"{key} in {message}" if key and message.startswith(f"{name}: ") else message
    return error if message == error.message else type(error)(message)


def invalid(field: str, value: object, valid: str) -> ParameterMismatch:
    """The error for a setting, naming the field, its value and what would be valid."""
    return ParameterMismatch(f"{field} must be {valid}, not {_BRIEF.repr(value)}")


def not_one_of(field: str, value: object, choices: Collection[str]) -> ParameterMismatch:
    """The error for a word that is not among `choices`, with the nearest one."""
    message = invalid(field, value, f"one of {', '.join(choices)}").message
    nearest = get_close_matches(value, choices, n=1) if isinstance(value, str) else []
    return ParameterMismatch(f"{message}; did you mean {nearest[0]!r}?" if nearest else message)


def missing_extra(what: str, library: str | None, extra: str = "formats") -> Unsupported:
    command = f'pip install ".[{extra}]"'
    return Unsupported(
        f"{what} need {library}; install poolq with its {extra} extra, as in: {command}"
    )
