"""Decides how a job travels: whole or in tiles, as a path or as arrays."""

from typing import NamedTuple

from poolq.submit.worker_view import Audience
from poolq_shared import formats
from poolq_shared.host.memory import LEAST_MEMORY
from poolq_shared.jobs.arguments import is_file
from poolq_shared.jobs.prepare import Checked
from poolq_shared.tiling.blueprint import Blueprint, draw_up
from poolq_shared.tiling.sizing import TILE_BYTES, fits
from poolq_shared.tiling.tiles import Grid

# A file beyond this is cut even if it fits: it spreads over the fleet, and resumes after a kill.
_LARGE_FILE_BYTES = 2 * TILE_BYTES


class Route(NamedTuple):
    reads: bool  # Whether workers read the input by its path.
    writes: bool  # Whether they write the output.
    memory: int = 0  # What one tile may take, if the job is cut.


def choose_route(job: Checked, audience: Audience, most_room: float) -> Route:
    """`most_room` is what one job may take in Redis."""
    order, size = job.order, job.weight
    reads = job.file is not None and audience.can_open(job.file.real)
    own_file = order.out if order.row is None else None
    writes = reads and own_file is not None and audience.can_write(own_file, job.real_out)
    if size < LEAST_MEMORY and not order.levels:  # No need to ask what the workers have.
        return Route(reads, writes)
    room = room_for(job, Route(reads, writes))
    # Nothing that is large leaves a worker that reads a file and returns a small output.
    moved = size if writes or not reads else job.plans[0].output_bytes
    is_large = moved > _LARGE_FILE_BYTES and is_file(order.x)
    if not (order.levels or is_large or room > most_room or not fits(size, audience.memory)):
        return Route(reads, writes)
    if writes and job.mask is None and job.indices is None:
        return Route(True, True, audience.memory)
    return Route(reads and not decodes_whole(job), False, int(min(audience.memory, most_room)))


def room_for(job: Checked, route: Route) -> int:
    """About the bytes that pass through Redis for it."""
    if route.writes:
        return 0
    return (0 if route.reads else job.input_bytes) + job.plans[0].output_bytes


def direct_route(job: Checked, memory: int) -> Route:
    """For a job that is pooled with no queue."""
    is_cut = job.order.levels or job.weight > _LARGE_FILE_BYTES or not fits(job.weight, memory)
    return Route(False, False, memory if is_cut else 0)


def decodes_whole(job: Checked) -> bool:
    """Whether every tile would decode all of the file."""
    return job.source.chunks == job.source.shape


def blueprint_for(job: Checked, route: Route) -> Blueprint:
    out = job.order.out if job.order.row is None else None
    chunks = None if decodes_whole(job) else job.source.chunks
    chunked = bool(job.order.levels) or (out is not None and formats.is_zarr(out))
    blueprint = draw_up(job.plans, job.source.shape, chunks, route.memory, chunked=chunked)
    if route.writes and decodes_whole(job):  # One worker decodes it once, and cuts it for itself.
        steps = tuple(max(size, 1) for size in job.plans[0].output_shape)
        blueprint.grids[0] = Grid(steps, blueprint.grids[0].chunks)
    return blueprint
