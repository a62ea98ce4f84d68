"""What is known of a volume's axes and voxels: from its files, and from the user."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import cast

import numpy as np
from msgspec.structs import replace

from poolq_shared.arrays.boxes import Shape
from poolq_shared.arrays.units import in_unit, metres_in
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.errors import ParameterMismatch
from poolq_shared.formats.attributes import ELEMENT_SIZE, even_step
from poolq_shared.formats.interface import Source
from poolq_shared.formats.metadata import (
    SPATIAL,
    UNNAMED,
    AxisScale,
    Channel,
    Metadata,
    axis_named,
    in_zyx,
)
from poolq_shared.outputs.row_ids import as_text

# A last axis of at most this many may be colours.
_MOST_COLOURS = 4


def guessed_layout(shape: Shape, spatial: int | None) -> str:
    """For an array that names no axes. `spatial` says how many are in space, if that is known."""
    rank = len(shape)
    count = spatial or {1: 1, 2: 2, 3: 3, 5: 3}.get(rank, 0)
    if not count or not 0 <= rank - count <= 2 or (rank > 2 and shape[-1] <= _MOST_COLOURS):
        raise ParameterMismatch(
            f"it does not say what the axes of shape {shape} are; set layout, such as ZYX, CZYX or "
            "YXC"
        )
    return "TC"[2 - rank + count :] + SPATIAL[-count:]


def of_slices(
    counts: Mapping[str, int], each: Source, slices: Sequence[Metadata], words: Sequence[str]
) -> Metadata:
    """The metadata of a volume whose first axes count files like `each`. `words` name channels."""
    axes = "".join(counts)
    inner, shape = each.metadata.layout, each.shape
    if inner is None and len(shape) == 3:
        inner = "YXC" if shape[-1] <= _MOST_COLOURS else "CYX" if "Z" in axes else "ZYX"
        inner = None if inner == "CYX" and shape[0] > _MOST_COLOURS else inner
    if inner is None and len(shape) != 2:
        return replace(each.metadata, layout=None, scales=(), geo=None, channels=(), omero="")
    letters = in_zyx(inner, len(shape))
    letters = letters.replace("C", "S") if "C" in axes and letters.endswith("C") else letters
    if twice := set(axes) & set(letters):
        raise ParameterMismatch(
            f"it has an axis {min(twice)} of its own; name the one that counts the files by a "
            f"pattern, such as 't{{t}}.tif'"
        )
    # Dots per inch are of paper, and say nothing of the distance between slices.
    own = (
        () if any(scale.unit == "inch" for scale in each.metadata.scales) else each.metadata.scales
    )
    numbers = np.arange(len(slices)).reshape(*counts.values())
    lines = {
        letter: [slices[n] for n in np.moveaxis(numbers, at, 0).reshape(count, -1)[:, 0]]
        for at, (letter, count) in enumerate(counts.items())
    }
    outer = tuple(_along(letter, line) for letter, line in lines.items())
    inner_scales = own or tuple(axis_named(letter.lower()) for letter in letters)
    scales = (*outer, *inner_scales) if own or any(n.has_size for n in outer) else ()
    found = replace(each.metadata, layout=axes + letters, scales=scales)
    if "C" not in axes:
        if len({each.channels[0].name for each in slices if each.channels}) == 1:
            return found
        # Such names are the slices' own.
        return replace(found, channels=tuple(replace(each, name="") for each in found.channels))
    channels = tuple(channel for part in lines["C"] for channel in part.channels)
    if len(channels) != counts["C"]:
        channels = tuple(Channel(as_text(word)) for word in words)
    return replace(found, channels=channels, omero="")


def as_slice(source: Source) -> Metadata:
    """What `of_slices` needs of each file."""
    sized = [own for own in source.metadata.lone_axes if own.has_size]
    axes = {own.letter: own for own in (*source.metadata.lone_axes, *source.positions, *sized)}
    return Metadata(lone_axes=tuple(axes.values()), channels=source.metadata.channels)


def sizes_differ(one: Metadata, other: Metadata) -> bool:
    """Whether both state their pixels' size, and disagree by more than rounding."""
    return any(
        not math.isclose(in_unit(a.scale, a.unit, b.unit), b.scale, rel_tol=0.01)
        for a, b in zip(one.scales, other.scales, strict=False)
        if a.letter == b.letter in "YX"
        and all(metres_in(n.unit) and n.unit != "inch" for n in (a, b))
    )


