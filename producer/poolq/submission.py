"""Feeds one batch to the ledger, packing small jobs into requests."""

import hashlib
import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial

import numpy as np

from poolq.audience import Audience
from poolq.cargo import Cargo, load, refused
from poolq.intake import Order
from poolq.packing import Packer
from poolq.session import Session
from poolq.tracker import Tracker
from poolq_shared.config import ModelConfig, config_to_dict
from poolq_shared.errors import OutOfBounds, PoolqError
from poolq_shared.ledger.recording import Draft
from poolq_shared.ledger.server import outages_until
from poolq_shared.ledger.stores import CHUNK, Field, to_fields
from poolq_shared.limits import MAX_BATCH_JOBS
from poolq_shared.messages import (
    FORMAT,
    JobSpec,
    Request,
    Result,
    encode,
    failure,
)
from poolq_shared.pooling import Pooling, pooling_to_dict

# What Redis spends on a job besides its tensors.
_JOB_OVERHEAD = 256


class Submission:
    """The jobs added to it are all recorded once `finish` returns."""

    def __init__(
        self,
        session: Session,
        config: ModelConfig,
        *,
        expected: int = 0,
        single: bool = False,
        endless: bool = False,
    ) -> None:
        """`expected` is the number of jobs, if it is known. `single` marks one from `submit`."""
        self.tracker = Tracker(session.server, secrets.token_hex(8), owner=True)
        self._session = session
        self._config = config
        self._gate = _client_gate(session.id, config) if single else self.tracker.batch
        self._audience = Audience(session.server, config)
        self._packer = Packer(config, expected, 1 if single else self._audience.slots)
        self._writes_files = False
        self._last: tuple[object, Cargo] | None = None
        self._most_jobs = math.inf if endless else MAX_BATCH_JOBS
        self._start_pack()

    @property
    def slots(self) -> int:
        return self._audience.slots

    def _start_pack(self) -> None:
        self._pooling: Pooling | None = None
        self._specs: list[JobSpec] = []
        self._fields: list[Field] = []
        self._refused: list[Result] = []
        self._room = 0
        self._segments: dict[int, str] = {}
        self._packer.reset()

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Finishes the batch. If that fails, the caller gets no handle, so its jobs are dropped."""
        try:
            yield
            self.finish()
        except BaseException:
            with suppress(PoolqError), outages_until(0):
                self.tracker.discard()
            raise

    def add(self, order: Order) -> None:
        """Adds a job. A bad input becomes that job's outcome."""
        x, index = order.x, self._packer.total
        plain = type(x) is np.ndarray and order.mask is order.indices is order.out is None
        kind = (x.shape, x.dtype, order.pooling) if plain else None
        if kind and self._last and kind == self._last[0]:
            # Most jobs differ from the one before only in their values, and need no checking.
            cargo = self._last[1]
            cargo.spec, cargo.arrays = JobSpec(index, cargo.spec.x), [x]
            self._append(cargo, block=True)
            return
        try:
            cargo = load(index, order, self._config, self._audience)
        except PoolqError as error:
            self.add_refused(order, error)
            return
        as_given = plain and cargo.arrays[0] is x and self._config.precision == "exact"
        self._last = (kind, cargo) if as_given and cargo.input_bytes <= CHUNK else None
        self._append(cargo, block=True)

    def add_or_raise(self, order: Order, *, block: bool) -> None:
        self._append(load(self._packer.total, order, self._config, self._audience), block=block)

    def add_refused(self, order: Order, error: PoolqError) -> None:
        self._append(refused(self._packer.total, order), block=True, error=error)

    def finish(self) -> None:
        if self._specs or not self._packer.total:
            self._flush(block=True)

    def _append(self, cargo: Cargo, *, block: bool, error: PoolqError | None = None) -> None:
        spec = cargo.spec
        if cargo.pooling is not self._pooling and cargo.pooling != self._pooling:
            if self._specs:
                self._flush(block=True)
            self._pooling = cargo.pooling
        if error is not None:
            self._refused.append(failure(spec.index, error))
        is_large = cargo.input_bytes > CHUNK and not spec.stamp
        if is_large and (segment := self._session.segment(cargo.segment_bytes, block=block)):
            self._segments[spec.index] = segment
            cargo.move_to(segment)
        self._specs.append(spec)
        self._fields += to_fields(spec.index, cargo.arrays)
        self._room += cargo.room + _JOB_OVERHEAD
        if spec.target is not None and not spec.target.by_worker:
            self._writes_files = True
        if self._packer.add(cargo.input_bytes, cargo.output_bytes):
            self._flush(block=block)

    def _flush(self, *, block: bool) -> None:
        tracker, total, count = self.tracker, self._packer.total, len(self._specs)
        if total > self._most_jobs:
            raise too_many_jobs()
        pooling = pooling_to_dict(self._pooling) if self._pooling else {}
        description = encode(Request(FORMAT, pooling, config_to_dict(self._config), self._specs))
        draft = Draft(
            batch=tracker.batch,
            first=total - count,
            count=count,
            gate=self._gate,
            config=self._config,
            description=description,
            fields=self._fields,
            refused=self._refused,
            room=self._room + len(description),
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


@lru_cache(maxsize=256)
def _client_gate(client: str, config: ModelConfig) -> str:
    digest = hashlib.blake2b(encode(config_to_dict(config)), digest_size=8).hexdigest()
    return f"{client}:{digest}"
