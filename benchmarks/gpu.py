"""How the kernel benchmark makes data and keeps time on a GPU."""

from collections.abc import Callable
from typing import Any

import cupy

from benchmarks import cpu
from benchmarks.cases import GPU_CASES, Case

CASES = GPU_CASES
PEERS = ("cudnn", "pytorch")
ROUNDS = 5
# Calls queued between two events, so that the time is the GPU's and not one launch's.
_CALLS = 5


def hardware() -> str:
    return cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()


def random_input(case: Case) -> Any:
    return cupy.random.default_rng().standard_normal(case.shape, cupy.float32).astype(case.dtype)


def reference(case: Case, x: Any) -> Any:
    """The answer for the first of the batch. The peers check the rest."""
    return cupy.asarray(cpu.reference(case, x[:1].get()))


def floor(x: Any, y: Any) -> Callable[[], Any]:
    """A copy that moves as many bytes as the input and output hold."""
    size = (x.nbytes + y.nbytes) // 2
    source, target = x.data, cupy.cuda.alloc(size)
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
