"""Cuts a job in the producer, and feeds its tiles to the queue as a batch of their own."""

import math
import secrets
from contextlib import suppress

from msgspec.structs import replace

from poolq.collect.collector import Tracker
from poolq.collect.delivery import assembly_for
from poolq.submit.packer import Recorder
from poolq.submit.packing import Packer
from poolq.submit.payload import Cargo, spec_of, with_inputs
from poolq.submit.routes import Route
from poolq.submit.session import Session
from poolq_shared.arrays import boxes
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import PoolqError, RequestBusy, error_for
from poolq_shared.jobs.prepare import Checked
from poolq_shared.ledger.connection import outages_until
from poolq_shared.outputs import records as outputs
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.tiling.blueprint import Blueprint
from poolq_shared.tiling.tiles import Supply, Tile, tile_span
from poolq_shared.wire.messages import JobSpec, Target, Tiling, tensor_of


class Feeder:
    """It holds one tile at a time. When Redis has no room, it collects the finished ones."""

    def __init__(
        self,
        session: Session,
        job: Checked,
        config: ModelConfig,
        route: Route,
        target: Target | None,
        blueprint: Blueprint,
        *,
        gate: str,
        parent: str,
    ) -> None:
        self._job = job
        self._config = config
        self._route = route
        self._assembly = assembly = assembly_for(blueprint, target)
        self.tracker = Tracker(session.server, secrets.token_hex(8), owner=True, assembly=assembly)
        if isinstance(assembly, DiskAssembly):
            blueprint = assembly.blueprint
            _take_over(assembly, self.tracker)
        self.tiling = Tiling(blueprint, self.tracker.batch, gate, fed=True)
        self._recorder = Recorder(
            session, self.tracker, Packer(0, 0, most=1), config, lambda _: gate, parent=parent
        )
        self._checked = 0

    def feed(self, *, block: bool) -> None:
        """Records every tile. A level of a pyramid has to wait for the one before it."""
        try:
            while (pending := self._assembly.pending()) and not self._feed_step(pending, block):
                pass
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        with suppress(PoolqError), outages_until(0):
            self.tracker.discard()

    def _feed_step(self, pending: list[Tile], block: bool) -> bool:
        """Returns whether that was the last."""
        assembly, tracker, number = self._assembly, self.tracker, pending[0].step
        supply = self._job.supply
        if isinstance(assembly, DiskAssembly) and number:
            supply = assembly.supply(number)
        elif self._job.order.levels:
            for tile in pending:
                assembly.put(tile, [supply.read(tile.box)])
            return False
        rest = assembly.steps[number:]
        if all(step.is_one_tile for step in rest):
            pending, rest = [replace(pending[0], deeper=len(rest) - 1)], rest[:1]
        if len(rest) > 1 and not block:
            raise RequestBusy("each level must wait for the one before it; submit with block=True")
        self._recorder.later = assembly.left(number) if len(rest) > 1 else len(pending)
        for tile in pending:
            self._recorder.later -= 1
            self._recorder.append(self._cargo(tile, supply), block=block)
            tracker.refresh()
            self._raise_failure()
        while len(rest) > 1 and self._checked < tracker.size:
            tracker.wait(lambda: len(tracker.arrivals) > self._checked, math.inf, "the tiles")
            self._raise_failure()
        return len(rest) == 1

    def _cargo(self, tile: Tile, supply: Supply) -> Cargo:
        steps, job = self._assembly.steps[tile.step : tile.step + tile.deeper + 1], self._job
        plan, shape, _ = steps[0]
        span, by_path = tile_span(plan, tile), self._route.reads and not tile.step
        spec = (
            spec_of(self._recorder.total, job.order, None)
            if by_path
            else JobSpec(self._recorder.total)
        )
        spec.tile, spec.whole = tile, shape
        if by_path:
            spec.x, spec.stamp = tensor_of(shape, plan.problem.dtype), job.stamp
        inputs = supply.extras(span) if by_path else supply.inputs(plan, span)
        # A partial result has three arrays of 64 bits at most.
        each = 24 if tile.piece else sum(dtype.itemsize for dtype in plan.output_dtypes)
        size = math.prod(boxes.shape_of(tile.box)) * each
        size += sum(step.plan.output_bytes for step in steps[1:])
        return with_inputs(spec, job.pooling, self._config, inputs, size)

    def _raise_failure(self) -> None:
        tracker = self.tracker
        for index in tracker.arrivals[self._checked :]:
            self._checked += 1
            if (result := tracker.records[index][0]).status:
                raise error_for(result.status, result.message)
        if tracker.delivery.error is not None:
            raise tracker.delivery.error


def _take_over(assembly: DiskAssembly, tiles: Tracker) -> None:
    """Keeps what the tiles of a killed run left in Redis, and frees the room of the rest."""
    note = assembly.folder / "batch"
    with suppress(OSError, UnicodeDecodeError):
        earlier = Tracker(tiles.server, note.read_text(), assembly=assembly)
        earlier.collect_finished()
        earlier.discard()
    with outputs.writing(note):
        note.write_text(tiles.batch)
