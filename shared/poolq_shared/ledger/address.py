"""One URL names the server, for the ledger and for Celery's broker alike."""

import os
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from poolq_shared.errors import ParameterMismatch

URL_VARIABLE = "POOLQ_REDIS_URL"
DEFAULT_URL = "redis://127.0.0.1:6379/0"

# Longer than any blocking read, and than a few megabytes take on a slow link.
SOCKET_TIMEOUT = 5


def resolve_url(url: str | None) -> str:
    return url or os.environ.get(URL_VARIABLE) or DEFAULT_URL


def connection_options(url: str) -> dict[str, Any]:
    """The arguments of a redis-py connection pool. TLS checks the certificate and the name."""
    try:
        given = dict(redis.connection.parse_url(url))  # type: ignore[no-untyped-call]
        kind = given.setdefault("connection_class", redis.Connection)
        options = {
            "db": 0,
            "socket_read_size": 2**18,
            "socket_timeout": SOCKET_TIMEOUT,
            "socket_connect_timeout": SOCKET_TIMEOUT,
            **({"ssl_check_hostname": True} if kind is redis.SSLConnection else {}),
            **given,
            "protocol": 2,
            "decode_responses": False,
            "retry": Retry(NoBackoff(), 0),
        }
        kind(
            **{k: v for k, v in options.items() if k not in ("connection_class", "max_connections")}
        )
    except (ValueError, TypeError, AttributeError, redis.RedisError):
        # The parser's own message can quote a part of the password.
        raise ParameterMismatch(
            "the Redis URL is not valid; write redis://[user:password@]host:port/db, rediss://... "
            "or unix:///path, with special characters of the password percent-encoded"
        ) from None
    return options


def describe(options: dict[str, Any]) -> str:
    """The server's address, without credentials."""
    return str(options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}")
