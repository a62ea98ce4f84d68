"""Gives a spec's machine code, from disk or from numba. Importing this imports numba."""

import hashlib
import pickle
import sys
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from poolq_worker.engine import disk
from poolq_worker.engine.cpu.codegen.function import build
from poolq_worker.engine.cpu.spec import Spec


def load(spec: Spec) -> Any:
    """The `CompileResult` that an earlier process left on disk, or None."""
    payload = disk.read(_key(spec))
    if payload is None:
        return None
    with global_compiler_lock:
        rtsys.initialize(cpu_target.target_context)
        # numba's own format, as its cache would store it. That cache is not used, since it keeps
        # all closures of one function under one index, which concurrent processes garble.
        return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(payload))


def create(spec: Spec) -> Any:
    """Compiles a `CompileResult`, and leaves it on disk."""
    key = _key(spec)
    with global_compiler_lock:
        result = build(spec, key)
        payload = serialize.dumps(result._reduce())
    disk.write(key, payload)
    return result


def _key(spec: Spec) -> str:
    return hashlib.sha256(f"{spec!r} {_toolchain()}".encode()).hexdigest()[:32]


@cache
def _toolchain() -> str:
    """All but the spec that machine code depends on: our sources, the compiler, the processor."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    with global_compiler_lock:
        processor = cpu_target.target_context.codegen().magic_tuple()
    versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    return repr((hashlib.sha256(sources).hexdigest(), versions, processor))
