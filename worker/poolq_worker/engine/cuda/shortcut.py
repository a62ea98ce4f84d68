"""`Shortcut`: a plan's launches, with nothing left to work out at each call.

Checking and reshaping a call's arrays takes the host longer than most kernels take the GPU.
"""

import math

import cupy

from poolq_shared.arrays.boxes import Shape
from poolq_shared.pooling.plan import Plan
from poolq_worker.engine.arrays import mask_shape_of, unrounded
from poolq_worker.engine.cuda.backend import CudaBackend
from poolq_worker.engine.cuda.units import normalizer


def has_shortcut(plan: Plan, mask_shape: Shape | None) -> bool:
    """Whether plain arrays are the operands of its kernels as they lie."""
    problem, pooling = plan.problem, plan.pooling
    is_view = plan.order is None and pooling.color == "RAW" and plan.alpha_axis is None
    reads_indices = problem.backward and pooling.index_mode != "tensor"
    is_plain = (
        not ((problem.index_mode and not reads_indices) or pooling.skip_first)
        and unrounded(plan).problem.is_basic
    )
    rounds_apart = problem.rounds and plan.unit_axis is None
    fits = mask_shape is None or mask_shape == mask_shape_of(plan)
    return is_view and is_plain and fits and not rounds_apart and 0 not in plan.fine_shape


class Shortcut:
    def __init__(self, backend: CudaBackend, plan: Plan, device: int, mask_bytes: int) -> None:
        self.shape, self.dtype = plan.output_shape, plan.problem.out_dtype
        self._normalize, problem = None, plan.problem
        if plan.unit_axis is not None:
            problem = unrounded(plan).problem
            self._between = math.prod(self.shape) * problem.out_dtype.itemsize
            self._normalize = normalizer(
                self.shape, plan.unit_axis, problem.out_dtype, self.dtype, device
            )
        self._run = backend.runner(problem, device, mask_bytes)

    def __call__(self, x: int, y: int, mask: int = 0, indices: int = 0) -> None:
        """Takes the addresses of arrays in C order, on the current device."""
        if self._normalize is None:
            self._run((x, y, mask, indices))
        else:
            between = cupy.cuda.alloc(self._between)
            self._run((x, between.ptr, mask, 0))
            self._normalize(between.ptr, y)
