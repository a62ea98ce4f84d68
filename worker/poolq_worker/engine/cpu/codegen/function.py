"""Wraps a spec's code in a numba function, which takes arrays and releases the GIL."""

from typing import Any

from numba import njit, types
from numba.extending import intrinsic

from poolq_worker.engine.cpu.codegen import channels, shuffle, spans
from poolq_worker.engine.cpu.codegen.code import Code
from poolq_worker.engine.cpu.codegen.kernel import Kernel
from poolq_worker.engine.cpu.codegen.memory import Memory
from poolq_worker.engine.cpu.codegen.values import Value
from poolq_worker.engine.cpu.spec import Spec

STRATEGIES = {"shuffle": shuffle.emit, "spans": spans.emit, "channels": channels.emit}


def build(spec: Spec, name: str) -> Any:
    """numba's `CompileResult` for `spec`. Its symbols carry `name`, which must be its alone."""
    storage = spec.reducer.storage
    arrays = [(storage, 5), (storage, 5), ("int64", 1), (spec.reducer.accumulator, 1)]
    signature = types.boolean(
        *(types.Array(getattr(types, dtype), rank, "C") for dtype, rank in arrays),
        types.int64,
        types.int64,
    )

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        triple, _, features = context.codegen().magic_tuple()
        code = Code(builder, triple, features)

        def memory(i: int) -> Memory:
            array = context.make_array(signature.args[i])(context, builder, arguments[i])
            return Memory(code, array.data, arrays[i][0], Value(code, array.nitems, "int64"))

        x, y, sizes, scratch = map(memory, range(4))
        begin, end = (Value(code, argument, "int64") for argument in arguments[4:])
        kernel = Kernel(code, spec, x, y, sizes)
        with kernel.rows(begin, end) as row:
            STRATEGIES[spec.strategy](kernel, kernel.staged(row, scratch) if spec.staged else row)
        return kernel.overflowed.get()[0].ir

    def typer(context: Any, x: Any, y: Any, sizes: Any, scratch: Any, begin: Any, end: Any) -> Any:
        return signature, emit

    body = intrinsic(typer)

    def pool(x: Any, y: Any, sizes: Any, scratch: Any, begin: int, end: int) -> Any:
        return body(x, y, sizes, scratch, begin, end)

    pool.__qualname__ = f"pool_{name}"
    return njit(signature, nogil=True, no_cfunc_wrapper=True)(pool).overloads[signature.args]
