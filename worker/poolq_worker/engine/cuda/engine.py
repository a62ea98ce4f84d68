"""A GPU's engine: moves arrays to the device, and turns CUDA's errors into poolq's."""

from typing import Any

import cupy
import numpy as np

from poolq_shared.dtypes import native
from poolq_shared.errors import NetworkNotLoaded, NotAllocated, OutOfBounds
from poolq_shared.plan import Plan
from poolq_shared.tensors import Inputs
from poolq_worker.engine.arrays import Pooled, pool_arrays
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

    def pool(self, plan: Plan, inputs: Inputs, out: Any = None, threads: int = 1) -> Pooled:
        try:
            with cupy.cuda.Device(self._number):
                if not isinstance(inputs.x, np.ndarray):
                    return pool_arrays(cupy, self._backend, plan, inputs, out)
                uploaded = Inputs._make(_upload(array) for array in inputs)
                arrays, kernel = pool_arrays(cupy, self._backend, plan, uploaded)
                output, *indices = (array.get() for array in arrays)
                if out is not None:
                    out[...] = output
                return Pooled((output if out is None else out, *indices), kernel)
        except MemoryError as error:
            raise NotAllocated(
                f"GPU.{self._number} is out of memory for shape {plan.fine_shape}: {error}"
            ) from error


def _upload(array: Any) -> Any:
    return None if array is None else cupy.asarray(np.asarray(array, native(array.dtype), "C"))
