"""Runs a command's jobs on a private Redis and workers."""

import os
from collections.abc import Sequence
from contextlib import suppress

from poolq.local_fleet.fleet import LocalFleet, find_redis_server
from poolq.outcome import Outcome
from poolq_shared.config.array_keys import NO_KEYS
from poolq_shared.config.devices import Device
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import PoolqError
from poolq_shared.formats import catalog
from poolq_shared.host.cores import slots_and_threads, usable_cores
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.jobs.prepare import prepare
from poolq_shared.jobs.runners import ThisProcess
from poolq_shared.storage.locations import Url
from poolq_shared.tiling.sizing import TILE_BYTES, untiled_bytes


def run_privately(
    jobs: Sequence[Arguments], config: ModelConfig, devices: Sequence[Device], needs_all: bool
) -> tuple[str, Sequence[Outcome]] | None:
    """The batch's id, and its outcomes. None where no Redis is installed."""
    if find_redis_server() is None:
        return None
    # Slots that would stay idle are better spent as threads, and need not be started.
    busy = _most_at_once(jobs, config)
    devices = devices if needs_all else devices[:busy]
    fewest = min(slots_and_threads(device.kind, usable_cores(), 0, 0)[0] for device in devices)
    fleet = LocalFleet(devices, busy if busy < fewest else 0)
    try:
        from poolq.cli import queued  # This and the output's library load while the workers do.

        for out in filter(None, (job.out for job in jobs[:1])):
            with suppress(PoolqError):  # Preparing the job meets that again.
                catalog.load(catalog.format_for(out))
        fleet.await_workers()
        return queued.run(fleet.url, jobs, config)
    finally:
        fleet.stop()


def _most_at_once(jobs: Sequence[Arguments], config: ModelConfig) -> int:
    """How many requests can run at once. A large file makes one of each tile."""
    count = len(jobs)
    for arguments in jobs if count < usable_cores() else ():
        is_many = arguments.options.as_volume or (
            arguments.levels and not isinstance(arguments.x, Url) and os.path.isdir(arguments.x)
        )
        if isinstance(arguments.x, Url) or is_many:  # Another look would take long.
            count += usable_cores()
        elif os.path.isfile(arguments.x) or os.path.isdir(arguments.x):  # A pipe is read once.
            with (
                suppress(PoolqError),
                prepare(
                    arguments._replace(out=None, row=None, keys=NO_KEYS),
                    config,
                    ThisProcess(0),
                    check_output=False,
                ) as job,
            ):
                count += untiled_bytes(job.plans[0]) // TILE_BYTES
    return min(count, config.max_async_requests or count)
