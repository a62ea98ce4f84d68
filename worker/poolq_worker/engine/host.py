"""The CPU's engine."""

from typing import Any

import numpy as np

from poolq_shared.errors import NotAllocated
from poolq_shared.plan import Plan
from poolq_worker.engine.arrays import Pooled, pool_array
from poolq_worker.engine.cpu import CpuBackend


class HostEngine:
    def __init__(self) -> None:
        self._backend = CpuBackend()

    def pool(self, plan: Plan, x: Any, out: Any = None, threads: int = 1) -> Pooled:
        try:
            return pool_array(np, self._backend, plan, x, out, threads)
        except MemoryError as error:
            raise NotAllocated(f"out of memory for shape {plan.shape}: {error}") from error
