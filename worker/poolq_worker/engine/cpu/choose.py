"""Chooses the kernel for a problem."""

import math
from dataclasses import replace

from poolq_shared.arrays.dtypes import NAMES, is_float
from poolq_shared.pooling.plan import Problem
from poolq_shared.pooling.windows import Axis
from poolq_worker.engine.cpu.reducers import reducer_for
from poolq_worker.engine.cpu.reducers.base import FLOAT64_CHAIN, Mode, stored_as
from poolq_worker.engine.cpu.reducers.extremes import extreme_for
from poolq_worker.engine.cpu.reducers.sums import FloatMean, float_mean
from poolq_worker.engine.cpu.spec import STRIP_TAPS, AxisSpec, Omit, Spec

_UNIT = Axis()

# Up to RGBA, a vector holds several whole pixels. With more, it runs along one pixel's channels.
_PACKED_CHANNELS = 4

# Past these, the input under one vector of results outgrows the registers.
_SHUFFLE_STRIDE = 8
_SHUFFLE_EXTENT = 33
# A window of one row has too few taps to pay for folding a vector's lanes, as `spans` does.
_LINE_STRIDE = 16
# A row of so few fits one register on any processor.
_FEW_RESULTS = 8

# Unrolling stops paying, and starts to cost compile time, past a 3x3x3 window.
_UNROLLED_TAPS = 27
# In a line of windows that do not overlap, it stops sooner.
_SEQUENCE_TAPS = 4

# With fewer rows in a window, `shuffle` is quicker; but not on short rows, which are mostly edges.
_BAND_ROWS, _SHORT_BAND_ROWS, _SHORT_ROW = 8, 5, 32

# The widest window whose taps `bands` unrolls, and the most elements under one row of windows.
_BAND_KERNEL = 64
_BAND_ELEMENTS = 2**18

# With fewer channels or columns, the taps of a window lie close enough for the cache.
_STRIP_CHANNELS, _STRIP_COLUMNS = 128, 32

# The fewest lanes that `spans` spreads a window's row over.
_SPAN_LANES = 4


def choose(problem: Problem) -> Spec | None:
    """The kernel for a simplified problem, or None if there is none."""
    if problem.backward:
        return _backward(problem)
    if problem.index_mode:
        return _select(problem)
    if problem.mode == "mode":
        return _labels(problem)
    return _bands(problem) if _suits_bands(problem) else _fold(problem)


def _bands(problem: Problem) -> Spec | None:
    d, h, w = problem.axes
    reducer = reducer_for(problem, min(d.kernel, d.size) + h.kernel + w.kernel)
    if reducer is None:
        return None
    axes = (*_unrolled(d), _constant(h), _constant(w))
    return Spec("bands", reducer.for_many_steps(), axes, problem.inner, omit=_omit(problem))


def _fold(problem: Problem) -> Spec | None:
    d, h, w = problem.axes
    rows, columns = min(d.kernel, d.size) * min(h.kernel, h.size), min(w.kernel, w.size)
    omit = _omit(problem)
    # Staging costs a store and a load. It pays where windows share their columns several times.
    staged = rows > 3 and not w.adaptive and columns > 2 * w.stride
    # Its vectors start anywhere in a pixel, which a mask of pixels cannot follow.
    staged &= not (omit and omit.mask == "pixel")
    # Such as the tokens of a sentence. Inputs of many lengths must not take a kernel each.
    is_sequence = rows == 1 and w.stride == w.kernel > _SEQUENCE_TAPS
    is_long = columns > STRIP_TAPS if is_sequence else columns >= _STRIP_COLUMNS
    is_line = rows == 1 and w.out > _FEW_RESULTS

    if _fits_registers(problem, _LINE_STRIDE if is_line else _SHUFFLE_STRIDE):
        strategy, staged, chain = "shuffle", False, rows + w.kernel
        axes = (*_unrolled(d, h), _constant(w))
    elif problem.inner <= _PACKED_CHANNELS and w.dilation == 1:
        strategy, steps = "spans", columns // _SPAN_LANES + 8
        chain = rows + steps if staged else rows * steps
        axes = (*_unrolled(d, h), _looped(w))
    elif problem.inner >= _STRIP_CHANNELS and is_long and not staged:
        strategy, chain = "strips", rows * STRIP_TAPS + columns // STRIP_TAPS + 1
        axes = (*_unrolled(d, h), _looped(w))
    else:
        strategy, chain = "channels", rows + columns if staged else rows * columns
        axes = (*_unrolled(d, h), _looped(w)) if staged or is_sequence else _unrolled(d, h, w)
        if w.stride == 1 and not w.adaptive and not (omit and omit.mask == "pixel"):
            axes = (*axes[:2], replace(axes[2], stride=1))

    reducer = reducer_for(problem, chain)
    if reducer is None:
        return None
    if is_sequence and strategy != "shuffle" and isinstance(reducer, FloatMean):
        reducer = replace(reducer, divisor=1 if reducer.divisor == 1 else None)
    spec = Spec(
        strategy, reducer.for_many_steps() if staged else reducer, axes, staged=staged, omit=omit
    )
    if strategy == "spans":
        narrow = next((lanes for lanes in (_SPAN_LANES, 2 * _SPAN_LANES) if columns <= lanes), None)
        return replace(spec, inner=problem.inner, lanes=narrow)
    if strategy == "shuffle":
        is_short = w.out * problem.inner <= _FEW_RESULTS
        return replace(spec, inner=problem.inner, lanes=_FEW_RESULTS if is_short else None)
    return replace(spec, lanes=_lanes(problem) if strategy == "channels" else None)


