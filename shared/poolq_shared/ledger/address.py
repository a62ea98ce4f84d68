"""Reads the URL of a Redis. No message quotes it, as it may hold a password."""

from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from poolq_shared.errors import ParameterMismatch

# Longer than any blocking read, and than a few megabytes take on a slow link.
SOCKET_TIMEOUT = 5

# Valkey's and Celery's names for redis-py's schemes.
_SCHEMES = {"valkey": "redis", "valkeys": "rediss", "redis+socket": "unix", "socket": "unix"}
_FORMS = "write redis://[user:password@]host:port/db, rediss://... or unix:///path"


def connection_options(url: str, timeout: float = SOCKET_TIMEOUT) -> dict[str, Any]:
    """The arguments of a redis-py connection pool. TLS checks the certificate and the name."""
    given = _parse(url)
    kind = given.pop("connection_class", redis.Connection)
    if "virtual_host" in given:
        given["db"] = _database(given.pop("virtual_host"))
    if "ssl_cert_reqs" in given:
        given["ssl_cert_reqs"] = given["ssl_cert_reqs"].lower().removeprefix("cert_")
    for name in given.keys() - {"max_connections"}:
        try:
            kind(**{name: given[name]})
        except (ValueError, TypeError, AttributeError, redis.RedisError):
            advice = "; TLS needs rediss://" if name.startswith("ssl") else ""
            raise _invalid(
                f"redis-py does not take its option {name}, or that value{advice}"
            ) from None
    return {
        "db": 0,
        "socket_read_size": 2**18,
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        **({"ssl_check_hostname": True} if kind is redis.SSLConnection else {}),
        **given,
        "connection_class": kind,
        "protocol": 2,
        "decode_responses": False,
        "retry": Retry(NoBackoff(), 0),
    }


def _parse(url: str) -> dict[str, Any]:
    scheme, _, rest = url.strip().partition("://")
    scheme = _SCHEMES.get(scheme.lower(), scheme.lower())
    try:
        parts = urlsplit(url := f"{scheme}://{rest}")
        given = dict(redis.connection.parse_url(url))  # type: ignore[no-untyped-call]
        stray = parts.fragment + "".join(given) + ("" if scheme == "unix" else parts.path)
        if "@" in stray:
            raise ValueError("a part of the password was taken for something else")
    except ValueError:
        raise _invalid(
            f"{_FORMS}, with special characters of the password percent-encoded"
        ) from None
    if scheme != "unix" and parts.path.strip("/"):
        _database(parts.path.strip("/"))  # redis-py would take any other text for 0.
    return given


def _database(text: str) -> int:
    if not text.isascii() or not text.isdecimal():
        raise _invalid(f"its database must be a number, as in /3, not {text!r:.40}")
    return int(text)


def _invalid(reason: str) -> ParameterMismatch:
    return ParameterMismatch(f"the Redis URL is not valid: {reason}")
