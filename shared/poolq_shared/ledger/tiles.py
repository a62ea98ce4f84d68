"""A tiled job in the ledger: its tiles are a batch, which its own request waits for."""

from collections.abc import Iterator
from typing import NamedTuple

from poolq_shared.ledger.attempts import Attempt
from poolq_shared.ledger.batches import Entry, read_entries
from poolq_shared.ledger.connection import Server


class Count(NamedTuple):
    recorded: int
    finished: int
    failed: int  # Or cancelled.


def count(server: Server, batch: str) -> Count:
    fields = ("size", "finished", "failed", "cancelled")
    size, finished, *bad = (
        int(n or 0) for n in server.call("HMGET", f"poolq:batch:{batch}", *fields)
    )
    return Count(size, finished, sum(bad))


def entries(server: Server, batch: str) -> Iterator[Entry]:
    position = (0, 0)
    while found := read_entries(server, batch, position, 0):
        yield from found
        position = found[-1].position


def park(server: Server, attempt: Attempt) -> None:
    server.run("park", attempt.request, attempt.token)


def all_kept(server: Server, batch: str) -> bool:
    """Whether Redis still holds the output of every tile."""
    stores = [entry.outputs for entry in entries(server, batch)]
    return bool(stores) and server.call("EXISTS", *stores) == len(stores)
