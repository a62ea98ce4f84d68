"""`Query`: what would become of a job, without running it."""

from collections.abc import Iterable
from typing import Any

import msgspec

from poolq_shared.arrays.dtypes import native
from poolq_shared.checks import as_shape
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.routing import able_devices, unserved_advice
from poolq_shared.errors import PoolqError
from poolq_shared.pooling.plan import plan
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode


class Query(msgspec.Struct, frozen=True):
    """A valid job is OK even with no live worker: `devices` is empty, and `message` says so."""

    status: StatusCode
    message: str
    output_shape: tuple[int, ...] | None
    devices: list[str]


def ask(
    pooling: Pooling, shape: Any, dtype: Any, config: ModelConfig, live: Iterable[str]
) -> Query:
    try:
        output_shape = plan(pooling, as_shape(shape), native(dtype)).output_shape
    except PoolqError as error:
        return Query(error.status, error.message, None, [])
    devices = able_devices(config, live)
    return Query(StatusCode.OK, unserved_advice(config, devices) or "", output_shape, devices)
