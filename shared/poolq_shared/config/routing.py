"""Which queues a request goes to, and which a worker takes from.

A route is a name that workers take jobs under: a device, a kind of device, or `ANY`.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from poolq_shared.config.devices import Device, parse_device
from poolq_shared.config.model_config import PRIORITIES, ModelConfig
from poolq_shared.config.placement import parse_placement

ANY = "ANY"


class Routing(NamedTuple):
    """What the ledger needs to know of a `ModelConfig`."""

    routes: tuple[str, ...]
    ordered: bool  # Whether the first live route takes the request, rather than the first free.
    priority: str
    limit: int
    queue_timeout: float | None
    time_limit: float


@lru_cache(maxsize=256)
def routing_of(config: ModelConfig) -> Routing:
    policy, devices, _ = parse_placement(config.device)
    routes = tuple(map(str, devices))
    if not routes or (policy == "MULTI" and {"CPU", "GPU"}.issubset(routes)):
        routes = (ANY,)
    return Routing(
        routes,
        policy == "HETERO",
        config.priority,
        config.max_async_requests,
        config.queue_timeout,
        config.time_limit,
    )


def routes_served(device: Device) -> list[str]:
    """The routes of a worker on `device`, starting with those that fewest others can serve."""
    return list(dict.fromkeys([str(device), device.kind, ANY]))


def queues_served(device: Device) -> list[str]:
    """Its queues, in the order in which it takes from them. A queue is a route at one priority."""
    return [f"{route}:{level}" for level in PRIORITIES for route in routes_served(device)]


def able_devices(config: ModelConfig, devices: Iterable[str]) -> list[str]:
    """Those of the workers' `devices` that take jobs with this config."""
    routes = set(routing_of(config).routes)
    return sorted({name for name in devices if routes & set(routes_served(parse_device(name)))})


def unserved_advice(config: ModelConfig, devices: Iterable[str]) -> str | None:
    """What to do, if none of the workers' `devices` takes jobs with this config."""
    return None if able_devices(config, devices) else start_a_worker(routing_of(config).routes)


def start_a_worker(routes: Sequence[str]) -> str:
    device = "CPU" if routes[0] == ANY else routes[0]
    return f"no live worker serves its device; start one with: poolq worker -d {device}"
