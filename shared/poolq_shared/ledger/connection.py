"""A connection to Redis that runs the ledger's scripts and rides out short outages."""

import errno
import hashlib
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

import hiredis
import redis
from redis import exceptions

from poolq_shared.checks import seconds_from_environment
from poolq_shared.errors import GeneralError, NetworkNotRead
from poolq_shared.ledger import keys
from poolq_shared.ledger.address import SOCKET_TIMEOUT, connection_options

T = TypeVar("T")
Command = Sequence[Any]

# Each file may use what the ones before it define.
_LIBRARY = ("base", "room", "dispatch", "lifecycle")
_OUTAGES = (exceptions.ConnectionError, exceptions.TimeoutError)
# Answers of a server that cannot work for now. redis-py has a class for some, and drops their code.
_REFUSALS = ("MISCONF ", "BUSY ", "NOREPLICAS ", "UNBLOCKED ", "TRYAGAIN ")
_REFUSAL_CODES = {exceptions.ReadOnlyError: "READONLY ", exceptions.MasterDownError: "MASTERDOWN "}


# A managed service may leave these out.
_USUAL_INFO = {"redis_version": "7", "maxmemory": "0", "maxmemory_policy": "noeviction"}

_caller_deadline: ContextVar[float] = ContextVar("caller_deadline", default=math.inf)


@contextmanager
def outages_until(deadline: float) -> Iterator[None]:
    """Within this, no outage is waited out beyond `deadline`, on the monotonic clock."""
    token = _caller_deadline.set(deadline)
    try:
        yield
    finally:
        _caller_deadline.reset(token)


class Script(NamedTuple):
    source: str
    sha: str


@cache
def _script(name: str) -> Script:
    folder = files(__package__) / "lua"
    shebang, body = (folder / f"{name}.lua").read_text().split("\n", 1)
    library = [(folder / "lib" / f"{part}.lua").read_text() for part in _LIBRARY]
    source = "\n".join([shebang, keys.as_lua(), *library, body])
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


def script_id(name: str) -> str:
    return _script(name).sha


class LedgerError(GeneralError):
    """Something is wrong with Redis, and not with the job at hand."""


class Unreachable(LedgerError):
    """An outage has outlasted the caller's patience."""


class _Refused(exceptions.ConnectionError):
    """Redis answers, but cannot work for now."""


class Full(Exception):
    """Redis is at `maxmemory`, and refused a write."""


class Server:
    """Thread-safe. Every script is idempotent, so whatever an outage interrupts is repeated."""

    def __init__(self, url: str, timeout: float = SOCKET_TIMEOUT) -> None:
        options = connection_options(url, timeout)
        # Without credentials, so that it can go into a message.
        self.address = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"
        self.patience = seconds_from_environment("POOLQ_RETRY_SECONDS", 30)
        self._pool: Any = redis.ConnectionPool(**{"max_connections": sys.maxsize, **options})
        self.ended = ""  # Why the server is gone for good, if it is.

    def info(self, patience: float | None = 0) -> dict[str, str]:
        """The server's version and memory settings. By default it waits out no outage."""
        (text,) = self.persist(lambda: self.exchange([("INFO",)]), patience)
        lines = text.decode(errors="replace").splitlines()
        info = _USUAL_INFO | dict(line.split(":", 1) for line in lines if ":" in line)
        if int(info["redis_version"].split(".")[0]) < 7:
            raise GeneralError(
                f"the server at {self.address} is Redis {info['redis_version']}; "
                "upgrade it to Redis 7 or later, or to Valkey"
            )
        return info

    def call(self, *command: Any) -> Any:
        return self.persist(lambda: self.exchange([command])[0])

    def run(self, script: str, *arguments: Any) -> Any:
        return self.persist(lambda: self.run_once(script, *arguments))

    def run_once(self, script: str, *arguments: Any, after: Sequence[Command] = ()) -> Any:
        """Runs a script, in the same round trip as the commands that it comes `after`."""
        source, sha = _script(script)
        try:
            return self.exchange([*after, ("EVALSHA", sha, 0, *arguments)])[-1]
        except exceptions.NoScriptError:
            return self.exchange([("EVAL", source, 0, *arguments)])[0]

    def exchange(self, commands: Sequence[Command]) -> list[Any]:
        """One round trip, with no retry. Replies come as Redis sent them."""
        connection = self._pool.get_connection()
        try:
            connection.send_packed_command(_packed(connection, commands))
            replies = [_read(connection) for _ in commands]
        except BaseException:
            connection.disconnect()
            self.close()  # The idle ones have most likely met the same end.
            raise
        finally:
            self._pool.release(connection)
        for reply in replies:
            if isinstance(reply, exceptions.OutOfMemoryError):
                raise Full from reply
            if isinstance(reply, exceptions.ResponseError):
                raise reply
        return replies

    def persist(self, action: Callable[[], T], patience: float | None = None) -> T:
        """Repeats `action` through an outage, and gives up after `patience` seconds of it."""
        deadline, pause, said = None, 0.02, ""
        while True:
            try:
                return action()
            except (exceptions.AuthenticationError, exceptions.NoPermissionError) as error:
                raise LedgerError(
                    f"Redis at {self.address} refused access ({error}); "
                    "check the user and password in the URL, and the user's ACL"
                ) from None
            except _OUTAGES as error:
                if self.ended:
                    raise LedgerError(self.ended) from None
                if getattr(error.__context__, "errno", None) == errno.EFAULT:
                    raise NetworkNotRead(
                        "an input's file was cut short while it was sent"
                    ) from None
                now = time.monotonic()
                if deadline is None:  # An idle connection may have gone stale: try a new one.
                    deadline = now + (self.patience if patience is None else patience)
                    continue
                if now >= min(deadline, _caller_deadline.get()):
                    raise Unreachable(self._outage(error)) from None
                if isinstance(error, _Refused) and not said:
                    logging.getLogger("poolq").warning("%s; waiting", said := self._outage(error))
                time.sleep(pause)
                pause = min(2 * pause, 0.25)
            except exceptions.RedisError as error:
                raise LedgerError(f"Redis at {self.address} answered: {error}") from error

    def close(self) -> None:
        self._pool.disconnect(inuse_connections=False)

    def _outage(self, error: Exception) -> str:
        if isinstance(error, _Refused | exceptions.BusyLoadingError):
            return f"Redis at {self.address} cannot work for now: {str(error).rstrip('.')}"
        return f"Redis at {self.address} is unreachable ({error}); start it, or correct the URL"


def _packed(connection: Any, commands: Sequence[Command]) -> Any:
    """hiredis packs many small arguments fastest, and redis-py sends a large view with no copy."""
    if any(type(command[-1]) is memoryview for command in commands):
        return connection.pack_commands(commands)
    return [b"".join([hiredis.pack_command(tuple(command)) for command in commands])]


def _read(connection: Any) -> Any:
    try:
        return connection.read_response()
    except exceptions.ResponseError as error:
        text = _REFUSAL_CODES.get(type(error), "") + str(error)
        if type(error) in _REFUSAL_CODES or text.startswith(_REFUSALS):
            raise _Refused(text) from None  # A new connection may reach a new primary.
        return error
