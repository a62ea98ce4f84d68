"""Reads a `ModelConfig`'s `device` and `num_streams`."""

import re
from functools import lru_cache
from typing import NamedTuple

from poolq_shared.checks import whole_number
from poolq_shared.config.devices import Device, parse_device
from poolq_shared.errors import invalid

# More parts of one request than any device has use for.
_MOST_STREAMS = 64


class Placement(NamedTuple):
    """Where a job may run. With no devices, that is anywhere."""

    policy: str  # "", "MULTI" or "HETERO".
    devices: tuple[Device, ...]
    requests: tuple[int, ...]  # The numbers in brackets, or 0.

    def __str__(self) -> str:
        pairs = zip(self.devices, self.requests, strict=True)
        names = ",".join(f"{device}({n})" if n else str(device) for device, n in pairs)
        return f"{self.policy}:{names}" if self.policy else names or "AUTO"


@lru_cache(maxsize=256)
def parse_placement(text: str) -> Placement:
    head, _, listed = text.strip().upper().partition(":")
    if head == "AUTO" and not listed:
        return Placement("", (), ())
    if head not in ("MULTI", "HETERO"):
        return Placement("", (parse_device(text),), (0,))
    numbers = r"(?:\(([0-9]{1,9})\))?" if head == "MULTI" else "()"
    entries = [re.fullmatch(rf"([^()]+){numbers}", entry.strip()) for entry in listed.split(",")]
    matches = [match for match in entries if match]
    if len(matches) < len(entries):
        raise invalid("device", text, "a list such as HETERO:GPU,CPU or MULTI:GPU(4),CPU(2)")
    devices = tuple(parse_device(match[1]) for match in matches)
    if len(set(devices)) < len(devices):
        raise invalid("device", text, "a list that names each device once")
    field = "a device's number of requests"
    return Placement(
        head, devices, tuple(whole_number(field, int(m[2]), 1) if m[2] else 0 for m in matches)
    )


def parse_streams(value: object) -> int | str | None:
    """`num_streams` in its shortest form. None means automatic."""
    if not isinstance(value, str):
        return (
            None if value is None else whole_number("num_streams", value, 0, _MOST_STREAMS) or None
        )
    if value.strip().upper() in ("", "AUTO"):
        return None
    counts = _stream_counts(value)
    if list(counts) == [None]:
        return counts[None] or None
    return ",".join(f"{device}:{n}" if device else str(n) for device, n in counts.items())


def streams_on(setting: int | str | None, device: Device) -> int:
    """What `num_streams` gives this device. 0 means automatic."""
    if not isinstance(setting, str):
        return setting or 0
    counts = _stream_counts(setting)
    return next((counts[name] for name in (device, Device(device.kind), None) if name in counts), 0)


def _stream_counts(text: str) -> dict[Device | None, int]:
    """The count of each named device, and under None that of all others. A later entry wins."""
    counts: dict[Device | None, int] = {}
    for entry in text.split(","):
        match = re.fullmatch(
            r"\s*(?:(CPU|GPU(?:\.[0-9]{1,4})?):)?\s*([0-9]{1,9})\s*", entry.upper()
        )
        if not match:
            raise invalid("num_streams", text, "a number, or a list such as CPU:2,GPU:4")
        device = parse_device(match[1]) if match[1] else None
        for earlier in list(counts):
            if device is None or (earlier and Device(earlier.kind) == device):
                del counts[earlier]
        counts[device] = whole_number("num_streams", int(match[2]), 0, _MOST_STREAMS)
    return counts
