"""`Launch`: a recipe compiled and loaded on the current device."""

import ctypes
from functools import lru_cache
from typing import Any

import cupy

from poolq_shared.errors import NetworkNotLoaded, OutOfBounds
from poolq_worker.engine.backend import STRAY_INDEX, Operands
from poolq_worker.engine.cuda.recipe import Program, Recipe

_OPTIONS = ("--std=c++17", "--device-int128")
# Programs kept loaded. Each takes tens of kilobytes, and CuPy's disk cache holds the rest.
_PROGRAMS = 512


class Launch:
    def __init__(self, recipe: Recipe, device: int) -> None:
        self.name = recipe.name
        self._recipe = recipe
        self._steps = [
            (_kernel(recipe.program, step.kernel, device), step) for step in recipe.steps
        ]

    def __call__(self, operands: Operands) -> None:
        """Queues the kernels on the current stream, and waits only if they check indices."""
        if not self._recipe.finds_strays:
            # CuPy's pool reuses freed memory only on the same stream, so after these kernels.
            size = self._recipe.scratch_bytes
            self._queue(operands, cupy.cuda.alloc(size) if size else 0)
            return
        # The device writes straight to pinned memory, so good indices cost no copy either way.
        memory = cupy.cuda.alloc_pinned_memory(4)
        flag = ctypes.c_int32.from_address(memory.ptr)
        flag.value = 0
        self._queue(operands, memory.ptr)
        cupy.cuda.get_current_stream().synchronize()
        if flag.value:
            raise OutOfBounds(STRAY_INDEX)

    def _queue(self, operands: Operands, scratch: Any) -> None:
        pointers = [0 if array is None else array for array in operands]
        arguments = (*pointers, scratch, *self._recipe.arguments)
        for kernel, step in self._steps:
            kernel(step.grid, step.block, arguments, shared_mem=step.shared_bytes)


@lru_cache(maxsize=_PROGRAMS)
def _kernel(program: Program, name: str, device: int) -> Any:
    source = program.source()
    try:
        kernel = cupy.RawKernel(source, name, _OPTIONS)
        kernel.compile()
    except (cupy.cuda.compiler.CompileException, RuntimeError, OSError, ImportError) as error:
        raise NetworkNotLoaded(
            f"the CUDA kernel {name!r} did not load on GPU.{device}; check that the driver and "
            f"NVRTC match CuPy's CUDA version: {error}"
        ) from error
    return kernel
