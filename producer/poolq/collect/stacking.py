"""Saves the rows of a stack as they are collected, and writes its matrix at the end."""

from collections.abc import Sequence

from poolq_shared.errors import GeneralError, InferCancelled, PoolqError
from poolq_shared.ledger import batches
from poolq_shared.ledger.connection import Server
from poolq_shared.outputs.rows import RowStore
from poolq_shared.outputs.stack import Stack
from poolq_shared.status import StatusCode
from poolq_shared.wire.messages import Result


def finish_stack(server: Server, batch: str, results: Sequence[Result], *, owner: bool) -> None:
    """Writes the rows of a finished batch's OK jobs, unless some handle has done so."""
    if batches.noted(server, batch, "stacked"):
        return
    if any(result.status == StatusCode.INFER_CANCELLED for result in results):
        raise InferCancelled("the stack was cancelled; run it again to pool the missing rows")
    if not owner and batches.noted(server, batch, "growing"):
        raise GeneralError("the stack's producer has not submitted all its inputs")
    rows = [result.target for result in results if result.target and result.target.row]
    batches.note(server, batch, "stacked", Stack.of(rows[0]).finish(rows, len(results) - len(rows)))


def save_rows(results: Sequence[Result], fetched: Sequence[object]) -> PoolqError | None:
    """Rows that came together are saved together."""
    rows = [
        (result.target, arrays[0])
        for result, arrays in zip(results, fetched, strict=True)
        if result.target and result.target.row and isinstance(arrays, list) and arrays
    ]
    try:
        if rows:
            RowStore(rows[0][0].file).save(rows)
    except PoolqError as error:
        return error
    return None