def _select(problem: Problem) -> Spec | None:
    by_tap = problem.index_mode == "mask"
    positions = math.prod(axis.kernel if by_tap else axis.size for axis in problem.axes)
    if positions >= 2**63:
        return None
    spec = _by_taps("select", extreme_for(problem, 0), problem)
    return replace(_indexed(spec, problem), position="int32" if positions < 2**31 else "int64")


def _labels(problem: Problem) -> Spec:
    dtype, axes = NAMES[problem.dtype], problem.axes
    if _is_small(axes):
        spec = _by_taps("vote", Mode(dtype, stored_as(dtype)), problem)
        return replace(spec, position="int16")
    looped = tuple(map(_looped, axes))
    return Spec("tally", Mode(dtype, "int64"), looped, lanes=1, omit=_omit(problem))


def _backward(problem: Problem) -> Spec | None:
    d, h, w = problem.axes
    chain = math.prod(map(_overlap, problem.axes))
    dtype = NAMES[problem.dtype]
    if not is_float(problem.dtype) or (dtype == "float64" and chain > FLOAT64_CHAIN):
        return None
    divides = problem.mode.startswith("average")
    inclusive = problem.mode == "average_inclusive"
    reducer = float_mean(dtype, chain, inclusive, divisor=None if divides else 1)
    if problem.index_mode:
        inner = 1 if problem.inner == 1 and not w.adaptive else None
        spec = Spec("scatter", reducer, _unrolled(d, h, w), inner, min(_lanes(problem), 16))
        # With room for an index times its dilation, and for a window that overhangs.
        reach = math.prod((axis.size + axis.extent) * axis.dilation for axis in problem.axes)
        position = "int32" if reach * problem.inner < 2**31 else "int64"
        return replace(_indexed(spec, problem), position=position)
    if _fits_registers(problem):
        return Spec("spread", reducer, (_looped(d), _looped(h), _constant(w)), inner=problem.inner)
    return Spec("spread", reducer, (_looped(d), _looped(h), _looped(w)), lanes=_lanes(problem))


def _by_taps(strategy: str, mode: Mode, problem: Problem) -> Spec:
    d, h, w = _unrolled(*problem.axes)
    if _fits_registers(problem):
        axes = d, h, _constant(problem.axes[2])
        return Spec(strategy, mode, axes, inner=problem.inner, omit=_omit(problem))
    return Spec(strategy, mode, (d, h, w), lanes=_lanes(problem), omit=_omit(problem))


def _indexed(spec: Spec, problem: Problem) -> Spec:
    assert problem.index_dtype is not None
    return replace(spec, index_mode=problem.index_mode, index_dtype=NAMES[problem.index_dtype])


def _omit(problem: Problem) -> Omit | None:
    mask = "element" if problem.mask_inner == problem.inner else "pixel"
    omit = Omit(problem.skip_nan, problem.nodata, mask if problem.mask_inner else None)
    return omit if problem.leaves_out else None


def _fits_registers(problem: Problem, stride: int = _SHUFFLE_STRIDE) -> bool:
    """Whether a vector can hold the results of several windows of a row."""
    w = problem.axes[2]
    near = w.stride <= stride and w.extent <= _SHUFFLE_EXTENT
    return problem.inner <= _PACKED_CHANNELS and near and not w.adaptive


def _suits_bands(problem: Problem) -> bool:
    """Whether neighbouring windows share nearly all their taps, and a band of rows stays cached."""
    _, h, w = problem.axes
    dense = all(
        axis.stride == axis.dilation == 1 and axis.out > 1 and not axis.adaptive for axis in (h, w)
    )
    small = (
        max(h.kernel, w.kernel) <= _BAND_KERNEL
        and w.size * problem.inner * h.kernel <= _BAND_ELEMENTS
    )
    # Its vectors start anywhere in a pixel, which a mask of pixels cannot follow.
    packed = problem.inner <= _PACKED_CHANNELS and problem.mask_inner in (0, problem.inner)
    rows = _SHORT_BAND_ROWS if w.size * problem.inner <= _SHORT_ROW else _BAND_ROWS
    return dense and small and packed and h.kernel >= rows


def _lanes(problem: Problem) -> int:
    return min(1 << (problem.inner - 1).bit_length(), 128)


def _overlap(axis: Axis) -> int:
    """The most windows that hold one element."""
    if axis.adaptive:
        return axis.out // axis.size + 2
    return min(axis.out, axis.kernel, -(-axis.extent // axis.stride))


def _is_small(axes: tuple[Axis, ...]) -> bool:
    taps = math.prod(axis.kernel for axis in axes)
    return taps <= _UNROLLED_TAPS and not any(axis.adaptive for axis in axes)


def _constant(axis: Axis) -> AxisSpec:
    return AxisSpec(axis.kernel, axis.stride, axis.dilation, axis.clipped)


def _looped(axis: Axis) -> AxisSpec:
    if axis == _UNIT:
        return AxisSpec(1, 1, 1, unit=True)
    if axis.adaptive:
        return AxisSpec(dilation=1, adaptive=True)
    return AxisSpec(dilation=1 if axis.dilation == 1 else None, clipped=axis.clipped)


def _unrolled(*axes: Axis) -> tuple[AxisSpec, ...]:
    """Makes the kernels constants, if the window is small and does not follow the shape."""
    if _is_small(axes):
        return tuple(replace(_looped(axis), kernel=axis.kernel) for axis in axes)
    return tuple(_looped(axis) for axis in axes)
