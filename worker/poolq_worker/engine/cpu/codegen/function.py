"""Wraps a spec's code in a numba function, which takes arrays and releases the GIL."""

from collections.abc import Callable
from typing import Any

from numba import njit, types
from numba.extending import intrinsic

from poolq_worker.engine.cpu.codegen import (
    bands,
    channels,
    labels,
    scatter,
    select,
    shuffle,
    spans,
    spread,
    strips,
)
from poolq_worker.engine.cpu.codegen.kernel import Kernel, OutputRow
from poolq_worker.engine.cpu.codegen.memory import Memory
from poolq_worker.engine.cpu.flow import Code
from poolq_worker.engine.cpu.reducers.base import stored_as
from poolq_worker.engine.cpu.spec import Spec
from poolq_worker.engine.cpu.values import Value

# Emits the code for a range of units of work.
Strategy = Callable[[Kernel, Value, Value], None]


def _by_rows(emit: Callable[[Kernel, OutputRow], None]) -> Strategy:
    def strategy(kernel: Kernel, begin: Value, end: Value) -> None:
        with kernel.rows(begin, end) as row:
            emit(kernel, kernel.staged(row) if kernel.spec.staged else row)

    return strategy


STRATEGIES: dict[str, Strategy] = {
    "shuffle": _by_rows(shuffle.emit),
    "bands": bands.emit,
    "spans": _by_rows(spans.emit),
    "channels": _by_rows(channels.emit),
    "strips": _by_rows(strips.emit),
    "select": _by_rows(select.emit),
    "vote": _by_rows(labels.vote),
    "tally": labels.tally,
    "scatter": scatter.emit,
    "spread": spread.emit,
}


def build(spec: Spec, name: str) -> Any:
    """numba's `CompileResult` for `spec`. Its symbols carry `name`, which must be its alone."""
    arrays = {
        "x": (stored_as(spec.mode.dtype), 5),
        "y": (stored_as(spec.mode.result), 5),
        "mask": ("uint8" if spec.omit and spec.omit.mask else None, 5),
        "indices": (spec.index_dtype, 5),
        "sizes": ("int64", 1),
        "scratch": (spec.mode.accumulator, 1),
    }
    signature = types.int64(
        *(
            types.Array(getattr(types, dtype), rank, "C") if dtype else types.none
            for dtype, rank in arrays.values()
        ),
        types.int64,
        types.int64,
    )

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        triple, _, features = context.codegen().magic_tuple()
        code, memories = Code(builder, triple, features), {}
        for i, (role, (dtype, _)) in enumerate(arrays.items()):
            if dtype:
                array = context.make_array(signature.args[i])(context, builder, arguments[i])
                memories[role] = Memory(code, array.data, dtype, Value(code, array.nitems, "int64"))
        memories["scratch"] = memories["scratch"].aligned()
        begin, end = (Value(code, argument, "int64") for argument in arguments[-2:])
        kernel = Kernel(code, spec, memories)
        STRATEGIES[spec.strategy](kernel, begin, end)
        return kernel.status.get()[0].ir

    def typer(
        context: Any,
        x: Any,
        y: Any,
        mask: Any,
        indices: Any,
        sizes: Any,
        scratch: Any,
        begin: Any,
        end: Any,
    ) -> Any:
        return signature, emit

    body = intrinsic(typer)

    def pool(
        x: Any, y: Any, mask: Any, indices: Any, sizes: Any, scratch: Any, begin: int, end: int
    ) -> Any:
        return body(x, y, mask, indices, sizes, scratch, begin, end)

    pool.__qualname__ = f"pool_{name}"
    return njit(signature, nogil=True, no_cfunc_wrapper=True)(pool).overloads[signature.args]
