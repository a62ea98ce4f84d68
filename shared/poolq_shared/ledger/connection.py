"""A connection to Redis that runs the ledger's scripts and rides out short outages."""

import errno
import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar, cast

import hiredis
from redis import exceptions
from redis.connection import PythonRespSerializer

from poolq_shared.checks import seconds_from_environment
from poolq_shared.errors import GeneralError, NetworkNotRead
from poolq_shared.ledger.address import SOCKET_TIMEOUT, read_address
from poolq_shared.ledger.keys import Keys
from poolq_shared.ledger.pools import open_pool
from poolq_shared.ledger.replication import Replication

T = TypeVar("T")
Command = Sequence[Any]

# Each file may use what the ones before it define.
_LIBRARY = ("base", "room", "dispatch", "lifecycle")
_OUTAGES = (exceptions.ConnectionError, exceptions.TimeoutError)
_OF_CLUSTERS = (exceptions.AskError, exceptions.ClusterError, exceptions.ClusterCrossSlotError)
# Answers of a server that cannot work for now. redis-py has a class for some, and drops their code.
_REFUSALS = ("MISCONF ", "BUSY ", "NOREPLICAS ", "UNBLOCKED ", "TRYAGAIN ")
_REFUSAL_CODES = {exceptions.ReadOnlyError: "READONLY ", exceptions.MasterDownError: "MASTERDOWN "}

_LARGE_BYTES = 2**11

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
def _script(name: str, namespace: str) -> Script:
    folder = files(__package__) / "lua"
    shebang, body = (folder / f"{name}.lua").read_text().split("\n", 1)
    library = [(folder / "lib" / f"{part}.lua").read_text() for part in _LIBRARY]
    source = "\n".join([shebang, Keys(namespace).as_lua(), *library, body])
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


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
        self.url, self.address = url, read_address(url, timeout)
        self.keys = Keys(self.address.namespace)
        self.patience = seconds_from_environment("POOLQ_RETRY_SECONDS", 30)
        self._pool = open_pool(self.address)
        has_replicas = bool(self.address.sentinels)
        self._replication = Replication(self._pool, self.keys.state) if has_replicas else None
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
        if info.get("cluster_enabled") == "1":
            raise GeneralError(self._is_cluster())
        if "sentinel" in (info.get("redis_mode"), info.get("server_mode")):
            raise GeneralError(
                f"the server at {self.address} is a Sentinel; "
                "write redis+sentinel://host:port,host:port/name/0"
            )
        return info

    def script(self, name: str) -> Script:
        return _script(name, self.address.namespace)

    def call(self, *command: Any, lasting: bool = False) -> Any:
        return self.persist(lambda: self.exchange([command], lasting=lasting)[0])

    def run(self, script: str, *arguments: Any, lasting: bool = False) -> Any:
        return self.persist(lambda: self.run_once(script, *arguments, lasting=lasting))

    def run_once(
        self, script: str, *arguments: Any, after: Sequence[Command] = (), lasting: bool = False
    ) -> Any:
        """Runs a script, in the same round trip as the commands that it comes `after`."""
        source, sha = self.script(script)
        try:
            return self.exchange([*after, ("EVALSHA", sha, 0, *arguments)], lasting=lasting)[-1]
        except exceptions.NoScriptError:
            return self.exchange([("EVAL", source, 0, *arguments)], lasting=lasting)[0]

    def primary(self) -> tuple[str, int] | None:
        """The one that the Sentinels name now, if there are any. Later calls go to it."""
        if not self.address.sentinels:
            return None
        return cast(tuple[str, int], self.persist(self._pool.get_master_address, 0))

    def exchange(self, commands: Sequence[Command], *, lasting: bool = False) -> list[Any]:
        """One round trip, with no retry. Replies come as Redis sent them.

        With `lasting`, no failover undoes what it wrote or read.
        """
        connection, replication = self._pool.get_connection(), lasting and self._replication
        try:
            primary = replication and (connection.host, connection.port)
            more = replication.commands(primary) if replication else []
            connection.send_packed_command(_packed(connection, [*commands, *more]))
            replies = [_read(connection) for _ in (*commands, *more)]
            is_answered = bool(more) and type(replies[-1]) is int
            if replication and is_answered and not replication.may_go_on(primary, replies[-1]):
                raise _Refused("no replica has confirmed its latest writes")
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
        return replies[: len(commands)]

    def persist(self, action: Callable[[], T], patience: float | None = None) -> T:
        """Repeats `action` through an outage, and gives up after `patience` seconds of it."""
        deadline, pause, said = None, 0.02, ""
        while True:
            try:
                return action()
            except (exceptions.AuthenticationError, exceptions.NoPermissionError) as error:
                raise self._no_access(error) from None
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
                if "cluster mode" in str(error) or isinstance(error, _OF_CLUSTERS):
                    raise LedgerError(self._is_cluster()) from None
                if "user executing the script" in str(error) or "ACL failure" in str(error):
                    raise self._no_access(error) from None
                raise LedgerError(f"Redis at {self.address} answered: {error}") from error

    def close(self) -> None:
        self._pool.disconnect(inuse_connections=False)

    def _no_access(self, error: Exception) -> LedgerError:
        return LedgerError(
            f"Redis at {self.address} refused access ({str(error).partition(' script: ')[0]}); "
            "check the URL's user and password, the user's ACL, and the namespace (--namespace)"
        )

    def _is_cluster(self) -> str:
        return (
            f"the server at {self.address} is in cluster mode, over which Celery cannot spread a "
            "queue; use one primary, with redis+sentinel:// for failover and a namespace for "
            "each fleet"
        )

    def _outage(self, error: Exception) -> str:
        if isinstance(error, _Refused | exceptions.BusyLoadingError):
            return f"Redis at {self.address} cannot work for now: {str(error).rstrip('.')}"
        return f"Redis at {self.address} is unreachable ({error}); start it, or correct the URL"


def _packed(connection: Any, commands: Sequence[Command]) -> list[Any]:
    """hiredis packs small arguments fastest, and redis-py large ones. A view is never copied."""
    serializer: Any = PythonRespSerializer(_LARGE_BYTES, connection.encoder.encode)
    pieces, has_views = [], False
    for command in commands:
        has_views |= memoryview in map(type, command)
        if has_views or (type(last := command[-1]) is bytes and len(last) > _LARGE_BYTES):
            pieces += serializer.pack(*command)
        else:
            pieces.append(hiredis.pack_command(tuple(command)))
    return pieces if has_views else [b"".join(pieces)]


def _read(connection: Any) -> Any:
    try:
        return connection.read_response()
    except exceptions.ResponseError as error:
        text = _REFUSAL_CODES.get(type(error), "") + str(error)
        if type(error) in _REFUSAL_CODES or text.startswith(_REFUSALS):
            raise _Refused(text) from None  # A new connection may reach a new primary.
        return error
