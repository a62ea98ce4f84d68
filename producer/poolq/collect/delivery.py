"""Turns collected tensors into outcomes, writing those that go to a file."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from poolq.outcome import Outcome
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import GeneralError, InferCancelled, NotAllocated, PoolqError
from poolq_shared.ledger import batches
from poolq_shared.ledger.batches import Entry
from poolq_shared.ledger.connection import Server
from poolq_shared.outputs import records as outputs
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.outputs.rows import RowStore
from poolq_shared.outputs.stack import Stack
from poolq_shared.profile import Profile, profile_of
from poolq_shared.status import StatusCode
from poolq_shared.tiling.assembly import Assembly, MemoryAssembly
from poolq_shared.tiling.blueprint import Blueprint
from poolq_shared.wire.messages import Result, Target

# A job's arrays, none if its file is written; its complete tiles; or why neither can be had.
Fetched = list[Array] | DiskAssembly | PoolqError

_NOTHING_RAN = profile_of()
_KEPT = "{}; Redis keeps the output, and retry_failed() writes it"


def assembly_for(blueprint: Blueprint, target: Target | None) -> DiskAssembly | MemoryAssembly:
    if target is None or target.row is not None:
        return MemoryAssembly(blueprint.steps()[0])
    return DiskAssembly.begin(target, blueprint)


def tiles_gone() -> NotAllocated:
    return NotAllocated(
        "the job's tiles are gone from Redis: another handle collected them, or they expired; "
        "submit the job again"
    )


def outcome_of(result: Result, entry: Entry, profiles: Sequence[Profile] = ()) -> Outcome:
    """As the ledger has it, with no output."""
    return Outcome(
        result.index,
        result.status,
        result.message,
        None,
        None,
        entry.attempts,
        entry.worker,
        entry.device,
        entry.request,
        entry.started,
        entry.finished,
        profiles[result.profile] if profiles and result.profile is not None else _NOTHING_RAN,
    )


class Delivery:
    """Serves one batch. If its jobs are tiles, they go into `assembly`."""

    def __init__(self, assembly: Assembly | None = None) -> None:
        self._assembly = assembly
        self.error: PoolqError | None = None  # The first that kept a tile out of the assembly.

    def goes_to_disk(self, result: Result) -> bool:
        return result.target is not None or isinstance(self._assembly, DiskAssembly)

    def deliver(
        self, entry: Entry, results: Sequence[Result], fetched: Sequence[Fetched]
    ) -> Iterator[tuple[Result, Outcome]]:
        profiles = [profile_of(*stages) for stages in entry.report.profiles]
        unsaved = _save_rows(results, fetched)
        for result, arrays in zip(results, fetched, strict=True):
            status, message, output, indices = result.status, result.message, None, None
            try:
                if isinstance(arrays, PoolqError):
                    message = arrays.message
                    status = arrays.status if result.target else status  # Its file is missing.
                elif unsaved and result.target:
                    raise unsaved
                else:
                    output, indices = self._place(result, arrays)
            except PoolqError as error:
                status, message = error.status, _KEPT.format(error.message)
                self.error = self.error or error
            outcome = outcome_of(result, entry, profiles)
            if output is not None or message != result.message:
                outcome = replace(
                    outcome, status=status, message=message, output=output, indices=indices
                )
            yield result, outcome

    def completed(self) -> Fetched:
        """What the tiles add up to, once they have all been delivered."""
        assembly = self._assembly
        assert isinstance(assembly, MemoryAssembly | DiskAssembly)
        if assembly.pending(1):
            return self.error or tiles_gone()
        return assembly.arrays if isinstance(assembly, MemoryAssembly) else assembly

    def _place(self, result: Result, arrays: list[Array] | DiskAssembly) -> tuple[Any, Any]:
        target = result.target
        if isinstance(arrays, DiskAssembly):
            arrays.publish()
        elif result.tile is not None and self._assembly is not None:
            self._assembly.put(result.tile, arrays)
            return result.tile, None
        elif target is None:
            output, indices, *_ = *arrays, None, None
            return output, indices
        elif arrays and target.row is None:
            outputs.write(target, arrays)
        return target and target.file, None


def finish_stack(server: Server, batch: str, results: Sequence[Result], *, owner: bool) -> None:
    """Writes the rows of a finished batch's OK jobs, unless some handle has done so."""
    if batches.noted(server, batch, "stacked"):
        return
    if any(result.status == StatusCode.INFER_CANCELLED for result in results):
        raise InferCancelled("the stack was cancelled; run it again to pool the missing rows")
    if not owner and batches.noted(server, batch, "growing"):
        raise GeneralError("the stack's producer has not submitted all its inputs")
    rows = [result.target for result in results if result.target and result.target.row]
    batches.note(server, batch, "stacked", Stack.of(rows[0]).finish(rows))


def _save_rows(results: Sequence[Result], fetched: Sequence[Fetched]) -> PoolqError | None:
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
