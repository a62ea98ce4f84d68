"""The compiled CPU back end.

`choose` turns a problem into a `Spec`, which is all that a kernel is compiled for, and a table of
run-time sizes. `codegen` emits a spec's kernel as LLVM vectors inside one numba intrinsic, and
`compiler` builds it or loads it from disk. Only those two import numba, and only when needed.
"""

from poolq_worker.engine.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
