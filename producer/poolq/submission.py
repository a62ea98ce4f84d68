"""Feeds one batch to the ledger, packing small jobs into requests."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from poolq.intake import Checked, Order, check, path_of
from poolq.packing import Packer
from poolq.session import Session
from poolq.tracker import Tracker
from poolq_shared.config import ModelConfig, config_to_dict
from poolq_shared.errors import OutOfBounds, PoolqError
from poolq_shared.ledger import fleet
from poolq_shared.ledger.recording import Draft
from poolq_shared.ledger.server import outages_until
from poolq_shared.ledger.stores import Field, to_fields
from poolq_shared.limits import MAX_BATCH_JOBS
from poolq_shared.messages import (
    FORMAT,
    JobSpec,
    Request,
    Result,
    Target,
    describe,
    encode,
    failure,
)
from poolq_shared.pooling import Pooling, pooling_to_dict
from poolq_shared.precision import for_travel, may_halve
from poolq_shared.routing import able_devices


class Submission:
    """The jobs added to it are all recorded once `finish` returns."""

    def __init__(
        self, session: Session, config: ModelConfig, *, expected: int = 0, single: bool = False
    ) -> None:
        """`expected` is the number of jobs, if it is known. `single` marks one from `submit`."""
        self.tracker = Tracker(session.server, secrets.token_hex(8), owner=True)
        self._session = session
        self._config = config
        self._gate = _client_gate(session, config) if single else self.tracker.batch
        workers = [] if single else fleet.live_workers(session.server)
        devices = able_devices(config, (worker.device for worker in workers))
        self._packer = Packer(
            config, expected, sum(w.slots for w in workers if w.device in devices)
        )
        self._writes_files = False
        self._start_pack()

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
        try:
            checked = check(order)
        except PoolqError as error:
            self.add_refused(order, error)
        else:
            self.add_checked(checked)

    def add_checked(self, job: Checked, *, block: bool = True) -> None:
        order, resolved, (x, mask, indices) = job
        index = self._next_index(resolved.pooling)
        spec = _spec(index, order)
        spec.x, x = for_travel(x, may_halve(self._config, resolved.pooling))
        arrays, size = [x], x.nbytes
        if mask is not None:
            spec.mask, arrays, size = describe(mask), [*arrays, mask], size + mask.nbytes
        if indices is not None:
            spec.indices, arrays, size = (
                describe(indices),
                [*arrays, indices],
                size + indices.nbytes,
            )
        self._specs.append(spec)
        self._fields += to_fields(index, arrays)
        self._writes_files |= order.out is not None
        if self._packer.add(size, resolved.output_bytes):
            self._flush(block)

    def add_refused(self, order: Order, error: PoolqError) -> None:
        spec = _spec(self._next_index(order.pooling), order)
        if order.mask is not None or order.indices is not None:
            spec.source = b""  # They are not stored, so a retry must not run without them.
        self._specs.append(spec)
        self._refused.append(failure(spec.index, error))
        if self._packer.add(0, 0):
            self._flush(True)

    def finish(self) -> None:
        if self._specs or not self._packer.total:
            self._flush(True)

    def _start_pack(self) -> None:
        self._pooling: Pooling | None = None
        self._specs: list[JobSpec] = []
        self._fields: list[Field] = []
        self._refused: list[Result] = []
        self._packer.reset()

    def _next_index(self, pooling: Pooling) -> int:
        if self._packer.total >= MAX_BATCH_JOBS:
            raise too_many_jobs()
        if pooling is not self._pooling and pooling != self._pooling:
            if self._specs:
                self._flush(True)
            self._pooling = pooling
        return self._packer.total

    def _flush(self, block: bool) -> None:
        tracker, count = self.tracker, len(self._specs)
        pooling = pooling_to_dict(self._pooling) if self._pooling else {}
        description = encode(Request(FORMAT, pooling, config_to_dict(self._config), self._specs))
        draft = Draft(
            batch=tracker.batch,
            first=self._packer.total - count,
            count=count,
            gate=self._gate,
            config=self._config,
            description=description,
            fields=self._fields,
            refused=self._refused,
            room=self._packer.room + len(description),
        )
        self._session.record(draft, block=block)
        tracker.size = self._packer.total
        self._session.follow(tracker, writes_files=self._writes_files)
        self._start_pack()
        if self._writes_files and self._packer.total > count:
            tracker.refresh()


def too_many_jobs() -> OutOfBounds:
    return OutOfBounds(f"a batch may have {MAX_BATCH_JOBS:,} jobs at most; use client.stream")


def _spec(index: int, order: Order) -> JobSpec:
    spec = JobSpec(index)
    if path := path_of(order.x):
        spec.source, spec.key = os.fsencode(path), order.key
    if order.out is not None:
        spec.target = Target(os.fsencode(order.out), order.overwrite)
    return spec


def _client_gate(session: Session, config: ModelConfig) -> str:
    digest = hashlib.blake2b(encode(config_to_dict(config)), digest_size=8).hexdigest()
    return f"{session.id}:{digest}"
