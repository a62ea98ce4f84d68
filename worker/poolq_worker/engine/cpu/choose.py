"""Chooses the kernel for a problem."""

import math
from dataclasses import replace

from poolq_shared.geometry import Axis
from poolq_shared.problem import Problem
from poolq_worker.engine.cpu.reducers import REDUCERS
from poolq_worker.engine.cpu.spec import AxisSpec, Spec

_UNIT = Axis()

# Up to RGBA, a vector holds several whole pixels. With more, it runs along one pixel's channels.
_PACKED_CHANNELS = 4

# Past these, the input under one vector of results outgrows the registers.
_SHUFFLE_STRIDE = 8
_SHUFFLE_EXTENT = 33

# Unrolling stops paying, and starts to cost compile time, past a 3x3x3 window.
_UNROLLED_TAPS = 27

# The fewest lanes that `spans` spreads a window's row over.
_SPAN_LANES = 4


def simplify(problem: Problem) -> Problem:
    """The same work on the same memory, in as few and as long rows as it allows."""
    outer, inner = problem.outer, problem.inner
    axes = [axis for axis in problem.axes if axis != _UNIT]
    while axes and _is_identity(axes[-1]):
        inner *= axes.pop().size
    while axes and _is_identity(axes[0]):
        outer *= axes.pop(0).size
    while len(axes) > 1 and _is_global(axes[-1]) and _is_global(axes[-2]):
        size = axes.pop().size * axes.pop().size
        axes.append(Axis(size, 1, size, size))
    if len(axes) == 1 and _is_global(axes[0]):
        size = axes[0].size
        outer, axes = 1, [Axis(outer * size, outer, size, size)]
    d, h, w = [_UNIT] * (3 - len(axes)) + axes
    return replace(problem, outer=outer, axes=(d, h, w), inner=inner)


def choose(problem: Problem) -> Spec | None:
    """The kernel for a simplified problem, or None if there is none."""
    if problem.mode not in REDUCERS or problem.leaves_out or problem.index_mode or problem.backward:
        return None
    d, h, w = problem.axes
    rows, columns = min(d.kernel, d.size) * min(h.kernel, h.size), min(w.kernel, w.size)
    packed = problem.inner <= _PACKED_CHANNELS
    # Staging costs a store and a load. It pays where windows share their columns several times.
    staged = rows > 3 and not w.adaptive and columns > 2 * w.stride

    if packed and not w.adaptive and w.stride <= _SHUFFLE_STRIDE and w.extent <= _SHUFFLE_EXTENT:
        strategy, staged, chain = "shuffle", False, rows + w.kernel
        axes = (*_unrolled(d, h), AxisSpec(w.kernel, w.stride, w.dilation, w.clipped))
    elif packed and w.dilation == 1:
        strategy, steps = "spans", columns // _SPAN_LANES + 8
        chain = rows + steps if staged else rows * steps
        axes = (*_unrolled(d, h), _looped(w))
    else:
        strategy, chain = "channels", rows + columns if staged else rows * columns
        axes = (*_unrolled(d, h), _looped(w)) if staged else _unrolled(d, h, w)

    reducer = REDUCERS[problem.mode](problem, chain)
    if reducer is None:
        return None
    if strategy != "channels":
        return Spec(strategy, reducer, axes, inner=problem.inner, staged=staged)
    lanes = min(1 << (problem.inner - 1).bit_length(), 128)
    return Spec(strategy, reducer, axes, lanes=lanes, staged=staged)


def _is_identity(axis: Axis) -> bool:
    return axis.kernel == axis.stride == 1 and axis.out == axis.size and not axis.adaptive


def _is_global(axis: Axis) -> bool:
    return axis.out == 1 and axis.kernel == axis.size and axis.dilation == 1 and not axis.clipped


def _looped(axis: Axis) -> AxisSpec:
    if axis == _UNIT:
        return AxisSpec(1, 1, 1, unit=True)
    if axis.adaptive:
        return AxisSpec(dilation=1, adaptive=True)
    return AxisSpec(dilation=1 if axis.dilation == 1 else None, clipped=axis.clipped)


def _unrolled(*axes: Axis) -> tuple[AxisSpec, ...]:
    """Makes the kernels constants, if the window is small and does not follow the shape."""
    small = math.prod(axis.kernel for axis in axes) <= _UNROLLED_TAPS
    if small and not any(axis.adaptive for axis in axes):
        return tuple(replace(_looped(axis), kernel=axis.kernel) for axis in axes)
    return tuple(_looped(axis) for axis in axes)
