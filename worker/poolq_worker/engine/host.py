"""The CPU's engine."""

from typing import Any

import numpy as np

from poolq_shared.errors import NotAllocated
from poolq_shared.plan import Plan
from poolq_shared.tensors import Inputs
from poolq_worker.engine.arrays import Pooled, pool_arrays
from poolq_worker.engine.cpu import CpuBackend


class HostEngine:
    def __init__(self) -> None:
        self._backend = CpuBackend()

    def pool(self, plan: Plan, inputs: Inputs, out: Any = None, threads: int = 1) -> Pooled:
        try:
            return pool_arrays(np, self._backend, plan, inputs, out, threads)
        except MemoryError as error:
            raise NotAllocated(f"out of memory for shape {plan.fine_shape}: {error}") from error
