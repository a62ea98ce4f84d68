"""`ModelConfig`: where and how a job runs."""

from dataclasses import dataclass, fields
from typing import Any

from poolq_shared.devices import parse_device
from poolq_shared.fields import whole


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Where and how a job runs."""

    device: str = "AUTO"
    max_async_requests: int = 0

    def __post_init__(self) -> None:
        device = "AUTO" if str(self.device).upper() == "AUTO" else str(parse_device(self.device))
        object.__setattr__(self, "device", device)
        limit = whole("max_async_requests", self.max_async_requests, 0)
        object.__setattr__(self, "max_async_requests", limit)


_DEFAULTS = {field.name: field.default for field in fields(ModelConfig)}


def config_to_dict(config: ModelConfig) -> dict[str, Any]:
    """The settings that differ from their defaults."""
    return {name: value for name, value in vars(config).items() if value != _DEFAULTS[name]}
