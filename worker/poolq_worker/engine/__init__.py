"""Pools arrays on one device. It knows nothing of the queue."""

from functools import cache
from typing import Any, Protocol

from poolq_shared.devices import CUPY_FIX, Device
from poolq_shared.errors import NetworkNotLoaded
from poolq_shared.plan import Plan
from poolq_shared.tensors import Inputs
from poolq_worker.engine.arrays import Pooled
from poolq_worker.engine.host import HostEngine

__all__ = ["Engine", "Pooled", "engine_for"]


class Engine(Protocol):
    def pool(self, plan: Plan, inputs: Inputs, out: Any = None, threads: int = 1) -> Pooled:
        """The outputs lie where the inputs do: on the host, or on this engine's GPU."""


@cache
def engine_for(device: Device) -> Engine:
    """The engine of the CPU or of one numbered GPU. Only the latter loads CuPy."""
    if device.kind == "CPU":
        return HostEngine()
    try:
        from poolq_worker.engine.cuda.engine import CudaEngine
    except ImportError as error:
        raise NetworkNotLoaded(f"{device} needs CuPy ({error}); {CUPY_FIX}") from error
    return CudaEngine(device.number or 0)
