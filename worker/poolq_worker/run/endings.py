"""Turns a job's outputs, or whatever went wrong in it, into its outcome."""

import os
from collections.abc import Sequence

from poolq_shared.arrays.dtypes import Array
from poolq_shared.config.devices import Device
from poolq_shared.errors import NotAllocated, PoolqError, Unexpected, naming
from poolq_shared.ledger.attempts import Finished
from poolq_shared.profile import Stage
from poolq_shared.status import StatusCode
from poolq_shared.wire.messages import JobSpec, Result, failure
from poolq_shared.wire.tensors import Tensor, describe, for_travel
from poolq_worker.engine import engine_is_broken
from poolq_worker.run.logs import log
from poolq_worker.run.work import Work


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
    row = spec.target.row if spec.target else None
    key = spec.key if row and os.fsdecode(row.id) == spec.key else None
    return Finished(failure(spec.index, naming(error, spec.source, key) if spec.source else error))


def succeeded(
    work: Work,
    spec: JobSpec,
    arrays: Sequence[Array],
    stages: Sequence[Stage],
    note: str = "",
    tensors: tuple[Tensor, ...] = (),
) -> Finished:
    """`tensors` describe the arrays, if the caller knows that."""
    if (
        work.halve
        and not (spec.tile and spec.tile.piece)
        and not (spec.target and spec.target.by_worker)
    ):
        tensors, arrays = zip(*(for_travel(array, True) for array in arrays), strict=True)
    tensors = tensors or tuple(map(describe, arrays))
    result = Result(
        spec.index,
        StatusCode.OK,
        note,
        tensors,
        spec.target,
        None,
        spec.tile,
        None,
        bool(spec.poolings),
    )
    return Finished(result, arrays, stages)
