"""The arrays that come with a job's input: its mask, its regions and the ids of its rows."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from poolq_shared import formats
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import OutOfBounds, ParameterMismatch
from poolq_shared.formats.interface import Source
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.jobs.job_input import JobInput
from poolq_shared.jobs.prepared import PreparedJob
from poolq_shared.outputs.matrix import rows_of
from poolq_shared.outputs.row_ids import packed
from poolq_shared.outputs.target import Row
from poolq_shared.pooling.masks import aligned
from poolq_shared.pooling.plan import Plan
from poolq_shared.pooling.regions import table_of


def mask_of(
    arguments: Arguments, given: Array | None, source: Source, found: JobInput, plan: Plan
) -> Array | None:
    """As bool, with all the input's axes. It leaves out what a reader has padded, too."""
    if key := arguments.keys.mask_key:
        if given is not None:
            raise ParameterMismatch("give either a mask or mask_key")
        given, lengths = found.load("mask_key", key)
        if lengths is not None and source.lengths is not None:
            given = _beside_tokens(given, lengths, source.lengths, source.shape[1])
    mask = None if given is None else aligned(given, plan)
    if (lengths := _ragged_lengths(source)) is None:
        return mask
    if 1 not in plan.pooled:
        raise ParameterMismatch(
            f"its rows hold from {lengths.min()} to {lengths.max()} elements, along an axis that "
            "is not pooled; make them alike, or pool that axis, as layout NW or NWC does"
        )
    real = _is_filled(lengths, source.shape[1])
    real = real.reshape(*real.shape, *[1] * (len(source.shape) - 2))
    return real if mask is None else mask & real


def _is_filled(lengths: Array, width: int) -> Array:
    """Where rows of these lengths hold something, once they are padded to `width`."""
    return np.arange(width) < lengths[:, None]


def _ragged_lengths(source: Source) -> Array | None:
    lengths = source.lengths
    return lengths if lengths is not None and (lengths < source.shape[1]).any() else None


def _beside_tokens(mask: Array, own: Array, tokens: Array, width: int) -> Array:
    """A column of masks, row by row. Tokens may have been trimmed to those that it keeps."""
    differs = own != tokens
    if mask.ndim != 2 or (len(mask) and not differs.any()):
        return mask
    if (wrong := np.flatnonzero(differs & ((mask == 1).sum(1) != tokens))).size:
        row = wrong[0]
        raise ParameterMismatch(
            f"row {row} has a mask of length {own[row]} for {tokens[row]} tokens; give one number "
            "for each token"
        )
    fitted = np.zeros((len(mask), width), mask.dtype)
    fitted[:, : mask.shape[1]] = mask[:, :width]
    fitted[differs] = 1
    return fitted


def table_for(
    job: PreparedJob, found: JobInput, plans: Sequence[Plan]
) -> tuple[Array | None, Array | None]:
    """The starts and stops of its regions, and how many each row has listed, if they do."""
    arguments, plan, counts = job.arguments, plans[0], None
    regions, offsets, keys = arguments.regions, arguments.offsets, arguments.keys
    if keys.regions_key or keys.offsets_key:
        if regions is not None or offsets is not None:
            raise ParameterMismatch("give regions or offsets either as an array or by a key")
        if keys.regions_key:
            regions, counts = _row_by_row(plan, *found.load("regions_key", keys.regions_key))
        offsets = keys.offsets_key and found.load("offsets_key", keys.offsets_key)[0]
    table, lengths = table_of(regions, offsets, plan), _ragged_lengths(job.source)
    if lengths is None or plan.pooled != (1,):
        return table, counts
    if table is not None and table.shape[1:] == (3,):
        ends = lengths.take(table[:, 0], mode="clip")
        if (beyond := np.flatnonzero(table[:, 2] > ends)).size:
            row, *span = table[beyond[0]].tolist()
            raise OutOfBounds(f"region {span} leaves row {row}, of {ends[beyond[0]]} elements")
    if table is None and any(
        each.pooling.output_size and each.output_shape[1] > 1 for each in plans
    ):
        # Each row is divided by its own length, and not by that of the longest.
        table = np.column_stack([np.arange(len(lengths)), np.zeros_like(lengths), lengths])
    return table, counts


def _row_by_row(plan: Plan, regions: Array, lengths: Array | None) -> tuple[Array, Array | None]:
    """Puts the row in front, where each row of the batch has one region or a list of them."""
    is_one_each = regions.ndim == 2 and lengths is not None
    width, rows = 2 * len(plan.pooled), plan.fine_shape[0]
    if 0 in plan.pooled or not (is_one_each or regions.ndim == 3) or len(regions) != rows:
        return regions, None
    if regions.size and regions.shape[-1] != width:
        return regions, None
    if lengths is None or is_one_each:
        counts = np.full(rows, 1 if is_one_each else regions.shape[1])
        listed = regions
    else:
        counts, listed = lengths, regions[_is_filled(lengths, regions.shape[1])]
    owners = np.repeat(np.arange(rows), counts)
    table = np.insert(listed.reshape(-1, width).astype(np.result_type(listed, "i4")), 0, owners, 1)
    return table, None if is_one_each else counts


def row_of(job: PreparedJob, found: JobInput) -> Row | None:
    """Its place in a stack, with what its header and its file say of its rows."""
    row, out, key = job.arguments.row, job.arguments.out, job.arguments.keys.id_key
    if row is None:
        if key:
            raise ParameterMismatch("id_key goes with stack or concat")
        return None
    is_table = out is not None and formats.is_table(out)
    count, kind = rows_of(job.siblings or job.plans, job.regions, concat=row.concat, flat=is_table)
    row = replace(row, shape=kind.shape, dtype=kind.dtype, count=count, ids=b"")
    if not key:
        return row
    (ids, lengths), parts = found.load("id_key", key), job.regions_by_row if row.concat else None
    if parts is not None and ids.ndim == 2:  # Each region has its own.
        own = np.full(len(ids), ids.shape[1]) if lengths is None else lengths
        if not np.array_equal(own, parts):
            raise ParameterMismatch(
                f"ids of shape {ids.shape} do not fit the regions of an input of shape "
                f"{job.source.shape}; give each row one id, or one for each of its regions"
            )
        ids, parts = ids[_is_filled(own, ids.shape[1])], None
    elif parts is None and not ids.ndim and row.concat and job.regions is not None:
        parts = np.array([count])
    return replace(row, ids=packed(ids, count, job.source.shape, parts))
