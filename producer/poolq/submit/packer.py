"""Feeds one batch to the ledger, packing small jobs into requests."""

import math
from collections.abc import Callable
from functools import partial

from poolq.collect.collector import Tracker
from poolq.submit.packing import Packer
from poolq.submit.payload import Cargo
from poolq.submit.session import Session
from poolq_shared.config.model_config import ModelConfig, config_to_dict
from poolq_shared.errors import OutOfBounds
from poolq_shared.ledger.recording import Draft
from poolq_shared.ledger.stores import CHUNK, Field, to_fields
from poolq_shared.limits import MAX_BATCH_JOBS
from poolq_shared.pooling.pooling import Pooling, pooling_to_dict
from poolq_shared.wire.messages import FORMAT, JobSpec, Request, Result, encode

# What Redis spends on a job besides its tensors.
_JOB_OVERHEAD = 256


class Recorder:
    """The jobs appended to it are all recorded once `flush` returns."""

    def __init__(
        self,
        session: Session,
        tracker: Tracker,
        packer: Packer,
        config: ModelConfig,
        gate_of: Callable[[ModelConfig], str],
        *,
        growing: bool = False,
        endless: bool = False,
        parent: str = "",
    ) -> None:
        """`parent` is the request of the job that its jobs are the tiles of."""
        self.tracker = tracker
        self._session = session
        self._packer = packer
        self._config = config
        self._gate_of = gate_of
        self._growing = growing
        self._most_jobs = math.inf if endless else MAX_BATCH_JOBS
        self._parent = parent
        self.later = 0  # How many tiles will follow those that are appended.
        self._writes_files = False
        self._start_pack()

    def _start_pack(self) -> None:
        self._pooling: Pooling | None = None
        self._specs: list[JobSpec] = []
        self._fields: list[Field] = []
        self._settled: list[Result] = []
        self._room = 0
        self._segments: dict[int, str] = {}
        self._packer.reset()

    @property
    def total(self) -> int:
        return self._packer.total

    def append(self, cargo: Cargo, *, block: bool = True, settled: Result | None = None) -> None:
        """`settled` is the outcome of a job that need not run, or cannot."""
        spec = cargo.spec
        if cargo.pooling is not self._pooling or cargo.config is not self._config:
            if (cargo.pooling, cargo.config) != (self._pooling, self._config):
                self.flush()
            self._pooling, self._config = cargo.pooling, cargo.config
        if settled is not None:
            self._settled.append(settled)
        is_large = cargo.input_bytes > CHUNK and not spec.stamp
        if is_large and (segment := self._session.segment(cargo.segment_bytes, block=block)):
            self._segments[spec.index] = segment
            cargo.move_to(segment)
        self._specs.append(spec)
        self._fields += to_fields(spec.index, cargo.arrays)
        self._room += cargo.room + _JOB_OVERHEAD
        if spec.target is not None and not spec.target.by_worker:
            self._writes_files = True
        is_full = self._packer.add(
            cargo.config, cargo.input_bytes, cargo.output_bytes, cargo.read_bytes
        )
        if is_full or spec.tiling is not None:
            self.record(block=block)

    def flush(self) -> None:
        if self._specs:
            self.record()

    def record(self, *, block: bool = True) -> None:
        """Records the open pack, even if it is empty."""
        tracker, total, count = self.tracker, self.total, len(self._specs)
        if total > self._most_jobs:
            raise too_many_jobs()
        pooling = pooling_to_dict(self._pooling) if self._pooling else {}
        description = encode(Request(FORMAT, pooling, config_to_dict(self._config), self._specs))
        draft = Draft(
            batch=tracker.batch,
            first=total - count,
            count=count,
            gate=self._gate_of(self._config),
            config=self._config,
            description=description,
            fields=self._fields,
            settled=self._settled,
            room=self._room + len(description),
            growing=self._growing,
            tiling=self._specs[0].tiling if count else None,
            parent=self._parent,
            later=self.later,
        )
        arena = self._session.arena
        try:
            self._session.record(draft, block=block)
        except BaseException:
            for segment in self._segments.values():
                assert arena is not None
                arena.remove(segment)
            raise
        for index, segment in self._segments.items():
            assert arena is not None
            arena.lend(segment, tracker.batch)
            tracker.on_collected[index] = partial(arena.take_back, segment)
        tracker.size = total
        self._session.follow(tracker, writes_files=self._writes_files)
        self._start_pack()
        if self._writes_files and total > count:
            tracker.refresh()


def too_many_jobs() -> OutOfBounds:
    return OutOfBounds(f"a batch may have {MAX_BATCH_JOBS:,} jobs at most; use client.stream")
