"""The memory that one request may take."""

import os
import re
from functools import cache
from pathlib import Path

from poolq_shared.config.devices import Device
from poolq_shared.host.cgroups import limits_of
from poolq_shared.host.gpus import list_gpus

# With less, a tile would be mostly overhead.
LEAST_MEMORY = 2**16
_SIZE = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{1,6})?)\s*(?:([KMGT])(I?))?B?\s*", re.IGNORECASE)


def parse_bytes(text: str) -> int:
    """Reads `4GB` in powers of 1000, and `4GiB` in powers of 1024."""
    if (match := _SIZE.fullmatch(text)) is not None:
        power = " KMGT".index((match[2] or " ").upper())
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
        if LEAST_MEMORY <= size < 2**62:
            return size
    raise ValueError(f"{text!r} is not a size of 64KiB or more, such as 4GB or 512MiB")


@cache
def host_memory(root: Path = Path("/")) -> int:
    """The host's memory, within its container's limit."""
    limits = [
        *limits_of("memory", ["memory.limit_in_bytes"], "memory.max", root),
        *limits_of("memory", [], "memory.high", root),  # Past this, the kernel stalls a process.
    ]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(text) for text in limits if text.strip().isdecimal())])


def request_memory(device: Device, slots: int, given: int = 0) -> int:
    """One slot's share of what was given, or else of half the host's; at most that of its GPU's."""
    memory = given or host_memory() // 2
    if device.kind == "GPU":
        memory = min(memory, list_gpus()[device.number or 0].memory)
    return max(memory // slots, LEAST_MEMORY)
