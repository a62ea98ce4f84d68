"""What PNG and JPEG have in common."""

from collections.abc import Callable, Collection, Sequence

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.dtypes import DTYPES, Array, DType
from poolq_shared.errors import Unsupported
from poolq_shared.formats.interface import Source, decoded_whole
from poolq_shared.formats.metadata import UNNAMED, Metadata


def source(
    plane: Shape, channels: int, dtype: str, decode: Callable[[], Array], palette: bytes = b""
) -> Source:
    """A picture of one channel has no axis for it."""
    shape, layout = (plane, "HW") if channels == 1 else ((*plane, channels), "HWC")
    metadata = Metadata(layout, palette=palette)
    return decoded_whole(shape, DTYPES[dtype], lambda: decode().reshape(shape), metadata)


def check(
    suffix: str,
    shape: Shape,
    dtypes: Sequence[DType],
    layout: str | None,
    kinds: Collection[tuple[str, int]],
    longest: int,
) -> None:
    """`kinds` are the pairs of a dtype and a number of channels that the format holds."""
    channels_last = len(shape) == 3 and (layout is None or layout[2] in ("C", UNNAMED))
    kind = dtypes[0].name, shape[2] if channels_last else 1
    is_picture = (len(shape) == 2 or channels_last) and 0 < min(shape) <= max(shape) <= longest
    if len(dtypes) > 1 or not is_picture or kind not in kinds:
        raise Unsupported(
            f"a {suffix} file cannot hold {' and '.join(map(str, dtypes))} of shape {shape}"
            f"{f' in layout {layout}' if layout else ''}; "
            f"write it to {'.npz' if len(dtypes) > 1 else '.npy'}"
        )


def without_lone_channel(array: Array) -> Array:
    return array[..., 0] if array.shape[2:] == (1,) else array
