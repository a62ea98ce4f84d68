"""What a kernel knows when it is compiled, and what it is told when it runs."""

from dataclasses import dataclass

import numpy as np

from poolq_shared.arrays.dtypes import Array
from poolq_shared.pooling.plan import Problem
from poolq_worker.engine.cpu.reducers.base import Mode

# The bits of the status that a kernel returns.
OVERFLOWED = 1  # The work has to be done again with a widened reducer.
STRAYED = 2  # An index lay outside its window.

# Elements after a row of scratch memory, for a vector of floats to run on into.
SLACK = 16

# Elements after a band or a row of totals, for the widest vector to run on into from any tap.
BAND_SLACK = 512

# The taps that `strips` folds at a time: as many streams as a processor follows well.
STRIP_TAPS = 8

# The fields of an `Axis` that the table of sizes holds, in order.
AXIS_FIELDS = ("size", "out", "kernel", "stride", "dilation", "before", "after")


@dataclass(frozen=True, slots=True)
class AxisSpec:
    """The fields of an `Axis` that are constants. The kernel reads the rest at run time."""

    kernel: int | None = None
    stride: int | None = None
    dilation: int | None = None
    clipped: bool = False
    adaptive: bool = False
    unit: bool = False  # One window over one element.


@dataclass(frozen=True, slots=True)
class Omit:
    """Which elements are left out."""

    skip_nan: bool
    nodata: float | None
    mask: str | None  # What one byte of the mask covers: an "element" or a "pixel".


@dataclass(frozen=True, slots=True)
class Spec:
    """One kernel. Every field has few values, so any number of shapes share a few kernels."""

    strategy: str
    mode: Mode
    axes: tuple[AxisSpec, ...]
    inner: int | None = None
    lanes: int | None = None  # The most channels, taps or results worth reducing at once.
    staged: bool = False  # Whether a window's rows are first reduced into scratch memory.
    omit: Omit | None = None
    index_mode: str | None = None
    index_dtype: str | None = None
    position: str | None = None  # A signed type that holds every index, or else a row's taps.

    @property
    def name(self) -> str:
        return f"numba.{self.strategy}{'.staged' if self.staged else ''}"


def size_table(problem: Problem) -> Array:
    """`outer`, `inner`, each axis's fields, and each adaptive axis's (first, count) pairs."""
    fields = [getattr(axis, field) for axis in problem.axes for field in AXIS_FIELDS]
    windows = [axis.windows() for axis in problem.axes if axis.adaptive]
    pairs = [np.stack([table.first, table.count], axis=1).ravel() for table in windows]
    return np.concatenate([[problem.outer, problem.inner, *fields], *pairs], dtype=np.int64)
