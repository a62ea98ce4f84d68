"""`Launch`: a recipe compiled and loaded on the current device."""

from functools import lru_cache
from typing import Any

import cupy

from poolq_shared.errors import NetworkNotLoaded
from poolq_worker.engine.cuda.recipe import Program, Recipe

_OPTIONS = ("--std=c++17", "--device-int128")
# Programs kept loaded. Each takes tens of kilobytes, and CuPy's disk cache holds the rest.
_PROGRAMS = 512


class Launch:
    def __init__(self, recipe: Recipe, device: int) -> None:
        self.name = recipe.name
        self._sizes = recipe.sizes
        self._scratch_bytes = recipe.scratch_bytes
        self._steps = [
            (_kernel(recipe.program, step.kernel, device), step.grid, step.block)
            for step in recipe.steps
        ]

    def __call__(self, x: Any, y: Any) -> None:
        """Queues the kernels on the current stream."""
        arguments: tuple[Any, ...] = (x, y, self._sizes)
        if self._scratch_bytes is not None:
            # CuPy's pool reuses freed memory only on the same stream, so after these kernels.
            arguments += (cupy.cuda.alloc(self._scratch_bytes) if self._scratch_bytes else 0,)
        for kernel, grid, block in self._steps:
            kernel(grid, block, arguments)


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
