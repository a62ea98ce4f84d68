"""Pins a worker to one device, and chooses how many requests it runs at once."""

import secrets
import socket

from msgspec.structs import replace

from poolq_shared.cores import usable_cores
from poolq_shared.launch import WorkerSettings
from poolq_shared.selection import choose_device

# One request computes while the other moves its tensors.
_GPU_SLOTS = 2


def pin(settings: WorkerSettings) -> WorkerSettings:
    """The settings with every automatic choice made."""
    device = choose_device(settings.device)
    cores = usable_cores()
    slots = settings.nireq or (cores if device.kind == "CPU" else _GPU_SLOTS)
    return replace(
        settings,
        device=str(device),
        nireq=slots,
        nthreads=settings.nthreads or max(1, cores // slots),
        name=f"{device}-{secrets.token_hex(3)}@{socket.gethostname()}",
    )
