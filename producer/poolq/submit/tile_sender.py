"""Cuts a job in the producer, and sends its tiles through the queue as a batch of their own."""

import math
import secrets
from collections.abc import Sequence
from contextlib import suppress

from poolq.collect.collector import Collector, assembly_for
from poolq.submit import payload
from poolq.submit.packer import PackCounter, Packer
from poolq.submit.session import Session
from poolq_shared.arrays import boxes
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import PoolqError, RequestBusy, error_for
from poolq_shared.jobs.prepared import PreparedJob
from poolq_shared.jobs.run_tile import run_tile
from poolq_shared.ledger.connection import outages_until
from poolq_shared.outputs import records
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.pooling.plan import Plan
from poolq_shared.pooling.pooling import pooling_to_dict
from poolq_shared.profile import Stage
from poolq_shared.storage import outputs_of, store_of
from poolq_shared.tiling.blueprint import Blueprint
from poolq_shared.tiling.levels import shares, with_halo
from poolq_shared.tiling.siblings import reading_once
from poolq_shared.tiling.tiles import Tile, TileSource, tile_span
from poolq_shared.wire.messages import JobSpec


class TileSender:
    """It holds one tile at a time. When Redis has no room, it collects the finished ones."""

    def __init__(
        self, session: Session, job: PreparedJob, owner: str, parent: str, *, block: bool
    ) -> None:
        blueprint = job.blueprint()
        self._job, self._block = job, block
        self._assembly = assembly = assembly_for(blueprint, job.target)
        # An output on a disk has its own blueprint.
        self.blueprint = (
            Blueprint([]) if isinstance(assembly, DiskAssembly) else blueprint
        ).encode()
        self.collector = Collector(
            session.server, secrets.token_hex(8), owner=True, assembly=assembly
        )
        if isinstance(assembly, DiskAssembly):
            _take_over(assembly, self.collector)
        self._packer = Packer(
            session, self.collector, PackCounter(most=1), job.config, owner, parent=parent
        )
        self._checked = 0
        self._open = reading_once(job.tile_source()).opened if job.siblings else job.open

    def send(self) -> None:
        """Records every tile. A round of a pyramid has to wait for the one before it."""
        assembly, collector = self._assembly, self.collector
        while tiles := assembly.pending():
            self._packer.later = assembly.left()
            is_last = self._packer.later == len(tiles)
            if not is_last and not self._block:
                raise RequestBusy(
                    "each round must wait for the one before it; submit with block=True"
                )
            for tile in tiles:
                self._packer.later -= 1
                run_tile(
                    assembly.plans_of(tile),
                    tile,
                    self._open,
                    self._send_tile,
                    assembly,
                    in_blocks=False,
                )
                collector.refresh()
                self._raise_failure()
            if is_last:
                break
            while self._checked < collector.size:
                collector.wait(
                    lambda: len(collector.records.arrivals) > self._checked, math.inf, "the tiles"
                )
                self._raise_failure()
        self._job.check_unchanged()

    def abandon(self) -> None:
        with suppress(PoolqError), outages_until(0):
            self.collector.discard()

    def _send_tile(
        self, plans: Sequence[Plan], tile: Tile, source: TileSource
    ) -> tuple[list[Array], list[Stage]]:
        job, index, first = self._job, self._packer.total, plans[0]
        span = tile_span(first, with_halo(plans, tile))
        spec = payload.spec_of(index, job.arguments, None) if job.reads else JobSpec(index)
        spec.tile, spec.full_shape = tile, source.shape
        spec.deeper = tuple(pooling_to_dict(each.pooling) for each in plans[1:])
        arrays = payload.attach(
            spec, job, source.extras(span) if job.reads else source.inputs(first, span)
        )
        # A partial result has three arrays of 64 bits at most.
        size = sum(
            math.prod(boxes.shape_of(box))
            * (24 if tile.piece else sum(t.itemsize for t in plan.output_dtypes))
            for plan, box in zip(plans, shares(plans, tile.box), strict=True)
        )
        self._packer.append(spec, first.pooling, job.config, arrays, size, block=self._block)
        return [], []

    def _raise_failure(self) -> None:
        collector = self.collector
        for index in collector.records.arrivals[self._checked :]:
            self._checked += 1
            if (result := collector.records[index][0]).status:
                raise error_for(result.status, result.message)
        if collector.tile_error is not None:
            raise collector.tile_error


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
