"""The rules of docs/pooling.md, one window and one tap at a time. It shares no code with poolq."""

import dataclasses
import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np


class NoWindow(Exception):
    """The rules give no output, or a window with no input element."""


def is_float(dtype):
    return dtype.kind == "f" or dtype == ml_dtypes.bfloat16


def pooled_positions(pooling, rank):
    sizes = pooling.kernel
    if pooling.layout is None and isinstance(sizes, tuple):
        return list(range(rank - len(sizes), rank))
    layout = pooling.layout or {1: "W", 2: "HW", 4: "NCHW", 5: "NCDHW"}[rank]
    return [position for position, letter in enumerate(layout) if letter in "DHWZYX"]


def axis_windows(pooling, axis, n):
    """Each window's taps: a position, "pad" or "overhang"."""

    def setting(value):
        return value[axis] if isinstance(value, tuple) else value

    kernel, dilation, pad = (setting(v) for v in (pooling.kernel, pooling.dilation, pooling.pad))
    stride = setting(pooling.stride) or kernel
    extent = (kernel - 1) * dilation + 1
    if pad in ("same_upper", "same_lower"):
        out = math.ceil(n / stride)
        total = max(0, (out - 1) * stride + extent - n)
        before, after = total // 2, total - total // 2
        if pad == "same_lower":
            before, after = after, before
    else:
        before, after = (0, 0) if pad == "valid" else pad if isinstance(pad, tuple) else (pad, pad)
        steps = (n + before + after - extent) / stride
        if pooling.ceil_mode and pad != "valid":
            out = math.ceil(steps) + 1
            out -= (out - 1) * stride >= n + before
        else:
            out = math.floor(steps) + 1
    windows = [
        [
            at if 0 <= at < n else "pad" if at < n + after else "overhang"
            for at in (i * stride - before + tap * dilation for tap in range(kernel))
        ]
        for i in range(out)
    ]
    if not windows or not all(any(isinstance(at, int) for at in taps) for taps in windows):
        raise NoWindow
    return windows


def window_value(pooling, values, padding):
    if any(value != value for value in values):
        return math.nan
    if pooling.mode == "max":
        return max(values)
    count = len(values) + (padding if pooling.mode == "average_inclusive" else 0)
    if not isinstance(values[0], float):
        return round(Fraction(sum(values), count))
    return (math.fsum(values) if all(map(math.isfinite, values)) else sum(values)) / count


def oracle(x, pooling):
    """The result: float64 for floats, and otherwise of the type that the rules give."""
    positions = pooled_positions(pooling, x.ndim)
    windows = {p: axis_windows(pooling, axis, x.shape[p]) for axis, p in enumerate(positions)}
    shape = [len(windows[p]) if p in windows else n for p, n in enumerate(x.shape)]
    x = x.astype(np.float64) if is_float(x.dtype) else x
    y = np.empty(shape, x.dtype.newbyteorder("="))
    for at in np.ndindex(*shape):
        taps = list(
            itertools.product(*(windows[p][i] if p in windows else [i] for p, i in enumerate(at)))
        )
        values = [x[tap].item() for tap in taps if "pad" not in tap and "overhang" not in tap]
        padding = sum("pad" in tap and "overhang" not in tap for tap in taps)
        y[at] = window_value(pooling, values, padding)
    return y


def assert_matches(actual, x, pooling):
    """Holds `actual` to the contract: equal for selections and integers, else within tolerance."""
    expected = oracle(x, pooling)
    assert actual.shape == expected.shape
    assert actual.dtype == x.dtype.newbyteorder("=")
    if not is_float(actual.dtype) or pooling.mode == "max":
        np.testing.assert_array_equal(actual.astype(expected.dtype), expected)
        return
    info = ml_dtypes.finfo(actual.dtype)
    relative = {4: 1e-5, 8: 1e-12, 2: float(info.eps)}[actual.itemsize]
    scale = oracle(np.abs(x.astype(np.float64)), dataclasses.replace(pooling))
    actual = actual.astype(np.float64)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    error = np.abs(actual[finite] - expected[finite])
    assert np.all(error <= relative * scale[finite] + float(info.smallest_subnormal)), error.max()
