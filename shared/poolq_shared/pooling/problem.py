"""`Problem`: a pooling in the one five-axis form that back ends compute."""

import math
from dataclasses import dataclass, fields
from functools import cached_property

from poolq_shared.arrays.dtypes import DType, is_float
from poolq_shared.pooling.windows import Axis

Shape5 = tuple[int, int, int, int, int]


@dataclass(frozen=True)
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
    p: float = 0.0  # The exponent of lp and gem.

    # Elements to leave out. A window that is left empty gives `fill`.
    skip_nan: bool = False  # Only ever set for floats.
    nodata: int | float | None = None  # Exactly representable in `dtype`, and never NaN.
    mask_inner: int = 0  # The length of the mask's last axis, 1 or `inner`; 0 with no mask.

    # Forward, these ask for indices; backward, they describe the ones given.
    index_mode: str | None = None  # "image" or "mask".
    index_dtype: DType | None = None
    # Backward reads a gradient of `out_shape`, and writes one of `in_shape`.
    backward: bool = False

    def __hash__(self) -> int:
        """Every call looks its problem up, so the hash is worked out once."""
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    @property
    def leaves_out(self) -> bool:
        return self.skip_nan or self.nodata is not None or self.mask_inner > 0

    @property
    def fill(self) -> int | float:
        if self.nodata is not None:
            return self.nodata
        return math.nan if is_float(self.out_dtype) else 0

    @cached_property
    def in_shape(self) -> Shape5:
        d, h, w = self.axes
        return self.outer, d.size, h.size, w.size, self.inner

    @cached_property
    def out_shape(self) -> Shape5:
        d, h, w = self.axes
        return self.outer, d.out, h.out, w.out, self.inner
