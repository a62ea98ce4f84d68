"""Carries a user's array into a problem's five axes and back, in NumPy or CuPy alike."""

from types import ModuleType
from typing import Any, NamedTuple

from poolq_shared.plan import Plan
from poolq_worker.engine.backend import Backend, Operands


class Pooled(NamedTuple):
    output: Any
    kernel: str


def pool_array(
    xp: ModuleType, backend: Backend, plan: Plan, x: Any, out: Any = None, threads: int = 1
) -> Pooled:
    """Pools `x`, an array of the module `xp`, into `out` or a new array."""
    problem = plan.problem
    if out is None:
        out = xp.empty(plan.output_shape, problem.out_dtype)
        in_place = plan.order is None
    else:
        in_place = plan.order is None and _is_plain(out) and not xp.may_share_memory(x, out)
    if out.size == 0:
        return Pooled(out, "")
    if plan.order is not None:
        x = x.transpose(plan.order)
    if not _is_plain(x):
        x = x.astype(problem.dtype, order="C")
    y = out if in_place else xp.empty(problem.out_shape, problem.out_dtype)
    operands = Operands(x.reshape(problem.in_shape), y.reshape(problem.out_shape))
    kernel = backend.run(problem, operands, threads)
    if not in_place:
        target = out if plan.order is None else out.transpose(plan.order)
        target[...] = y.reshape(target.shape)
    return Pooled(out, kernel)


def _is_plain(array: Any) -> bool:
    flags = array.flags
    return bool(flags.c_contiguous and array.dtype.isnative and getattr(flags, "aligned", True))
