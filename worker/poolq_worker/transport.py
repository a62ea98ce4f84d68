"""kombu's Redis transport, connected exactly as the ledger is."""

from typing import Any

from kombu.transport import redis as kombu_redis

from poolq_shared.ledger.address import connection_options, resolve_url


class Channel(kombu_redis.Channel):  # type: ignore[misc]
    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        """kombu reads URLs its own way: it would accept any certificate for `rediss://`."""
        options = connection_options(resolve_url(None))
        self.connection_class = options["connection_class"]
        wrapped = super()._connparams(asynchronous)["connection_class"]
        return options | {"connection_class": wrapped}


class Transport(kombu_redis.Transport):  # type: ignore[misc]
    Channel = Channel
