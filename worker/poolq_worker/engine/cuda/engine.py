"""A GPU's engine: moves arrays to the device, and turns CUDA's errors into poolq's."""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache
from typing import Any, cast

import cupy
import numpy as np

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.errors import NetworkNotLoaded, NotAllocated, OutOfBounds
from poolq_shared.pooling.plan import Plan
from poolq_shared.pooling.regions import Regions
from poolq_worker.engine.arrays import pool_arrays
from poolq_worker.engine.cuda.backend import CudaBackend
from poolq_worker.engine.cuda.shortcut import Shortcut, has_shortcut
from poolq_worker.engine.cuda.transfer import pool_in_parts, pool_levels, pool_uploaded
from poolq_worker.engine.interface import Level, Profiled, Tuning
from poolq_worker.engine.siblings import Pool, pool_each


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
        self._pinned: set[int] = set()
        self._idle_streams: list[list[Any]] = []

    def pool(self, plan: Plan, inputs: Inputs, out: Any, threads: int) -> Sequence[Any]:
        if isinstance(inputs.x, np.ndarray):
            output, *indices = self.run(plan, inputs, Tuning(threads)).arrays
            if out is not None:
                out[...] = output
            return output if out is None else out, *indices
        try:
            is_current = cupy.cuda.runtime.getDevice() == self._number
            with nullcontext() if is_current else self._device():
                return pool_arrays(cupy, self._backend, plan, inputs, out).arrays
        except MemoryError as error:
            raise self._out_of_memory(plan, error) from error

    def run(self, plan: Plan, inputs: Inputs, tuning: Tuning, out: Array | None = None) -> Profiled:
        try:  # CuPy keeps freed memory apart for each stream, so threads share a few.
            streams = self._idle_streams.pop()
        except IndexError:
            streams = []
        try:
            with self._device():
                return pool_in_parts(self._backend, streams, plan, inputs, tuning, out)
        except MemoryError as error:
            raise self._out_of_memory(plan, error) from error
        finally:
            self._idle_streams.append(streams)

    def run_each(
        self, plans: Sequence[Plan], inputs: Inputs, regions: Regions | None, tuning: Tuning
    ) -> Profiled:
        def work(pool: Pool, uploaded: Inputs) -> list[Any]:
            return pool_each(cupy, pool, plans, uploaded, regions)

        try:
            with self._device():
                return pool_uploaded(self._backend, work, inputs, tuning)
        except MemoryError as error:
            raise self._out_of_memory(plans[0], error) from error

    def run_levels(self, levels: Sequence[Level], x: Array, tuning: Tuning) -> Profiled:
        try:
            with self._device():
                return pool_levels(self._backend, levels, x, tuning)
        except MemoryError as error:
            raise self._out_of_memory(levels[0].plan, error) from error

    def shortcut(self, plan: Plan, mask_shape: Shape | None, mask_bytes: int) -> Shortcut | None:
        """`mask_shape` is that of an aligned mask."""
        is_open = has_shortcut(plan, mask_shape)
        return Shortcut(self._backend, plan, self._number, mask_bytes) if is_open else None

    def on_stream(self, stream: Any) -> AbstractContextManager[object]:
        """Makes another library's stream the current one. That library sets the device."""
        return cast(AbstractContextManager[object], _external(stream))

    def view(self, owner: object, address: int, shape: Shape, dtype: DType, strides: Shape) -> Any:
        """Another library's memory, as an array."""
        if 0 in shape:
            return cupy.empty(shape, dtype)
        size = dtype.itemsize + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        memory = cupy.cuda.UnownedMemory(address, size, owner, self._number)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)

    def keep_near(self, memory: Array) -> None:
        """Pins it for as long as it lives, which makes copies several times faster."""
        address = memory.ctypes.data
        if address in self._pinned:
            return
        self._pinned.add(address)
        weakref.finalize(memory, self._pinned.discard, address)
        # Memory that the driver will not pin is still copied, more slowly.
        with self._device(), suppress(cupy.cuda.runtime.CUDARuntimeError):
            cupy.cuda.runtime.hostRegister(address, memory.nbytes, 0)
            weakref.finalize(memory, cupy.cuda.runtime.hostUnregister, address).atexit = False

    def is_broken(self) -> bool:
        """An illegal access, for one, fails every later call in its context."""
        try:
            self._device().synchronize()
        except cupy.cuda.runtime.CUDARuntimeError:
            return True
        return False

    def _device(self) -> Any:
        return cupy.cuda.Device(self._number)

    def _out_of_memory(self, plan: Plan, error: MemoryError) -> NotAllocated:
        return NotAllocated(
            f"GPU.{self._number} is out of memory for shape {plan.fine_shape}: {error}"
        )


@lru_cache(maxsize=64)
def _external(stream: Any) -> Any:
    return cupy.cuda.Stream.from_external(stream)
