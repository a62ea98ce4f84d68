"""The key by which AMD's MIOpen names a pooling problem.

It encodes MIOpen's launch geometry, and leaves out pads and exact shapes. So it only labels a
problem: poolq caches on the whole of one.
"""

import math
from collections.abc import Iterable

from poolq_shared.arrays.boxes import Shape
from poolq_shared.errors import Unsupported
from poolq_shared.pooling.windows import Axis, pooled_shape

_MODES = {"average": 0, "max": 1, "average_inclusive": 3}
_DTYPES = {"float16": 0, "float32": 1, "int32": 2, "int8": 3, "bfloat16": 5, "float64": 6}
_INDEX_TYPES = {"uint8": 0, "uint16": 1, "uint32": 2, "uint64": 3, "int64": 3}
_INDEX_MODES = {"mask": 0, "image": 1}

# MIOpen's 3-D kernels: the elements of a work item, the most items, and the items of a group.
_VOLUME_TILE = (2, 4, 1)
_MOST_ITEMS = 65536
_GROUP = 64


def miopen_key(
    mode: str,
    dtype: str,
    fine: Shape,
    axes: dict[int, Axis],
    indexing: tuple[bool, str, str],
    *,
    backward: bool,
) -> str:
    """`indexing` is save_index, index_type and index_mode. No `axes` means: MIOpen lacks it."""
    save_index, index_type, index_mode = indexing
    even = all(axis.before == axis.after and axis.dilation == 1 for axis in axes.values())
    known = mode in _MODES and dtype in _DTYPES and index_mode in _INDEX_MODES
    if not (axes and even and known) or min(axes) != 2:
        raise Unsupported(
            "MIOpen has no key for this problem. It has max and both averages on NCHW or NCDHW, "
            f"in {', '.join(_DTYPES)}, with a kernel, even pads, and no dilation or ceil_mode"
        )
    coarse = pooled_shape(fine, axes)
    window = [
        f"ker{_joined(axis.kernel for axis in axes.values())}",
        f"str{_joined(axis.stride for axis in axes.values())}",
    ]
    index_type = f"it{_INDEX_TYPES[index_type]}"
    index_mode = f"wsidx{_INDEX_MODES[index_mode]}"
    head = [f"m{_MODES[mode]}"] + ([] if backward else [f"i{save_index:d}"])
    head.append(f"dt{_DTYPES[dtype]}")
    if len(fine) == 5:
        body = [*window, index_type, _volume_launch(fine if backward else coarse)]
    elif backward:
        tensors = {"x": fine, "y": coarse, "dx": fine, "dy": coarse}
        pad = f"pad{_joined(axis.before for axis in axes.values())}"
        body = [*map(_descriptor, tensors, tensors.values()), *window, pad, index_type, index_mode]
    else:
        body = [*window, index_type, _plane_launch(coarse, axes[2].stride), index_mode]
    return "_".join(head + body)


def _joined(numbers: Iterable[int]) -> str:
    return "x".join(map(str, numbers))


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _descriptor(name: str, shape: tuple[int, ...]) -> str:
    strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return f"{name}d{_joined(shape)}_{name}s{_joined(strides)}"


def _volume_launch(shape: tuple[int, ...]) -> str:
    items = shape[0] * shape[1] * math.prod(map(_blocks, shape[2:], _VOLUME_TILE))
    groups = _blocks(min(items, _MOST_ITEMS), _GROUP)
    return f"tile{_joined(_VOLUME_TILE)}_maxwkitm{_MOST_ITEMS}_lcl{_GROUP}_grp{groups}"


def _plane_launch(output: tuple[int, ...], row_stride: int) -> str:
    batch, channels, height, width = output
    rows = 1 if height <= 8 else 4 if height <= 32 else 8
    if height % 32 > 16:
        rows = min(16, 1 << (rows * row_stride).bit_length() - 1)
    steps = ((8, 8), (15, 16), (32, 32), (64, 64))
    covered = next((size for most, size in steps if height <= most), 128)
    tall = covered // rows
    wide = min(8 if width <= 8 else 16 if width % 32 <= 16 else 32, 256 // tall)
    grid = (_blocks(width, wide) * wide, _blocks(height, covered) * tall, batch * channels)
    return f"nout{channels}_tile{rows}x1_grp{tall}x{wide}_glb{_joined(grid)}"
