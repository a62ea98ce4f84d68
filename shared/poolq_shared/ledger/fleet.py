"""The live workers, and the tick that repairs what dead ones leave behind."""

from collections.abc import Iterable

import msgspec

from poolq_shared.ledger.connection import Server

# A worker that is silent for this many seconds loses its requests.
DEFAULT_LEASE = 5.0


class Worker(msgspec.Struct, frozen=True):
    """A live worker. `busy` of its `slots` were running a request at its last heartbeat."""

    name: str
    device: str
    pid: int
    slots: int
    busy: int
    allow: tuple[str, ...] = ()  # The folders whose files it may open.
    memory: int = 0  # The bytes that one request may take there.


def live_workers(server: Server) -> list[Worker]:
    workers = [msgspec.json.decode(text, type=Worker) for text in server.run("workers")]
    return sorted(workers, key=lambda worker: worker.name)


def beat(
    server: Server,
    worker: Worker,
    routes: Iterable[str],
    lease: float,
    deliveries: Iterable[str],
    *,
    leaving: bool,
) -> None:
    """Renews the leases of `deliveries`, and offers the worker on its routes unless `leaving`."""
    description = b"" if leaving else msgspec.json.encode(worker)
    arguments = (worker.name, description, " ".join(routes), int(lease * 1000), *deliveries)
    server.persist(lambda: server.run_once("heartbeat", *arguments), patience=0)


def tick(server: Server) -> None:
    server.run("tick", int(DEFAULT_LEASE * 1000))
