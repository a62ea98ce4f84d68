"""`Problem`: a pooling in the one five-axis form that back ends compute."""

from dataclasses import dataclass

from poolq_shared.dtypes import DType
from poolq_shared.geometry import Axis

Shape5 = tuple[int, int, int, int, int]


@dataclass(frozen=True, slots=True)
class Problem:
    """Pools `[outer, D, H, W, inner]` along D, H and W.

    NCHW has `outer = N * C` and `inner = 1`; NHWC has `outer = N` and `inner = C`. With fewer
    than three pooled axes, the first of `axes` are `Axis()`: one window over one element.
    """

    mode: str
    dtype: DType
    out_dtype: DType
    outer: int
    axes: tuple[Axis, Axis, Axis]
    inner: int

    @property
    def in_shape(self) -> Shape5:
        d, h, w = self.axes
        return self.outer, d.size, h.size, w.size, self.inner

    @property
    def out_shape(self) -> Shape5:
        d, h, w = self.axes
        return self.outer, d.out, h.out, w.out, self.inner
