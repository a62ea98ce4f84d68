"""Feeds one batch to the ledger, packing small jobs into requests."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from poolq.audience import Audience
from poolq.intake import Checked, Order, check, path_of
from poolq.packing import Packer
from poolq.session import Session
from poolq.tracker import Tracker
from poolq_shared import formats
from poolq_shared.access import stamp_of
from poolq_shared.config import ModelConfig, config_to_dict
from poolq_shared.dtypes import NAMES
from poolq_shared.errors import OutOfBounds, PoolqError
from poolq_shared.ledger.recording import Draft
from poolq_shared.ledger.server import outages_until
from poolq_shared.ledger.stores import Field, to_fields
from poolq_shared.limits import MAX_BATCH_JOBS
from poolq_shared.messages import (
    FORMAT,
    JobSpec,
    Request,
    Result,
    Stamp,
    Target,
    Tensor,
    describe,
    encode,
    failure,
)
from poolq_shared.pooling import Pooling, pooling_to_dict
from poolq_shared.precision import for_travel, may_halve

# What Redis spends on a job besides its tensors.
_JOB_OVERHEAD = 256
# No system opens a longer path, and cutting one keeps a full pack within MAX_REQUEST_BYTES.
_LONGEST_PATH = 4200


class _Admitted(NamedTuple):
    job: Checked
    stamp: Stamp | None  # Set if only the input's path travels.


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
        self._audience = Audience(session.server, config)
        self._packer = Packer(config, expected, 1 if single else self._audience.slots)
        self._writes_files = False
        self._start_pack()

    def _start_pack(self) -> None:
        self._pooling: Pooling | None = None
        self._specs: list[JobSpec] = []
        self._fields: list[Field] = []
        self._refused: list[Result] = []
        self._room = 0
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
        by_path = self._audience.can_open(path_of(order.x))
        try:
            admitted = _admit(order, by_path)
        except PoolqError as error:
            self.add_refused(order, error)
        else:
            self._append(admitted, block=True)

    def add_or_raise(self, order: Order, *, block: bool) -> None:
        self._append(_admit(order, self._audience.can_open(path_of(order.x))), block=block)

    def add_refused(self, order: Order, error: PoolqError) -> None:
        spec = self._next_spec(order, order.pooling, by_worker=False)
        if order.mask is not None or order.indices is not None:
            spec.source = b""  # They are not stored, so a retry must not run without them.
        self._refused.append(failure(spec.index, error))
        if self._packer.add(0, 0):
            self._flush(block=True)

    def finish(self) -> None:
        if self._specs or not self._packer.total:
            self._flush(block=True)

    def _append(self, admitted: _Admitted, *, block: bool) -> None:
        job, stamp = admitted
        order, resolved, (x, mask, indices), shape = job
        by_worker = stamp is not None and self._audience.can_open(order.out)
        spec = self._next_spec(order, resolved.pooling, by_worker=by_worker)
        arrays = []
        if stamp is None:
            spec.x, x = for_travel(x, may_halve(self._config, resolved.pooling))
            arrays.append(x)
        else:
            spec.x, spec.stamp = Tensor(shape, NAMES[resolved.problem.dtype]), stamp  # type: ignore[arg-type]
        if mask is not None:
            spec.mask = describe(mask)
            arrays.append(mask)
        if indices is not None:
            spec.indices = describe(indices)
            arrays.append(indices)
        size = sum([array.nbytes for array in arrays])
        self._fields += to_fields(spec.index, arrays)
        self._room += size + (0 if by_worker else resolved.output_bytes)
        self._writes_files |= order.out is not None and not by_worker
        if self._packer.add(size + (job.input_bytes if stamp else 0), resolved.output_bytes):
            self._flush(block=block)

    def _next_spec(self, order: Order, pooling: Pooling, *, by_worker: bool) -> JobSpec:
        if self._packer.total >= MAX_BATCH_JOBS:
            raise too_many_jobs()
        if pooling is not self._pooling and pooling != self._pooling:
            if self._specs:
                self._flush(block=True)
            self._pooling = pooling
        spec = JobSpec(self._packer.total)
        if path := path_of(order.x):
            spec.source, spec.key = os.fsencode(path)[:_LONGEST_PATH], order.key
        if order.out is not None:
            spec.target = Target(os.fsencode(order.out)[:_LONGEST_PATH], order.overwrite, by_worker)
        self._specs.append(spec)
        self._room += _JOB_OVERHEAD
        return spec

    def _flush(self, *, block: bool) -> None:
        tracker, total, count = self.tracker, self._packer.total, len(self._specs)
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
        self._session.record(draft, block=block)
        tracker.size = total
        self._session.follow(tracker, writes_files=self._writes_files)
        self._start_pack()
        if self._writes_files and total > count:
            tracker.refresh()


def too_many_jobs() -> OutOfBounds:
    return OutOfBounds(f"a batch may have {MAX_BATCH_JOBS:,} jobs at most; use client.stream")


def _admit(order: Order, by_path: bool) -> _Admitted:
    if not by_path:
        return _Admitted(check(order), None)
    with formats.reading(os.fsdecode(order.x)):
        stamp = stamp_of(order.x)
    return _Admitted(check(order, load=False), stamp)


def _client_gate(session: Session, config: ModelConfig) -> str:
    digest = hashlib.blake2b(encode(config_to_dict(config)), digest_size=8).hexdigest()
    return f"{session.id}:{digest}"
