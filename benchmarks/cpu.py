"""How the kernel benchmark makes data and keeps time on one CPU thread."""

import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import CPU_CASES, Case
from poolq import Pooling
from poolq_shared.plan import plan_for
from poolq_shared.tensors import Inputs
from poolq_worker.engine.arrays import pool_arrays
from poolq_worker.engine.numpy import NumpyBackend

CASES = CPU_CASES
PEERS = ("onnx_runtime",)
ROUNDS = 15


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, one thread"


def random_input(case: Case) -> Any:
    rng = np.random.default_rng()
    if case.dtype.startswith("float"):
        return rng.standard_normal(case.shape, np.float32).astype(case.dtype)
    return rng.integers(0, np.iinfo(case.dtype).max, case.shape, case.dtype, endpoint=True)


def reference(pooling: Pooling, x: Any, indices: Any = None) -> Any:
    """The NumPy back end's answer, which checks poolq where no peer can."""
    inputs = Inputs(x, None, indices)
    return pool_arrays(np, NumpyBackend(), plan_for(pooling, *inputs), inputs).arrays[0]


def floor(inputs: list[Any], y: Any) -> Callable[[], Any]:
    """Reads the inputs and writes the output."""
    sources, target = [x.reshape(-1).view(np.uint8) for x in inputs], np.empty(y.nbytes, np.uint8)
    return lambda: ([source.max() for source in sources], target.fill(1))


def milliseconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3
