"""Every override of kombu: it connects as the ledger does, and drops bad messages."""

import time
from contextlib import suppress
from queue import Empty
from typing import Annotated, Any, Literal

import msgspec
from kombu.transport import redis as kombu_redis
from redis.exceptions import OutOfMemoryError, ResponseError

from poolq_shared.config.worker_settings import resolve_url
from poolq_shared.ledger import keys
from poolq_shared.ledger.address import connection_options
from poolq_shared.limits import MAX_SECONDS
from poolq_worker.run.logs import log

_REFUSED_PAUSE = 0.25

_Id = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f:#-]{1,200}$")]
_Seconds = Annotated[float, msgspec.Meta(gt=0, le=MAX_SECONDS)]


class _Headers(msgspec.Struct):
    task: Literal["poolq.run"]
    id: _Id
    timelimit: tuple[_Seconds, None]
    poolq_sequence: int


class _Properties(msgspec.Struct):
    delivery_tag: _Id
    delivery_info: dict[str, str]


class _Message(msgspec.Struct, rename="kebab"):
    """All that Celery gets to see of a message. `dispatch.lua` writes them."""

    body: Annotated[str, msgspec.Meta(pattern=r'^\[\["[0-9a-f:]{1,100}"\],\{\},\{\}\]$')]
    content_type: Literal["application/json"]
    content_encoding: Literal["utf-8"]
    headers: _Headers
    properties: _Properties


def _note_dropped(error: Exception) -> None:
    # If it stood for a request, the tick publishes that again.
    log.warning("dropped a message that poolq did not write: %.200r", error)


class Channel(kombu_redis.Channel):  # type: ignore[misc]
    _last_refusal = ""

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        """kombu reads URLs its own way: it would accept any certificate for `rediss://`."""
        options = connection_options(resolve_url(None))
        self.connection_class = options["connection_class"]
        wrapped = super()._connparams(asynchronous)["connection_class"]
        # Without pings, `celery inspect` would stay unheard on a connection that a partition broke.
        pings = {"health_check_interval": self.health_check_interval}
        return options | pings | {"connection_class": wrapped}

    def _brpop_read(self, **options: Any) -> Any:
        try:
            return super()._brpop_read(**options)
        except ResponseError as error:
            # Celery would connect anew, with a traceback each time.
            if str(error) != self._last_refusal:
                log.warning("Redis refused to hand out work, and is asked again: %s", error)
            self._last_refusal = str(error)
            self.client.connection.disconnect()  # The next one may reach a new primary.
            time.sleep(_REFUSED_PAUSE)
            raise Empty from None
        except (ValueError, TypeError, RecursionError) as error:  # It is not even JSON.
            _note_dropped(error)
            return True

    # These three set up the mailbox of `celery inspect`. A full Redis refuses them, which must not
    # stop the worker.

    def _queue_bind(self, *arguments: Any) -> None:
        with suppress(OutOfMemoryError):
            super()._queue_bind(*arguments)

    def _receive(self) -> Any:
        with suppress(OutOfMemoryError):  # Redis 8 answers the subscription so.
            return super()._receive()
        return False

    def _size(self, queue: str) -> Any:
        with suppress(OutOfMemoryError):
            return super()._size(queue)
        return 0


class Transport(kombu_redis.Transport):  # type: ignore[misc]
    Channel = Channel
    # kombu takes an error in a reply for one of the channel, at which Celery exits.
    connection_errors = (*kombu_redis.Transport.connection_errors, ResponseError)

    def _deliver(self, message: Any, queue: str) -> None:
        if (keys.PREFIX + queue).startswith(keys.queue("")):
            try:
                message = msgspec.to_builtins(msgspec.convert(message, _Message))
            except msgspec.ValidationError as error:
                _note_dropped(error)
                return
        super()._deliver(message, queue)
