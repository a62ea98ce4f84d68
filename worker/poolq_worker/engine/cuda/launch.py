"""`Launch`: a recipe compiled and loaded on the current device."""

import ctypes
import hashlib
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cupy

from poolq_shared.errors import NetworkNotLoaded, OutOfBounds
from poolq_worker.engine import disk
from poolq_worker.engine.cuda.recipe import KernelCall, Program, Recipe
from poolq_worker.engine.interface import STRAY_INDEX, Operands

_OPTIONS = ("--std=c++17", "--device-int128", "-ftz=true")
# Programs kept loaded. Each takes tens of kilobytes.
_PROGRAMS = 512
# The driver's numbers for two attributes of a kernel.
_MOST_SHARED_BYTES, _SHARED_CARVE_OUT = 8, 9

Addresses = Sequence[int]  # Of the operands, with 0 for one that is absent.
# A kernel, which keeps its module loaded, and how to launch it.
_Step = tuple[Any, tuple[int, ...]]


def addresses_of(operands: Operands) -> Addresses:
    return [0 if array is None else array.data.ptr for array in operands]


class _Flag:
    """Pinned memory that the device writes straight to, so good indices cost no copy either way."""

    def __init__(self) -> None:
        self.memory = cupy.cuda.alloc_pinned_memory(4)
        self.stray = ctypes.c_int32.from_address(self.memory.ptr)
        self.settled = cupy.cuda.Event(disable_timing=True)


class Launch:
    def __init__(self, recipe: Recipe, device: int) -> None:
        self.name = recipe.name
        self._recipe = recipe
        module = load(recipe.program, device)
        self._steps = [_step(module, call) for call in recipe.steps]
        self._per_thread = threading.local()
        self._idle_flags: list[_Flag] = []

    def __call__(self, addresses: Addresses) -> None:
        """Queues the kernels on the current stream, and waits only for one that checks indices."""
        if not self._recipe.finds_strays:
            # CuPy's pool reuses freed memory only on the same stream, so after these kernels.
            size = self._recipe.scratch_bytes
            scratch = cupy.cuda.alloc(size) if size else None
            self._queue(self._steps, addresses, 0 if scratch is None else scratch.ptr)
            return
        try:
            flag = self._idle_flags.pop()  # Atomic, so no two threads share a flag.
        except IndexError:
            flag = _Flag()
        flag.stray.value = 0
        self._queue(self._steps[:1], addresses, flag.memory.ptr)
        flag.settled.record()
        self._queue(self._steps[1:], addresses, 0)
        flag.settled.synchronize()
        stray = flag.stray.value
        self._idle_flags.append(flag)
        if stray:
            raise OutOfBounds(STRAY_INDEX)

    def _queue(self, steps: list[_Step], addresses: Addresses, scratch: int) -> None:
        """Past CuPy's `Function`, whose packing of arguments takes longer than a small kernel."""
        own = vars(self._per_thread)
        values, _, at = own.get("arguments") or own.setdefault("arguments", self._arguments())
        values[:] = *addresses, scratch
        stream = cupy.cuda.get_current_stream().ptr
        for _, sizes in steps:
            cupy.cuda.driver.launchKernel(*sizes, stream, at, 0)

    def _arguments(self) -> tuple[Any, Any, int]:
        """Room for a call's five addresses, the table of where all arguments lie, and its place."""
        values = (ctypes.c_uint64 * 5)()
        places = [ctypes.addressof(values) + 8 * at for at in range(5)]
        table = (ctypes.c_void_p * 7)(*places, *(a.ctypes.data for a in self._recipe.arguments))
        return values, table, ctypes.addressof(table)


def _step(module: Any, call: KernelCall) -> _Step:
    kernel = module.get_function(call.kernel)
    if call.shared_percent:
        cupy.cuda.driver.funcSetAttribute(kernel.ptr, _MOST_SHARED_BYTES, call.shared_bytes)
        cupy.cuda.driver.funcSetAttribute(kernel.ptr, _SHARED_CARVE_OUT, call.shared_percent)
    grid, block = ((*sizes, 1, 1)[:3] for sizes in (call.grid, call.block))
    return kernel, (kernel.ptr, *grid, *block, call.shared_bytes)


@lru_cache(maxsize=_PROGRAMS)
def load(program: Program, device: int) -> Any:
    try:
        cupy.cuda.runtime.setDevice(device)  # Gives a new thread the context that loading needs.
        module = cupy.cuda.Module()
        module.load(_binary(program.source(), device))
    except (cupy.cuda.compiler.CompileException, RuntimeError, OSError, ImportError) as error:
        raise NetworkNotLoaded(
            f"the CUDA kernels of {program.file} did not load on GPU.{device}; check that the "
            f"driver and NVRTC match CuPy's CUDA version: {error}"
        ) from error
    return module


def _binary(source: str, device: int) -> bytes:
    """Goes through poolq's disk cache, since CuPy's grows without bound."""
    gpu = cupy.cuda.Device(device)
    tools = cupy.__version__, cupy.cuda.nvrtc.getVersion(), gpu.compute_capability, _OPTIONS
    key = "cuda-" + hashlib.sha256(f"{tools}{source}".encode()).hexdigest()
    binary = disk.read(key)
    if binary is None:
        binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source, _OPTIONS, cache_in_memory=True)
        disk.write(key, binary)
    return binary
