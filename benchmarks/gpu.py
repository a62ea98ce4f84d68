"""How the kernel benchmark makes data and keeps time on a GPU."""

from collections.abc import Callable
from typing import Any

import cupy

from benchmarks import cpu
from benchmarks.cases import GPU_CASES, GPU_WORK, Case
from poolq_shared.pooling.pooling import Pooling

CASES = GPU_CASES
PEERS = ("cudnn", "pytorch")
WORK = GPU_WORK
SWEEP_LIMITS = (100_000_000, 2_000_000_000)
ROUNDS = 5
# Calls queued between two events, so that the time is the GPU's and not one launch's.
_CALLS = 5


def hardware() -> str:
    return cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()


def random_input(case: Case) -> Any:
    x = cupy.random.default_rng().standard_normal(case.shape, cupy.float32)
    if case.backward:
        # Libraries break ties differently, so neighbours are made to differ in their last bits.
        bits = x.reshape(-1).view(cupy.uint32)
        bits[...] = bits >> 10 << 10 | cupy.arange(x.size, dtype=cupy.uint32) % 1024
    return x.astype(case.dtype)


def random_gradient(y: Any) -> Any:
    return cupy.random.default_rng().standard_normal(y.shape, cupy.float32).astype(y.dtype)


def random_mask(case: Case) -> Any:
    return cupy.asarray(cpu.random_mask(case))


def reference(pooling: Pooling, x: Any, indices: Any = None, mask: Any = None) -> Any:
    """The answer for the first of the batch. The peers check the rest."""
    if pooling.input_shape:
        pooling = pooling.backward((1, *pooling.input_shape[1:]))
    first = (a if a is None else a[:1].get() for a in (x, indices, mask))
    return cupy.asarray(cpu.reference(pooling, *first))


def floor(inputs: list[Any], y: Any) -> Callable[[], Any]:
    """A copy that moves as many bytes as the inputs and output hold."""
    size = sum(array.nbytes for array in (*inputs, y)) // 2
    source, target = max(*inputs, y, key=lambda array: array.nbytes).data, cupy.cuda.alloc(size)
    return lambda: target.copy_from_device_async(source, size)


def milliseconds(run: Callable[[], Any]) -> float:
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    run()
    start.record()
    for _ in range(_CALLS):
        run()
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) / _CALLS
