"""Gathers the names that `poolq` gives."""

from poolq.batch import Batch
from poolq.client import Client, connect, local
from poolq.direct import pool
from poolq.job import Job
from poolq.outcome import Outcome
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.errors import (
    GeneralError,
    InferCancelled,
    InferNotStarted,
    NetworkNotLoaded,
    NetworkNotRead,
    NotAllocated,
    NotFound,
    OutOfBounds,
    ParameterMismatch,
    PoolqError,
    RequestBusy,
    ResultNotReady,
    Unexpected,
    Unsupported,
)
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode

__all__ = [
    "Batch",
    "Client",
    "GeneralError",
    "InferCancelled",
    "InferNotStarted",
    "Job",
    "ModelConfig",
    "NetworkNotLoaded",
    "NetworkNotRead",
    "NotAllocated",
    "NotFound",
    "OutOfBounds",
    "Outcome",
    "ParameterMismatch",
    "Pooling",
    "PoolqError",
    "RequestBusy",
    "ResultNotReady",
    "StatusCode",
    "Unexpected",
    "Unsupported",
    "VolumeOptions",
    "connect",
    "local",
    "pool",
]
