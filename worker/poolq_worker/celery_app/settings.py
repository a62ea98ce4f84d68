"""This process's settings and its connection, both from the environment."""

import os
from functools import cache

import msgspec

from poolq_shared.config.worker_settings import SETTINGS_VARIABLE, WorkerSettings, resolve_url
from poolq_shared.ledger.connection import Server


def read_settings() -> WorkerSettings:
    return msgspec.json.decode(os.environ.get(SETTINGS_VARIABLE, "{}"), type=WorkerSettings)


@cache
def ledger_server() -> Server:
    return Server(resolve_url(None))


# In a child, the environment holds what the parent has resolved, and no longer changes.
pinned_settings = cache(read_settings)
