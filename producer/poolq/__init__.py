"""poolq pools tensors in bulk, through a job queue or in this process.

The names below are the public interface. The modules of this package are private.
"""

from poolq.batch import Batch
from poolq.client import Client, connect, local
from poolq.direct import pool
from poolq.job import Job
from poolq.outcome import Outcome
from poolq_shared.config.model_config import ModelConfig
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

__version__ = "0.1.0"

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
    "connect",
    "local",
    "pool",
]
