"""`Tracker`: collects one batch's outputs as its outcomes come."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from poolq.collect.delivery import (
    Delivery,
    Fetched,
    assembly_for,
    finish_stack,
    outcome_of,
    tiles_gone,
)
from poolq.collect.outcome_reader import Feed
from poolq.outcome import Outcome
from poolq_shared.errors import NotFound, PoolqError
from poolq_shared.ledger import batches, stores
from poolq_shared.ledger.batches import Entry
from poolq_shared.ledger.connection import Server
from poolq_shared.ledger.tiles import all_kept
from poolq_shared.outputs import records as outputs
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.status import StatusCode
from poolq_shared.tiling.assembly import Assembly
from poolq_shared.wire.messages import Result, Target, Tiling


class Tracker(Feed):
    """Thread-safe. The one that submitted the batch writes output files as their jobs finish."""

    def __init__(
        self,
        server: Server,
        batch: str,
        *,
        size: int = 0,
        owner: bool = False,
        assembly: Assembly | None = None,
    ) -> None:
        """`assembly` is where the outputs go, if the batch's jobs are tiles."""
        super().__init__(server, batch, size=size, owner=owner)
        self.on_collected: dict[int, Callable[[Outcome], None]] = {}
        self.delivery = Delivery(assembly)
        self.tiles: dict[int, Tracker] = {}  # For each unfinished job that was cut here.
        self.is_stack = self._stack_written = False
        self._taken = 0
        self._collected: dict[int, Outcome] = {}

    @property
    def settled(self) -> bool:
        """Whether Redis keeps no output of the batch, and will get none."""
        return len(self._collected) + self._taken >= self.size

    def wait(self, ready: Callable[[], bool], deadline: float, name: str) -> bool:
        """No row is ready before its stack is written."""
        return super().wait(
            lambda: ready() and (not self.is_stack or self._finish_stack()), deadline, name
        )

    def status(self, index: int) -> StatusCode:
        """The status of a finished job, which is an error if its file could not be written."""
        return (self._collected.get(index) or self.records[index][0]).status

    def outcome(self, index: int, *, with_neighbours: bool = False) -> Outcome:
        """A finished job's outcome. Its neighbours are the jobs that were recorded with it."""
        if index not in self._collected:
            result, entry = self.records[index]
            self._collect(entry, entry.report.results if with_neighbours else [result])
        return self._collected[index]

    def glance(self, index: int) -> Outcome:
        """A finished job's outcome, without taking an array from whoever is to collect it."""
        return self._collected.get(index) or outcome_of(*self.records[index])

    def write_files(self, indices: Iterable[int], *, again: bool = False) -> None:
        """Writes the files of those of these jobs that are finished. `again` retries failures."""
        with self._lock:
            for index in indices:
                if index in self.records and self.records[index][0].target is not None:
                    if again and self.status(index) != self.records[index][0].status:
                        del self._collected[index]
                        self._stack_written = False
                    if index in self._collected:
                        continue
                    neighbours = self.records[index][1].report.results
                    all_files = not any(each.tensors and not each.target for each in neighbours)
                    self.outcome(index, with_neighbours=all_files)
            if self.is_stack:
                self._finish_stack()

    def oldest(self) -> int:
        """The finished job that came first, of those not taken."""
        with self._lock:
            return next(iter(self.records))

    def take(self, index: int) -> Outcome:
        """A finished job's outcome, of which neither this tracker nor Redis keeps anything."""
        with self._lock:
            outcome = self.outcome(index, with_neighbours=True)
            _, entry = self.records.pop(index)
            del self._collected[index]
            self.arrivals.clear()
            self._taken += 1
        if outcome.status:
            batches.release(self.server, entry.inputs, [index])
        return outcome

    def collect_finished(self) -> bool:
        """Takes every finished output out of Redis. Returns whether there was one."""
        before = len(self._collected)
        while self.refresh():
            pass
        with self._lock:
            for index in self.records.keys() - self._collected.keys():
                self.outcome(index, with_neighbours=True)
        return len(self._collected) > before

    def discard(self) -> None:
        super().discard()
        while self.tiles:
            self.tiles.popitem()[1].discard()

    def _note(self, entry: Entry) -> None:
        results = entry.report.results
        self.is_stack |= any(result.target and result.target.row for result in results)
        if self._owner and any(map(self.delivery.goes_to_disk, results)):
            self._collect(entry, results)
        super()._note(entry)

    def _while_waiting(self) -> None:
        for tiles in list(self.tiles.values()):
            tiles.refresh()  # What is on disk survives a kill of this process.

    def _collect(self, entry: Entry, results: Iterable[Result]) -> None:
        """Outputs are freed only once they are safe here, so an interruption loses none."""
        with self._lock:
            results = [result for result in results if result.index not in self._collected]
            wanted = [(result.index, result.tensors) for result in results]
            fetched: list[Fetched] = [*stores.read_jobs(self.server, entry.outputs, wanted)]
            for position, result in enumerate(results):
                if result.tiling is not None:
                    fetched[position] = self._gather(result, result.tiling)
                    continue
                gone = result.target is not None and isinstance(fetched[position], PoolqError)
                if gone and batches.was_written(self.server, self.batch, result.index):
                    fetched[position] = []
            safe = []
            for result, outcome in self.delivery.deliver(entry, results, fetched):
                self._collected[result.index] = outcome
                if outcome.output is not None and result.tensors:
                    safe.append(result.index)
            if safe:
                to_files = self.batch if any(result.target for result in results) else ""
                batches.release(self.server, entry.outputs, safe, written_for=to_files)
            for result in results if self.on_collected else ():
                if notify := self.on_collected.pop(result.index, None):
                    notify(self._collected[result.index])

    def _gather(self, result: Result, tiling: Tiling) -> Fetched:
        """Collects the tiles of a job that its producer has cut."""
        tiles, target = self.tiles.pop(result.index, None), result.target
        on_disk = target if target and not target.row else None
        try:
            gathered = self._assemble(tiles, tiling, on_disk)
        except PoolqError as error:
            gathered = error
        if isinstance(gathered, PoolqError) and on_disk and outputs.is_current(on_disk):
            return []  # Another handle has finished it.
        if isinstance(gathered, NotFound) and tiles is not None:
            tiles.discard()
        return gathered

    def _assemble(self, tiles: "Tracker | None", tiling: Tiling, on_disk: Target | None) -> Fetched:
        assembly = DiskAssembly.find(on_disk) if on_disk else None
        # If its owner has some tiles in memory, taking the rest would spoil both their copies.
        if not (tiles or assembly or all_kept(self.server, tiling.batch)):
            return tiles_gone()
        tiles = tiles or Tracker(
            self.server, tiling.batch, assembly=assembly or assembly_for(tiling.blueprint, None)
        )
        tiles.collect_finished()
        return tiles.delivery.completed()

    def _finish_stack(self) -> bool:
        """Writes the stack once every job has an outcome. Returns whether they all have."""
        with self._lock:
            if len(self.records) < self.size:
                return False
            if not self._stack_written:
                self.collect_finished()
                results = [self.records[index][0] for index in sorted(self.records)]
                try:
                    finish_stack(self.server, self.batch, results, owner=self._owner)
                except PoolqError as error:
                    failure = {"status": error.status, "message": error.message, "output": None}
                    done = {i: each for i, each in self._collected.items() if not each.status}
                    self._collected |= {i: replace(each, **failure) for i, each in done.items()}
                self._stack_written = True
            return True
