"""Writes the files of a batch whose outputs have come through Redis."""

from collections.abc import Sequence

from poolq.collect.outcome_reader import OutcomeReader
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import GeneralError, InferCancelled, PoolqError
from poolq_shared.ledger import batches
from poolq_shared.outputs import records
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.outputs.row_list import RowList
from poolq_shared.outputs.rows import RowStore
from poolq_shared.outputs.stack import Stack
from poolq_shared.wire.messages import Result

# A job's arrays, none if its file is written; its complete tiles; or why neither can be had.
Fetched = list[Array] | DiskAssembly | PoolqError


def write_outputs(results: Sequence[Result], fetched: Sequence[Fetched]) -> dict[int, PoolqError]:
    """Writes the outputs that go to files or into a stack. Returns the errors, by job."""
    errors: dict[int, PoolqError] = {}
    files = [
        (result.index, result.target, arrays)
        for result, arrays in zip(results, fetched, strict=True)
        if result.target and result.target.path and isinstance(arrays, list) and arrays
    ]
    if files and not files[0][1].row:
        drafts = {}
        for index, target, arrays in files:
            try:
                drafts[index] = records.write_draft(target, arrays), target
            except PoolqError as error:
                errors[index] = error
        errors |= records.publish_all(drafts)
    elif files:
        try:
            RowStore(files[0][1].file).save([(target, arrays) for _, target, arrays in files])
        except PoolqError as error:
            errors = {index: error for index, _, _ in files}
    return errors


def write_stack(reader: OutcomeReader, listed: RowList) -> None:
    """Writes the rows of a finished batch's OK jobs, unless some handle has done so."""
    server, batch, indices = reader.server, reader.batch, range(reader.size)
    if not listed or batches.noted(server, batch, "stacked"):
        return
    if len(listed) < len(indices) and reader.has_cancelled():
        raise InferCancelled("the stack was cancelled; run it again to pool the missing rows")
    if not reader.is_owner and batches.noted(server, batch, "growing"):
        raise GeneralError("the stack's producer has not submitted all its inputs")
    first = next(filter(None, (reader.records[index][0].target for index in indices)))
    batches.note(server, batch, "stacked", Stack.of(first).finish(first, listed, reader.size))
