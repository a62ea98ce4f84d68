"""Queues requests that no worker takes, and has Redis account for one tick over them."""

import numpy as np

import poolq
from poolq_shared.ledger.fleet import tick
from tests.marks import MAX2

BACKLOGS = {
    "plain": {},
    "max_async_requests": {"max_async_requests": 8},
    "queue_timeout": {"queue_timeout": 3600},
}


def queue_requests(url, count, settings):
    config = poolq.ModelConfig(performance="latency", **settings)
    with poolq.connect(url) as client:
        client.map([np.arange(4)] * count, MAX2, config)


def make_timeouts_due(fleet):
    """Each deadline becomes its request's sequence number: long past, and with no ties."""
    (waiting,) = fleet.redis.keys("poolq:waiting:*")
    fleet.redis.raw.zinterstore("poolq:timeouts", {"poolq:timeouts": 0, waiting: 1})


def tick_statistics(fleet):
    """Redis's `calls` and `usec` by command, for one tick that does its work."""
    raw = fleet.redis.raw
    raw.hdel("poolq:state", "tick", "paused")
    raw.config_resetstat()
    tick(fleet.client._session.server)
    return {name.removeprefix("cmdstat_"): row for name, row in raw.info("commandstats").items()}
