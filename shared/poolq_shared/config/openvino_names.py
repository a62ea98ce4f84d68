"""A `ModelConfig`'s settings under the names, and in the strings, of OpenVINO."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from poolq_shared.errors import ParameterMismatch, invalid, not_one_of

_NAMES = {
    "device": "DEVICE",
    "max_async_requests": "MAX_ASYNC_REQUESTS",
    "num_streams": "NUM_STREAMS",
    "num_threads": "INFERENCE_NUM_THREADS",
    "priority": "MODEL_PRIORITY",
    "performance": "PERFORMANCE_HINT",
    "precision": "PRECISION",
    "queue_timeout": "QUEUE_TIMEOUT",
    "time_limit": "TIME_LIMIT",
}
_FIELDS = {name: field for field, name in _NAMES.items()} | {
    "deviceName": "device",
    "maxAsyncRequests": "max_async_requests",
    "CPU_THREADS_NUM": "num_threads",
}
_STREAMS = {"CPU_THROUGHPUT_STREAMS": "CPU", "GPU_THROUGHPUT_STREAMS": "GPU"}
_NESTED = "compiledModelConfig"
_NUMBERS = {
    "max_async_requests": int,
    "num_threads": int,
    "queue_timeout": float,
    "time_limit": float,
}


def to_strings(settings: Mapping[str, object]) -> dict[str, str]:
    return {
        _NAMES[field]: str(value).upper() for field, value in settings.items() if value is not None
    }


def read_settings(given: object, fields: Collection[str]) -> dict[str, Any]:
    """Settings under any of their names, as the fields' own names and types."""
    settings: dict[str, Any] = {}
    for name, value in _flattened(given):
        if name in _STREAMS:
            count = 0 if str(value).upper().endswith("AUTO") else value
            entries = (settings.get("num_streams"), f"{_STREAMS[name]}:{count}")
            settings["num_streams"] = ",".join(str(entry) for entry in entries if entry)
            continue
        field = _FIELDS.get(name, name)
        if field not in fields:
            raise not_one_of("a setting's name", name, [*fields, *_FIELDS, *_STREAMS, _NESTED])
        value = _typed(field, value)
        if settings.setdefault(field, value) != value:
            raise ParameterMismatch(f"{field} is given twice, with different values; keep one")
    return settings


def _flattened(given: object) -> Iterator[tuple[str, Any]]:
    if not isinstance(given, Mapping):
        raise invalid("the settings", given, "a dict")
    for name, value in given.items():
        if name == _NESTED:
            yield from _flattened(value)
        else:
            yield name, value


def _typed(field: str, value: Any) -> Any:
    try:
        return _NUMBERS[field](value) if field in _NUMBERS and isinstance(value, str) else value
    except ValueError:
        raise invalid(field, value, "a number") from None
