"""This process's kernels, each made ready once the work that it would save has paid for it."""

import importlib
import sys
from collections.abc import Callable
from functools import cache, partial

from poolq_shared.arrays.dtypes import Array
from poolq_shared.pooling.effort import repeats
from poolq_worker.engine import background
from poolq_worker.engine.cpu.spec import Spec

# Takes the operands, the table of sizes, scratch memory and a range of its units of work, and
# checks none of them. Returns a status.
Function = Callable[[Array, Array, Array | None, Array | None, Array, Array, int, int], int]

_COMPILER = "poolq_worker.engine.cpu.compiler"

# Rough prices in seconds. Waiting until NumPy has cost as much at most doubles the best total.
_IMPORT_SECONDS = 0.3
_LOAD_SECONDS = 0.01
_COMPILE_SECONDS = 0.2


class LazyKernel:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.function: Function | None = None
        self._spent = 0.0
        self._sought_on_disk = False

    def earn(self, seconds: float) -> Function | None:
        """Counts work that would take NumPy `seconds`, and gives the kernel if it is due."""
        ahead = seconds * repeats()
        worth, self._spent = self._spent + ahead, self._spent + seconds
        price = _COMPILE_SECONDS if self._sought_on_disk else _LOAD_SECONDS
        price += 0 if _COMPILER in sys.modules else _IMPORT_SECONDS
        if worth < price:
            return None
        prepare = partial(self._prepare, may_compile=worth >= _COMPILE_SECONDS)
        if ahead < price:
            background.start(prepare)
            return None
        with background.lock:  # The work at hand would take NumPy longer than the wait.
            return prepare()

    def require(self) -> Function:
        if self.function is None:
            with background.lock:
                self._prepare(may_compile=True)
        assert self.function is not None
        return self.function

    def _prepare(self, may_compile: bool) -> Function | None:
        if self.function is None:
            compiler = importlib.import_module(_COMPILER)
            result = compiler.load(self.spec)
            self._sought_on_disk = True
            if result is None and may_compile:
                result = compiler.create(self.spec)
            if result is not None:
                # The entry point does not keep its own machine code alive.
                self._result, self.function = result, result.entry_point
        return self.function


@cache
def kernel_for(spec: Spec) -> LazyKernel:
    return LazyKernel(spec)
