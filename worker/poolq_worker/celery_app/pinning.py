"""Pins a worker to one device and to its cores, and chooses how many requests it runs at once."""

import os
import secrets
import socket

from msgspec.structs import replace

from poolq_shared.config.worker_settings import WorkerSettings
from poolq_shared.host.cores import parse_cores, prefer_cores, slots_and_threads, usable_cores
from poolq_shared.host.memory import request_memory
from poolq_shared.host.selection import choose_device


def pin(settings: WorkerSettings) -> WorkerSettings:
    """Sets the affinity mask that children inherit, and makes every automatic choice."""
    device = choose_device(settings.device, settings.match)
    cores = os.sched_getaffinity(0)
    if settings.cores:
        cores = parse_cores(settings.cores, cores)
    if settings.affinity != "none":
        cores = prefer_cores(cores, settings.affinity, settings.nireq * settings.nthreads)
    os.sched_setaffinity(0, cores)
    slots, threads = slots_and_threads(
        device.kind, usable_cores(), settings.nireq, settings.nthreads
    )
    name = f"{device}-{secrets.token_hex(3)}@{socket.gethostname()}"
    memory = request_memory(device, slots, settings.memory)
    return replace(
        settings, device=str(device), nireq=slots, nthreads=threads, memory=memory, name=name
    )
