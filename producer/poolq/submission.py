"""Feeds one batch to the ledger, packing small jobs into requests."""

import hashlib
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from poolq.audience import Audience
from poolq.intake import Checked, Order, check, path_of
from poolq.packing import Packer
from poolq.session import Session
from poolq.tracker import Tracker
from poolq_shared import formats, segments
from poolq_shared.access import stamp_of
from poolq_shared.config import ModelConfig, config_to_dict
from poolq_shared.dtypes import NAMES, Array
from poolq_shared.errors import OutOfBounds, PoolqError
from poolq_shared.ledger.recording import Draft
from poolq_shared.ledger.server import outages_until
from poolq_shared.ledger.stores import CHUNK, PLACEHOLDER, Field, to_fields
from poolq_shared.limits import MAX_BATCH_JOBS
from poolq_shared.messages import (
    FORMAT,
    JobSpec,
    Place,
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
# An input, a mask or indices, an output and its indices.
_MOST_TENSORS = 4
# No system opens a longer path, and cutting one keeps a full pack within MAX_REQUEST_BYTES.
_LONGEST_PATH = 4200


class _Admitted(NamedTuple):
    job: Checked
    stamp: Stamp | None  # Set if only the input's path travels.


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
        self._like_last: object = None  # What the last job of the pack was given, if it was plain.
        self._last_sizes = (0, 0)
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
        x = order.x
        if (
            type(x) is np.ndarray
            and order.mask is order.indices is None
            and (x.shape, x.dtype, order[1:]) == self._like_last
        ):
            self._append_like_last(x)
            return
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
        halve = may_halve(self._config, resolved.pooling)
        tensors: list[Tensor | None] = [None] * 3
        arrays = [array for array in (mask, indices) if array is not None]
        if stamp is None:
            tensors[0], x = for_travel(x, halve)
            arrays.insert(0, x)
        if mask is not None or indices is not None:
            tensors[1:] = (None if array is None else describe(array) for array in (mask, indices))
        size = room = sum([array.nbytes for array in arrays])
        room += 0 if by_worker else resolved.output_bytes
        if stamp is None and size > CHUNK and self._share(spec, tensors, arrays, room, block):
            arrays, room = [PLACEHOLDER] * len(arrays), 0
        spec.x, spec.mask, spec.indices = tensors
        if stamp is not None:
            spec.x, spec.stamp = Tensor(shape, NAMES[resolved.problem.dtype]), stamp  # type: ignore[arg-type]
            size += job.input_bytes
        self._fields += to_fields(spec.index, arrays)
        self._room += room
        self._writes_files |= order.out is not None and not by_worker
        plain = x is order.x and spec.output_at is None and order.out is None and not halve
        if plain and mask is None and indices is None:
            self._like_last, self._last_sizes = (x.shape, x.dtype, order[1:]), (size, room - size)
        if self._packer.add(size, resolved.output_bytes):
            self._flush(block=block)

    def _append_like_last(self, x: Array) -> None:
        """Most jobs differ from the one before only in their values, and need no checking."""
        index = self._packer.total
        self._specs.append(JobSpec(index, self._specs[-1].x))
        self._fields += to_fields(index, (x,))
        self._room += sum(self._last_sizes) + _JOB_OVERHEAD
        if self._packer.add(*self._last_sizes):
            self._flush(block=True)

    def _share(
        self,
        spec: JobSpec,
        tensors: list[Tensor | None],
        arrays: list[Array],
        size: int,
        block: bool,
    ) -> bool:
        """Puts a job's arrays into shared memory, if there is some, and notes their places."""
        segment = self._session.segment(size + _MOST_TENSORS * segments.ALIGNMENT, block=block)
        if segment is None:
            return False
        self._segments[spec.index] = segment
        place, rest = Place(segment, 0), iter(arrays)
        for position, tensor in enumerate(tensors):
            if tensor is not None:
                tensors[position] = placed = replace(tensor, place=place)
                segments.copy(segments.view(placed), next(rest))
                place = segments.after(placed)
        spec.output_at = place
        return True

    def _next_spec(self, order: Order, pooling: Pooling, *, by_worker: bool) -> JobSpec:
        if pooling is not self._pooling and pooling != self._pooling:
            if self._specs:
                self._flush(block=True)
            self._pooling = pooling
        spec, self._like_last = JobSpec(self._packer.total), None
        if path := path_of(order.x):
            spec.source, spec.key = os.fsencode(path)[:_LONGEST_PATH], order.key
        if order.out is not None:
            spec.target = Target(os.fsencode(order.out)[:_LONGEST_PATH], order.overwrite, by_worker)
        self._specs.append(spec)
        self._room += _JOB_OVERHEAD
        return spec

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


def _admit(order: Order, by_path: bool) -> _Admitted:
    if not by_path:
        return _Admitted(check(order), None)
    with formats.reading(os.fsdecode(order.x)):
        stamp = stamp_of(order.x)
    return _Admitted(check(order, load=False), stamp)


@lru_cache(maxsize=256)
def _client_gate(client: str, config: ModelConfig) -> str:
    digest = hashlib.blake2b(encode(config_to_dict(config)), digest_size=8).hexdigest()
    return f"{client}:{digest}"
