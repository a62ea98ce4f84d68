"""The compiled CPU back end.

`choose` turns a problem into a `Spec`, which is all that a kernel is compiled for, and a table of
run-time sizes. `codegen` emits a spec's kernel as LLVM vectors inside one numba intrinsic, and
`compiler` builds it or loads it from disk. Only those two import numba, and only when needed.

| Strategy | Serves |
|---|---|
| `shuffle`, `bands`, `spans`, `strips`, `channels` | Every mode that has a reducer |
| `select` | `max` and `min` with indices |
| `vote`, `tally` | `mode`, over small windows and over any |
| `scatter`, `spread` | Backward, by indices and of sums |
"""

from poolq_worker.engine.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
