"""All that poolq takes from numba's private parts.

numba's own cache is not used, since it keeps all closures of one function under one index, which
concurrent processes garble.
"""

import pickle
from typing import Any

from numba.core import serialize
from numba.core.cgutils import alloca_once, get_or_insert_function
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

__all__ = ["alloca_once", "dump", "get_or_insert_function", "processor", "rebuild"]


def dump(result: Any) -> bytes:
    """A `CompileResult`, as numba's cache would store it."""
    with global_compiler_lock:
        return bytes(serialize.dumps(result._reduce()))


def rebuild(payload: bytes) -> Any:
    with global_compiler_lock:
        rtsys.initialize(cpu_target.target_context)
        return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(payload))


def processor() -> object:
    with global_compiler_lock:
        return cpu_target.target_context.codegen().magic_tuple()
