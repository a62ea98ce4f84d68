"""The chunks and shards that a user asks of a Zarr output."""

import math
from typing import Any, NamedTuple

from poolq_shared.arrays.boxes import Shape, count
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.errors import OutOfBounds, ParameterMismatch
from poolq_shared.formats import ome
from poolq_shared.formats.metadata import Metadata

# Blosc takes less than 2 GiB at once, and no viewer would load this much.
_MOST_CHUNK_ELEMENTS = 2**27
_MOST_CHUNKS_IN_A_SHARD = 2**22
TIFF_TILE = 512  # The side of the tiles of an OME-TIFF pyramid.


class Chunking(NamedTuple):
    chunks: Shape
    shards: Shape | None = None


def asked_chunking(
    options: VolumeOptions, usual: Shape, arranged: Metadata | None
) -> Chunking | None:
    """None if that is left to poolq. `usual` are poolq's own chunks.

    The user's numbers are for the axes as they are stored. `arranged` is the array's metadata, if
    OME-Zarr orders them.
    """
    if not options.chunks and not options.shards:
        return None
    rank = len(usual)
    order = list(range(rank) if arranged is None else ome.arrange(rank, arranged))

    def spread(name: str, sizes: Any, rest: Shape) -> Shape:
        if len(sizes) > rank:
            raise ParameterMismatch(
                f"{name} has {len(sizes)} numbers, but the output has {rank} axes"
            )
        by_axis = dict(zip(reversed(order), reversed(sizes), strict=False))
        return tuple(by_axis.get(at, rest[at]) for at in range(rank))

    ones = (1,) * rank
    chunks = spread("chunks", options.chunks, ones) if options.chunks else None
    shards = spread("shards", options.shards, chunks or ones) if options.shards else None
    chunks = chunks or tuple(map(_largest_divisor, shards or (), usual))
    if math.prod(chunks) > _MOST_CHUNK_ELEMENTS:
        raise OutOfBounds(
            f"chunks of {options.chunks} exceed {_MOST_CHUNK_ELEMENTS:,} elements; use shards for "
            "large files"
        )
    if shards and any(shard % chunk for shard, chunk in zip(shards, chunks, strict=True)):
        raise ParameterMismatch(
            f"shards of {options.shards} do not hold whole chunks of {options.chunks}"
        )
    if shards and count(shards, chunks) > _MOST_CHUNKS_IN_A_SHARD:
        raise OutOfBounds(
            f"a shard may hold {_MOST_CHUNKS_IN_A_SHARD:,} chunks at most; use larger chunks"
        )
    return Chunking(chunks, shards)


def _largest_divisor(shard: int, usual: int) -> int:
    """Not one so small that the chunks would be slivers."""
    sizes = range(min(usual, shard), usual // 4, -1)
    return next((size for size in sizes if shard % size == 0), shard)
