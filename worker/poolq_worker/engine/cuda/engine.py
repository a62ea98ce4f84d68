"""A GPU's engine: moves arrays to the device, and turns CUDA's errors into poolq's."""

from typing import Any

import cupy
import numpy as np

from poolq_shared.errors import NetworkNotLoaded, NotAllocated, OutOfBounds
from poolq_shared.plan import Plan
from poolq_worker.engine.arrays import Pooled, pool_array
from poolq_worker.engine.cuda.backend import CudaBackend


class CudaEngine:
    def __init__(self, number: int) -> None:
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise NetworkNotLoaded(f"CUDA did not start ({error}); check the driver") from error
        if number >= count:
            raise OutOfBounds(f"there is no GPU.{number}; the last is GPU.{count - 1}")
        self._number = number
        self._backend = CudaBackend()

    def pool(self, plan: Plan, x: Any, out: Any = None, threads: int = 1) -> Pooled:
        try:
            with cupy.cuda.Device(self._number):
                if not isinstance(x, np.ndarray):
                    return pool_array(cupy, self._backend, plan, x, out)
                uploaded = cupy.asarray(np.asarray(x, plan.problem.dtype, order="C"))
                output, kernel = pool_array(cupy, self._backend, plan, uploaded)
                if out is None:
                    return Pooled(output.get(), kernel)
                out[...] = output.get()
                return Pooled(out, kernel)
        except MemoryError as error:
            raise NotAllocated(
                f"GPU.{self._number} is out of memory for shape {plan.shape}: {error}"
            ) from error
