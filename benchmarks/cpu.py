"""How the kernel benchmark makes data and keeps time on one CPU thread."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cases import CPU_CASES, CPU_WORK, Case
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.host.cores import cpu_name
from poolq_shared.pooling.plan import plan_for
from poolq_shared.pooling.pooling import Pooling
from poolq_worker.engine.arrays import pool_arrays
from poolq_worker.engine.numpy import NumpyBackend

CASES = CPU_CASES
WORK = CPU_WORK
PEERS = ("onnx_runtime", "pytorch", "open_vino", "opencv", "tiny_brain")
# The most input elements, and window taps over all outputs, of a case in the sweep.
SWEEP_LIMITS = (3_000_000, 20_000_000)
ROUNDS = 15


def hardware() -> str:
    return f"{cpu_name()}, one thread"


def random_input(case: Case) -> Any:
    rng = np.random.default_rng()
    if case.mode == "mode":
        return _labels(rng, case)
    if case.dtype.startswith("float"):
        return rng.standard_normal(case.shape, np.float32).astype(case.dtype)
    return rng.integers(0, np.iinfo(case.dtype).max, case.shape, case.dtype, endpoint=True)


def _labels(rng: np.random.Generator, case: Case) -> Any:
    """Patches of one label, as in a segmentation. An odd side puts their edges inside windows."""
    side = 5
    patches = [n // side + 1 for n in case.shape]
    labels = rng.integers(1, np.iinfo(case.dtype).max, patches, case.dtype)
    return np.ascontiguousarray(labels[np.ix_(*(np.arange(n) // side for n in case.shape))])


def random_gradient(y: Any) -> Any:
    return np.random.default_rng().standard_normal(y.shape, np.float32).astype(y.dtype)


def random_mask(case: Case) -> Any:
    """Keeps the first tokens of each sequence, as an attention mask does."""
    sequences, tokens, _ = case.shape
    lengths = np.random.default_rng().integers(tokens // 2, tokens, (sequences, 1, 1))
    return np.arange(tokens)[:, None] <= lengths


def reference(pooling: Pooling, x: Any, indices: Any = None, mask: Any = None) -> Any:
    """The NumPy back end's answer, which checks poolq where no peer can."""
    inputs = Inputs(x, mask, indices)
    return pool_arrays(np, NumpyBackend(), plan_for(pooling, *inputs), inputs).arrays[0]


def floor(inputs: list[Any], *outputs: Any) -> Callable[[], Any]:
    """Reads the inputs and writes the outputs."""
    sources = [x.reshape(-1).view(np.uint8) for x in inputs]
    target = np.empty(sum(y.nbytes for y in outputs), np.uint8)
    return lambda: ([source.max() for source in sources], target.fill(1))


def milliseconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3
