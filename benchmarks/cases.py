"""The problems that the kernel benchmark times."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from poolq_shared.pooling.pooling import Pooling


@dataclass(frozen=True)
class Case:
    name: str
    layout: str
    shape: tuple[int, ...]  # In the order of `layout`.
    mode: str
    kernel: int = 0
    stride: int = 0
    pad: int = 0
    dtype: str = "float32"
    backward: bool = False
    with_indices: bool = False
    output_size: int = 0  # In place of a kernel.
    masked: bool = False

    @property
    def pooling(self) -> Pooling:
        if self.output_size:
            return Pooling(self.mode, output_size=self.output_size, layout=self.layout)
        window = {"stride": self.stride, "pad": self.pad, "save_index": self.with_indices}
        return Pooling(self.mode, self.kernel, layout=self.layout, **window)

    @property
    def is_plain(self) -> bool:
        """Whether it is a max or an average of fixed windows, as most libraries have."""
        return self.mode in ("max", "average", "average_inclusive") and not self.output_size

    @property
    def indexed(self) -> Pooling:
        """The pooling that saves the indices which its backward needs."""
        return replace(self.pooling, save_index=True, index_mode="mask", index_type="uint8")

    @property
    def rank(self) -> int:
        return sum(letter in "DHW" for letter in self.layout)

    @property
    def channels_last(self) -> bool:
        return self.layout.endswith("C")

    @property
    def is_global(self) -> bool:
        sizes = {n for letter, n in zip(self.layout, self.shape, strict=True) if letter in "DHW"}
        return self.output_size == 1 or (sizes == {self.kernel} and self.pad == 0)

    def channels_first(self, array: Any) -> Any:
        """A view of an input or output with the axes N, C and then the pooled ones."""
        missing = "".join(letter for letter in "NC" if letter not in self.layout)
        layout = missing + self.layout
        order = [layout.index(letter) for letter in "NCDHW" if letter in layout]
        return array[(None,) * len(missing)].transpose(order)


class Contender(NamedTuple):
    name: str
    run: Callable[[], Any]
    result: Callable[[], Any] | None  # The output, channels first; None for the floor.
    slack: int = 0  # How far its own rounding may move an integer mean.


def _stems(n: int) -> list[Case]:
    first, last = (n, 64, 112, 112), (n, 112, 112, 64)
    return [
        Case("stem: max 3/2", "NCHW", first, "max", 3, 2, 1),
        Case("stem, NHWC", "NHWC", last, "max", 3, 2, 1),
        Case("stem, float16", "NCHW", first, "max", 3, 2, 1, "float16"),
        Case("stem, float16 NHWC", "NHWC", last, "max", 3, 2, 1, "float16"),
    ]


_INCLUSIVE = "average_inclusive"

CPU_CASES = [
    *_stems(8)[:3],
    replace(_stems(8)[0], name="stem, with indices", with_indices=True),
    replace(_stems(8)[0], name="stem, backward", backward=True),
    Case("max 2", "NCHW", (8, 64, 224, 224), "max", 2, 2),
    Case("inclusive average 3/1", "NCHW", (8, 256, 35, 35), _INCLUSIVE, 3, 1, 1),
    Case("max 5/1", "NCHW", (8, 512, 20, 20), "max", 5, 1, 2),
    Case("max 13/1", "NCHW", (8, 512, 20, 20), "max", 13, 1, 6),
    Case("global average", "NCHW", (32, 2048, 7, 7), "average", 7, 7),
    Case("max 2, 3-D", "NCDHW", (2, 32, 32, 64, 64), "max", 2, 2),
    Case("average 2, uint8 HWC", "HWC", (4096, 4096, 3), "average", 2, 2, dtype="uint8"),
    Case("average 2, uint16 DHW", "DHW", (128, 512, 512), "average", 2, 2, dtype="uint16"),
]

GPU_CASES = [
    *_stems(256),
    Case("max 2", "NCHW", (64, 64, 224, 224), "max", 2, 2),
    Case("inclusive average 3/1", "NCHW", (256, 256, 35, 35), _INCLUSIVE, 3, 1, 1),
    Case("max 5/1", "NCHW", (256, 512, 20, 20), "max", 5, 1, 2),
    Case("max 13/1", "NCHW", (256, 512, 20, 20), "max", 13, 1, 6),
    Case("global average", "NCHW", (1024, 2048, 7, 7), "average", 7, 7),
    Case("max 2, 3-D", "NCDHW", (16, 32, 32, 128, 128), "max", 2, 2),
    Case("inclusive average 3/2, 3-D", "NCDHW", (16, 32, 32, 128, 128), _INCLUSIVE, 3, 2, 1),
]
GPU_CASES += [
    replace(case, name=f"{case.name}, backward", backward=True)
    for case in GPU_CASES
    if case.name in ("stem: max 3/2", "max 2", "inclusive average 3/1")
]


def _features(n: int) -> list[Case]:
    return [
        Case("global gem", "NCHW", (n, 2048, 14, 14), "gem", output_size=1),
        Case("gem 3/2", "NCHW", (n, 64, 56, 56), "gem", 3, 2),
        Case("masked mean", "NWC", (2 * n, 256, 768), "average", output_size=1, masked=True),
        Case("adaptive average to 7", "NCHW", (n, 512, 24, 31), "average", output_size=7),
        Case("adaptive average to 7, NHWC", "NHWC", (n, 24, 31, 512), "average", output_size=7),
        Case("adaptive max to 7", "NCHW", (n, 512, 24, 31), "max", output_size=7),
        Case("adaptive max to 7, NHWC", "NHWC", (n, 24, 31, 512), "max", output_size=7),
    ]


CPU_WORK = [
    *(
        Case(f"mode {window}, {dtype}", layout, (64, 256, 256), "mode", 2, 2, dtype=dtype)
        for window, layout in (("2x2", "CHW"), ("2x2x2", "DHW"))
        for dtype in ("uint32", "uint64")
    ),
    *_features(8),
]
GPU_WORK = _features(128)
