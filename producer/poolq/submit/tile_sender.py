"""Cuts a job in the producer, and sends its tiles through the queue as a batch of their own."""

import math
import secrets
from contextlib import suppress

from msgspec.structs import replace

from poolq.collect.collector import Collector, assembly_for
from poolq.submit import payload
from poolq.submit.packer import PackCounter, Packer
from poolq.submit.session import Session
from poolq_shared.arrays import boxes
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import PoolqError, RequestBusy, error_for
from poolq_shared.jobs.prepare import PreparedJob
from poolq_shared.jobs.run_tile import run_rounds
from poolq_shared.ledger.connection import outages_until
from poolq_shared.outputs import records
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.pooling.plan import Plan
from poolq_shared.profile import Stage
from poolq_shared.storage import outputs_of, store_of
from poolq_shared.tiling.tiles import Tile, TileSource, tile_span
from poolq_shared.wire.messages import JobSpec


class TileSender:
    """It holds one tile at a time. When Redis has no room, it collects the finished ones."""

    def __init__(
        self, session: Session, job: PreparedJob, owner: str, parent: str, *, block: bool
    ) -> None:
        self._job, self._block, self.blueprint = job, block, job.blueprint()
        self._assembly = assembly = assembly_for(self.blueprint, job.target)
        self.collector = Collector(
            session.server, secrets.token_hex(8), owner=True, assembly=assembly
        )
        if isinstance(assembly, DiskAssembly):
            self.blueprint = assembly.blueprint
            _take_over(assembly, self.collector)
        self._packer = Packer(
            session, self.collector, PackCounter(most=1), job.config, owner, parent=parent
        )
        self._checked, self._is_last = 0, False

    def send(self) -> None:
        """Records every tile. A level of a pyramid has to wait for the one before it."""
        source, collector = self._job.tile_source().opened, self.collector
        while run_rounds(self._assembly, source, _copy, self._send_round) is None:
            if self._is_last:
                break
            while self._checked < collector.size:
                collector.wait(
                    lambda: len(collector.arrivals) > self._checked, math.inf, "the tiles"
                )
                self._raise_failure()
        self._job.check_unchanged()

    def abandon(self) -> None:
        with suppress(PoolqError), outages_until(0):
            self.collector.discard()

    def _send_round(self, tiles: list[Tile]) -> bool:
        assembly, step = self._assembly, tiles[0].step
        if self._job.arguments.levels and not step:  # A copy needs no worker.
            return False
        source = assembly.level_before(step) if step else self._job.tile_source()
        rest = assembly.steps[step:]
        if all(each.is_one_tile for each in rest):
            tiles, rest = [replace(tiles[0], deeper=len(rest) - 1)], rest[:1]
        self._is_last = len(rest) == 1
        if not self._is_last and not self._block:
            raise RequestBusy("each level must wait for the one before it; submit with block=True")
        self._packer.later = len(tiles) if self._is_last else assembly.left(step)
        for tile in tiles:
            self._packer.later -= 1
            self._send_tile(tile, source)
            self.collector.refresh()
            self._raise_failure()
        return True

    def _send_tile(self, tile: Tile, source: TileSource) -> None:
        job, index = self._job, self._packer.total
        (plan, shape, _), *deeper = self._assembly.steps[tile.step : tile.step + tile.deeper + 1]
        span, by_path = tile_span(plan, tile), job.reads and not tile.step
        spec = payload.spec_of(index, job.arguments, None) if by_path else JobSpec(index)
        spec.tile, spec.full_shape = tile, shape
        arrays = payload.attach(
            spec, job, source.extras(span) if by_path else source.inputs(plan, span)
        )
        # A partial result has three arrays of 64 bits at most.
        each = 24 if tile.piece else sum(dtype.itemsize for dtype in plan.output_dtypes)
        size = math.prod(boxes.shape_of(tile.box)) * each
        size += sum(step.plan.output_bytes for step in deeper)
        self._packer.append(spec, job.pooling, job.config, arrays, size, block=self._block)

    def _raise_failure(self) -> None:
        collector = self.collector
        for index in collector.arrivals[self._checked :]:
            self._checked += 1
            if (result := collector.records[index][0]).status:
                raise error_for(result.status, result.message)
        if collector.tile_error is not None:
            raise collector.tile_error


def _copy(plan: Plan, tile: Tile, source: TileSource) -> tuple[list[Array], list[Stage]]:
    return [source.read(tile.box)], []


def _take_over(assembly: DiskAssembly, tiles: Collector) -> None:
    """Keeps what the tiles of a killed run left in Redis, and frees the room of the rest."""
    note = assembly.work.folder / "batch"
    with suppress(OSError, UnicodeDecodeError):
        if batch := store_of(note).read(note):
            earlier = Collector(tiles.server, bytes(batch).decode(), assembly=assembly)
            earlier.collect_finished()
            earlier.discard()
    with records.writing(note):
        outputs_of(note).write(note, tiles.batch.encode())
