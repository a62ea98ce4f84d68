"""The fleet's state as Prometheus metrics, read from the ledger at each scrape."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

from poolq_shared.config.devices import parse_device
from poolq_shared.config.model_config import PRIORITIES
from poolq_shared.config.routing import ANY, routes_served
from poolq_shared.config.worker_settings import resolve_url
from poolq_shared.errors import PoolqError
from poolq_shared.ledger.connection import Server, outages_until
from poolq_shared.ledger.fleet import live_workers
from poolq_shared.ledger.overview import Load, load_of
from poolq_shared.wire.messages import Worker

# These are reported even at 0, since an autoscaler cannot act on a series that is missing.
_USUAL_DEVICES = (ANY, "CPU", "GPU")
# A silent Redis is tried twice, which must end well within the 10 s that Prometheus waits.
_TIMEOUT = 2


def serve(url: str | None, host: str, port: int) -> int:
    """Serves from a thread, and returns the port."""
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Ledger(Server(resolve_url(url), _TIMEOUT)))
    return start_http_server(port, host, registry)[0].server_port


class _Ledger(Collector):
    def __init__(self, server: Server) -> None:
        self._server = server

    def collect(self) -> Iterator[Metric]:
        try:
            with outages_until(0):
                found = [*_metrics(load_of(self._server), live_workers(self._server))]
        except PoolqError:
            found = []
        yield _metric("redis_up", "Whether Redis answered", "", {"": bool(found)})
        yield from found


def _metrics(load: Load, workers: list[Worker]) -> Iterator[Metric]:
    depths = dict.fromkeys(map(" ".join, itertools.product(_USUAL_DEVICES, PRIORITIES)), 0)
    depths |= {f"{queue.device} {queue.priority}": queue.depth for queue in load.queues}
    yield _metric("queue_depth", "Requests that wait for a worker", "device priority", depths)

    serving = Counter(dict.fromkeys([*_USUAL_DEVICES, *(q.device for q in load.queues)], 0))
    live, slots, busy = (Counter({"CPU": 0}) for _ in range(3))
    for worker in workers:
        serving.update(routes_served(parse_device(worker.device)))
        live[worker.device] += 1
        slots[worker.device] += worker.slots
        busy[worker.device] += worker.busy
    yield _metric("queue_workers", "Live workers that take from a queue", "device", serving)
    yield _metric("workers", "Live workers", "device", live)
    yield _metric("slots", "Requests that the workers can run at once", "device", slots)
    yield _metric("slots_busy", "Slots that are running a request", "device", busy)

    yield _metric("requests_unfinished", "Requests in any state", "", {"": load.unfinished})
    yield _metric("requests_running", "Requests that hold a lease", "", {"": load.running})
    yield _metric("room_bytes", "Bytes reserved for tensors in Redis", "", {"": load.room})
    outcomes = {status.name: count for status, count in load.outcomes.items()}
    yield _metric("outcomes_total", "Jobs that have ended", "status", outcomes)
    yield _metric(
        "stage_seconds_total", "Time that jobs spent in a stage", "stage", load.stage_seconds
    )


def _metric(name: str, about: str, labels: str, values: Mapping[str, float]) -> Metric:
    """`labels` and each key of `values` are words with spaces between them."""
    family = name.removesuffix("_total")
    metric = Metric(f"poolq_{family}", about, "gauge" if family == name else "counter")
    for key, value in values.items():
        metric.add_sample(
            f"poolq_{name}", dict(zip(labels.split(), key.split(), strict=True)), value
        )
    return metric
