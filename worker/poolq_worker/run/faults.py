"""Turns whatever went wrong in a job into its outcome."""

import os

from poolq_shared.config.devices import Device
from poolq_shared.errors import NotAllocated, PoolqError, Unexpected, naming
from poolq_shared.ledger.attempts import Finished
from poolq_shared.wire.messages import JobSpec, failure
from poolq_worker.engine import engine_is_broken
from poolq_worker.run.logs import log


def fault_of(error: Exception, device: Device) -> PoolqError:
    """A new error, which holds on to no array. Ends the process if its device is unusable."""
    if isinstance(error, PoolqError):
        fault = type(error)(error.message)
    elif isinstance(error, MemoryError):
        fault = NotAllocated(f"the worker is out of memory: {error}")
    else:
        log.error("a job met a bug", exc_info=error)
        fault = Unexpected(f"{error!r}; the worker's log has the traceback")
    if engine_is_broken(device):
        log.error("the CUDA context is broken, so this process makes way for another: %s", fault)
        os._exit(os.EX_SOFTWARE)
    return fault


def failed(spec: JobSpec, error: PoolqError) -> Finished:
    return Finished(failure(spec.index, naming(error, spec.source) if spec.source else error))
