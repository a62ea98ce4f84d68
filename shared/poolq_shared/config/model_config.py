"""`ModelConfig`: where and how a job runs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from poolq_shared.checks import positive, whole_number, word
from poolq_shared.config import openvino_names
from poolq_shared.config.placement import parse_placement, parse_streams
from poolq_shared.errors import NotFound, OutOfBounds, ParameterMismatch, invalid
from poolq_shared.limits import MAX_SECONDS

PRIORITIES = ("high", "medium", "low")


@dataclass(frozen=True, kw_only=True, repr=False)
class ModelConfig:
    """Where and how a job runs. docs/configuration.md gives each field's effect.

    >>> ModelConfig(device="multi:gpu(4),cpu(2)", priority="high")
    ModelConfig(device='MULTI:GPU(4),CPU(2)', max_async_requests=6, priority='high')
    """

    device: str = "AUTO"
    max_async_requests: int = 0
    num_streams: int | str | None = None
    num_threads: int = 0
    priority: str = "medium"
    performance: str = "throughput"
    precision: str = "exact"
    queue_timeout: float | None = None
    time_limit: float = 3600.0

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise invalid("device", self.device, "a name such as AUTO, CPU, GPU.1 or MULTI:GPU,CPU")
        placement = parse_placement(self.device)
        limit = whole_number("max_async_requests", self.max_async_requests, 0)
        priority = word("priority", self.priority, (*PRIORITIES, "none"))
        timeout = self.queue_timeout
        checked = {
            "device": str(placement),
            "max_async_requests": limit or sum(placement.requests),
            "num_streams": parse_streams(self.num_streams),
            "num_threads": whole_number("num_threads", self.num_threads, 0),
            "priority": "medium" if priority == "none" else priority,
            "performance": word("performance", self.performance, ("throughput", "latency")),
            "precision": word("precision", self.precision, ("exact", "preferred_fp16")),
            "queue_timeout": None if timeout is None else _seconds("queue_timeout", timeout),
            "time_limit": _seconds("time_limit", self.time_limit),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def user(
        cls, device: str, nireq: int = 0, nstreams: str = "", nthreads: int = 0, arch: str = ""
    ) -> Self:
        """A config from the flags of OpenVINO's demos. `arch` is an FPGA's architecture file.

        >>> ModelConfig.user("GPU", nireq=4, nstreams="2,GPU:3")
        ModelConfig(device='GPU', max_async_requests=4, num_streams='2,GPU:3')
        """
        if arch and not os.path.isfile(arch):
            raise NotFound(f"the FPGA architecture file {arch} does not exist")
        config = cls(
            device=device, max_async_requests=nireq, num_streams=nstreams, num_threads=nthreads
        )
        if arch:
            raise ParameterMismatch(f"arch is for an FPGA, not for {device}; leave it out")
        return config

    @classmethod
    def min_latency(cls, device: str, nireq: int = 0) -> Self:
        """A config with one job to a request, on one stream.

        >>> ModelConfig.min_latency("CPU")
        ModelConfig(device='CPU', performance='latency')
        """
        return cls(device=device, max_async_requests=nireq, performance="latency")

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """A config from its fields' names, or from OpenVINO's. An unknown name is refused.

        >>> ModelConfig.from_dict({"deviceName": "CPU", "NUM_STREAMS": "2"})
        ModelConfig(device='CPU', num_streams=2)
        """
        return cls(**openvino_names.read_settings(settings, _DEFAULTS))

    @property
    def devices(self) -> list[str]:
        """The devices that `device` names, in order. AUTO names none."""
        return [str(device) for device in parse_placement(self.device).devices]

    def legacy_config(self) -> dict[str, str]:
        """The settings as strings, which `from_dict` reads back."""
        return openvino_names.to_strings(vars(self))

    def __repr__(self) -> str:
        return f"ModelConfig({', '.join(f'{k}={v!r}' for k, v in config_to_dict(self).items())})"


_DEFAULTS = {field.name: field.default for field in fields(ModelConfig)}


def config_to_dict(config: ModelConfig) -> dict[str, Any]:
    """The settings that differ from their defaults."""
    return {name: value for name, value in vars(config).items() if value != _DEFAULTS[name]}


def _seconds(field: str, value: object) -> float:
    seconds = positive(field, value)
    if seconds > MAX_SECONDS:
        raise OutOfBounds(invalid(field, value, f"at most {MAX_SECONDS:,} seconds").message)
    return seconds
