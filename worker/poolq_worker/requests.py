"""Reads a claimed request, and settles how this worker will run it."""

from functools import lru_cache

import msgspec

from poolq_shared.config import ModelConfig
from poolq_shared.devices import CPU, Device
from poolq_shared.errors import NetworkNotRead
from poolq_shared.launch import WorkerSettings
from poolq_shared.ledger.attempts import Attempt
from poolq_shared.messages import JobSpec, decode_request, encode
from poolq_shared.placement import parse_placement, streams_on
from poolq_shared.pooling import Pooling
from poolq_worker.engine import Tuning


def read_request(attempt: Attempt) -> tuple[Pooling, ModelConfig, list[JobSpec]]:
    """Its settings are checked again here, so only valid ones reach a kernel's source."""
    request = decode_request(attempt.description)
    specs = {spec.index: spec for spec in request.jobs if spec.x is not None}
    try:
        jobs = [specs[job] for job in attempt.jobs]
        return *_settings(encode((request.pooling, request.config))), jobs
    except (TypeError, KeyError) as error:
        raise NetworkNotRead(f"the request cannot be read: {error!r}") from error


@lru_cache(maxsize=256)
def _settings(encoded: bytes) -> tuple[Pooling, ModelConfig]:
    pooling, config = msgspec.msgpack.decode(encoded)
    return Pooling(**pooling), ModelConfig(**config)


def tuning_for(settings: WorkerSettings, config: ModelConfig, device: Device) -> Tuning:
    placement = parse_placement(config.device)
    return Tuning(
        threads=min(settings.nthreads, config.num_threads or settings.nthreads),
        streams=streams_on(config.num_streams, device) or int(config.performance == "latency"),
        blocking=placement.policy == "MULTI" and CPU in placement.devices,
    )
