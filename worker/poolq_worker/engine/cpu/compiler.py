"""Gives a spec's machine code, from disk or from numba. Importing this imports numba."""

import hashlib
import sys
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba

from poolq_worker.engine import disk
from poolq_worker.engine.cpu import numba_internals
from poolq_worker.engine.cpu.codegen.function import build
from poolq_worker.engine.cpu.spec import Spec


def load(spec: Spec) -> Any:
    """The `CompileResult` that an earlier process left on disk, or None."""
    payload = disk.read(_key(spec))
    return None if payload is None else numba_internals.rebuild(payload)


def create(spec: Spec) -> Any:
    """Compiles a `CompileResult`, and leaves it on disk."""
    key = _key(spec)
    result = build(spec, key)
    disk.write(key, numba_internals.dump(result))
    return result


def _key(spec: Spec) -> str:
    return hashlib.sha256(f"{spec!r} {_toolchain()}".encode()).hexdigest()[:32]


@cache
def _toolchain() -> str:
    """All but the spec that machine code depends on: our sources, the compiler, the processor."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    return repr((hashlib.sha256(sources).hexdigest(), versions, numba_internals.processor()))