def _along(letter: str, slices: Sequence[Metadata]) -> AxisScale:
    """From all the slices' positions, or else from the distance that the first one states."""
    stated = [own for each in slices for own in each.lone_axes if own.letter == letter]
    if not stated:
        return axis_named(letter.lower())
    first = stated[0]
    places = np.array([in_unit(own.offset, own.unit, first.unit) for own in stated])
    if len(stated) == len(slices) and (step := even_step(places)):
        return replace(first, scale=step)
    return first if first.scale else replace(first, unit="", scale=1.0)


def with_element_size(metadata: Metadata, layout: str | None, rank: int) -> Metadata:
    """Fiji's and ilastik's attribute, which needs the layout to say what z, y and x are."""
    is_stated = ELEMENT_SIZE in metadata.attributes or ELEMENT_SIZE in metadata.group_attributes
    sizes = metadata.all_attributes.get(ELEMENT_SIZE) if is_stated else None
    if not isinstance(sizes, list) or not all(type(n) in (int, float) and n > 0 for n in sizes):
        return metadata
    scales = list(metadata.scales or (AxisScale(),) * rank)
    letters = in_zyx(layout, rank) if layout else (UNNAMED * rank + SPATIAL)[-rank:]
    for letter, size in zip("XYZ", reversed(sizes), strict=False):
        if 0 <= (at := letters.find(letter)) < rank and not scales[at].has_size:
            scales[at] = AxisScale(scales[at].name or letter.lower(), "space", "micrometer", size)
    return replace(metadata, scales=tuple(scales))


def with_voxel_size(metadata: Metadata, layout: str, options: VolumeOptions) -> Metadata:
    letters = in_zyx(layout, len(layout))
    scales = list(
        metadata.scales if len(metadata.scales) == len(letters) else (AxisScale(),) * len(letters)
    )
    spatial = [at for at, letter in enumerate(letters) if letter in SPATIAL]
    sizes = cast(tuple[float, ...], options.voxel_size or ())
    if len(sizes) not in (0, 1, len(spatial)):
        raise ParameterMismatch(
            f"voxel_size has {len(sizes)} numbers, but layout {layout} has {len(spatial)} spatial "
            "axes"
        )
    # Sizes with no unit are in the file's, unless that is of paper.
    units = (scales[at].unit for at in reversed(spatial) if scales[at].unit not in ("", "inch"))
    usual = next(units, "")
    for n, at in enumerate(spatial):
        own = scales[at]
        unit = options.unit or (usual if own.unit in ("", "inch") else own.unit)
        old, new = metres_in(own.unit), metres_in(unit)
        # A unit alone corrects the file's. With sizes, the image stays where it is.
        offset = own.offset * old / new if sizes and old and new and old != new else own.offset
        scale = sizes[n % len(sizes)] if sizes else own.scale
        scales[at] = replace(own, kind="space", unit=unit, scale=scale, offset=offset)
    return replace(metadata, scales=tuple(scales))


def auto_kernel(
    shape: Shape, metadata: Metadata, axes: Sequence[int], fixed: Collection[int] = ()
) -> Shape:
    """Halves each of `axes` whose voxel is under twice the finest one's, but for the `fixed`."""
    scales = metadata.scales if len(metadata.scales) == len(shape) else (AxisScale(),) * len(shape)
    free = [at for at in axes if shape[at] > 1 and at not in fixed]
    metres = {at: metres_in(scales[at].unit) for at in free}
    # An axis whose size is unknown beside the others' is taken for as fine as the finest.
    known = [at for at in free if metres[at] or not any(metres.values())]
    sizes = {at: abs(scales[at].scale) * (metres[at] or 1) for at in known if scales[at].scale}
    limit = 2 * min(sizes.values(), default=1) * (1 - 1e-6)  # Files round their sizes.
    return tuple(2 if at in free and not sizes.get(at, 0) >= limit else 1 for at in axes)
