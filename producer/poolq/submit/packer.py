"""Packs a batch's small jobs into requests, and records those in the ledger."""

import hashlib
import itertools
import math
import time
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial

from poolq.collect.collector import Collector
from poolq.submit import payload
from poolq.submit.session import Session
from poolq_shared.arrays.dtypes import Array
from poolq_shared.config.model_config import ModelConfig, config_to_dict
from poolq_shared.errors import OutOfBounds
from poolq_shared.host import shared_memory
from poolq_shared.ledger.recording import NewRequest
from poolq_shared.ledger.stores import CHUNK, Field, to_fields
from poolq_shared.limits import MAX_BATCH_JOBS, MAX_METADATA_BYTES
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.wire.messages import Follower, Followers, JobSpec, Result, encode

# What Redis spends on a job besides its tensors.
_JOB_OVERHEAD = 256
# Each of an input, a mask or indices, regions, an output and its indices starts a page.
_SEGMENT_SLACK = 5 * shared_memory.ALIGNMENT
# Past these, a request's fixed cost no longer shows beside that of its jobs.
_PACK_JOBS = 256
_PACK_BYTES = 2 * CHUNK
# A stack's files cost the least of all jobs, so a request takes this many times as many.
_ROWS_PER_JOB = 4
# Files that workers read do not pass through Redis.
_READ_WEIGHT = _PACK_BYTES / 2**26
_DESCRIBED_WEIGHT = _PACK_BYTES / MAX_METADATA_BYTES
# Requests for each slot of the fleet, so that a small batch still spreads evenly.
_REQUESTS_PER_SLOT = 4
# How often finished outputs are written while a batch is still being submitted.
_COLLECT_SECONDS = 0.05


class PackCounter:
    """Counts the jobs of the open request. With no `expected` total, packs grow with the batch."""

    def __init__(self, expected: int = 0, slots: int = 1, most: int = _PACK_JOBS) -> None:
        self._most = most
        self._expected = expected
        self._slots = max(slots, 1)
        self.total = 0
        self.reset()

    def reset(self) -> None:
        self.jobs, self._bytes = 0, 0.0
        share = max(self._expected, self.total) // (_REQUESTS_PER_SLOT * self._slots)
        # Packs of rows are long, so they grow and shrink, and the slots start and end together.
        left = self._expected - self.total if self._expected > self.total else self.total
        rows = min(self.total // 2, left) // self._slots
        rows = min(max(rows, self._most // 2), self._most * _ROWS_PER_JOB)
        self._most_jobs, self._most_rows = min(share, self._most), min(share, rows)

    def add(
        self,
        config: ModelConfig,
        sent: int,
        returned: int,
        read: int,
        described: int = 0,
        is_row: bool = False,
    ) -> bool:
        """Counts a job by its bytes, and says whether the request must go now."""
        self.total += 1
        self.jobs += 1
        self._bytes += sent + returned + read * _READ_WEIGHT + described * _DESCRIBED_WEIGHT
        most = self._most_rows if is_row and read else self._most_jobs
        # An array beyond one chunk is not copied, so it must go before the caller can change it.
        alone = sent > CHUNK or config.performance == "latency"
        return alone or self.jobs >= most or self._bytes >= _PACK_BYTES

    def add_followers(
        self, files: Iterable[Follower], returned: int, described: int
    ) -> tuple[list[Follower], bool]:
        """As `add`, for as many as there is room for. Returns those too."""
        taken, weight, shared = [], self._bytes, returned + described * _DESCRIBED_WEIGHT
        for file in itertools.islice(files, max(self._most_rows - self.jobs, 0)):
            taken.append(file)
            id, source, real, version = file
            own = len(id) + len(source) + len(real)
            weight += shared + version[0] * _READ_WEIGHT + own * _DESCRIBED_WEIGHT
            if weight >= _PACK_BYTES:
                break
        self.total += len(taken)
        self.jobs, self._bytes = self.jobs + len(taken), weight
        return taken, self.jobs >= self._most_rows or weight >= _PACK_BYTES


class Packer:
    """The jobs appended to it are all recorded once `flush` returns."""

    def __init__(
        self,
        session: Session,
        collector: Collector,
        counter: PackCounter,
        config: ModelConfig,
        owner: str,
        *,
        growing: bool = False,
        endless: bool = False,
        parent: str = "",
    ) -> None:
        """The requests of one `owner` and config share one `max_async_requests`.

        `parent` is the request of the job that its jobs are the tiles of.
        """
        self._session, self._collector, self._counter = session, collector, counter
        self._config, self._owner, self._growing, self._parent = config, owner, growing, parent
        self._most_jobs = math.inf if endless else MAX_BATCH_JOBS
        self._writes_files, self._collected_at = False, time.monotonic()
        self.later = 0  # How many tiles will follow those that are appended.
        self._start_pack()

    def _start_pack(self) -> None:
        self._pooling: Pooling | None = None
        self._specs: list[JobSpec] = []
        self._fields: list[Field] = []
        self._settled: list[Result] = []
        self._room = 0
        self._segments: dict[int, str] = {}
        self._counter.reset()

    @property
    def total(self) -> int:
        return self._counter.total

    def append(
        self,
        spec: JobSpec,
        pooling: Pooling,
        config: ModelConfig,
        arrays: Sequence[Array] = (),
        output_bytes: int = 0,
        *,
        block: bool = True,
        settled: Result | None = None,
    ) -> None:
        """`settled` is the outcome of a job that need not run, or cannot."""
        if pooling is not self._pooling or config is not self._config:
            if (pooling, config) != (self._pooling, self._config):
                self.flush(block=block)
            self._pooling, self._config = pooling, config
        if settled is not None:
            self._settled.append(settled)
        sent, target = 0, spec.target
        by_worker = target is not None and target.by_worker
        for array in arrays:
            sent += array.nbytes
        room = sent if by_worker else sent + output_bytes
        is_large = sent > CHUNK and spec.x is not None and not (spec.stamp or spec.tiling)
        if is_large and self._share(spec, arrays, room, block):
            arrays, room = payload.move_to(self._segments[spec.index], spec, arrays), 0
        self._specs.append(spec)
        if arrays:
            self._fields += to_fields(spec.index, arrays)
        self._room += room + _JOB_OVERHEAD
        if target is not None:
            self._writes_files |= not by_worker and target.path != b""
        read = (spec.x.nbytes if spec.x else spec.stamp[0]) if spec.stamp else 0
        is_row = target is not None and target.row is not None
        is_full = self._counter.add(config, sent, output_bytes, read, _described(spec), is_row)
        if is_full or spec.tiling is not None:
            self.record(block=block)

    def follow(self, settings: bytes, files: Iterable[Follower], output_bytes: int) -> None:
        """Gives the last job as many of these followers as its request has room for."""
        if not self._specs:
            return
        leader = self._specs[-1]
        taken, is_full = self._counter.add_followers(files, output_bytes, _described(leader))
        leader.followers = Followers(settings, taken) if taken else None
        self._room += len(taken) * (output_bytes + _JOB_OVERHEAD)
        if is_full:
            self.record()

    def _share(self, spec: JobSpec, arrays: Sequence[Array], room: int, block: bool) -> bool:
        """Finds the job a segment of shared memory, if there is one."""
        x, shm_pool = arrays[0], self._session.shm_pool
        stays = shared_memory.place_of(x) is not None
        segment = self._session.segment(room - stays * x.nbytes + _SEGMENT_SLACK, block=block)
        if segment is None or shm_pool is None:
            return False
        if stays:
            shm_pool.hold(segment, x)
        self._segments[spec.index] = segment
        return True

    def flush(self, *, block: bool = True) -> None:
        if self._specs:
            self.record(block=block)

    def record(self, *, block: bool = True) -> None:
        """Records the open pack, even if it is empty."""
        collector, total, count = self._collector, self.total, self._counter.jobs
        if total > self._most_jobs:
            raise too_many_jobs()
        new = NewRequest(
            batch=collector.batch,
            first=total - count,
            jobs=self._specs,
            pooling=self._pooling,
            config=self._config,
            gate=gate_of(self._owner, self._config),
            fields=self._fields,
            settled=self._settled,
            tensor_room=self._room,
            growing=self._growing,
            parent=self._parent,
            later=self.later,
        )
        shm_pool = self._session.shm_pool
        try:
            self._session.record(new, block=block)
        except BaseException:
            for segment in self._segments.values():
                assert shm_pool is not None
                shm_pool.remove(segment)
            raise
        for index, segment in self._segments.items():
            assert shm_pool is not None
            shm_pool.lend(segment, collector.batch)
            collector.on_collected[index] = partial(shm_pool.take_back, segment)
        collector.size = total
        self._session.follow(collector, writes_files=self._writes_files)
        self._start_pack()
        if self._writes_files and time.monotonic() - self._collected_at > _COLLECT_SECONDS:
            collector.refresh()
            self._collected_at = time.monotonic()


def _described(spec: JobSpec) -> int:
    """The bytes of those of its fields that can be long."""
    if (target := spec.target) is None:
        return 0
    if (row := target.row) is None:
        return len(encode(target.metadata))
    own = len(row.ids) + len(row.columns) + len(row.id) + len(row.source)
    return own + len(spec.source) + len(target.path) + len(spec.key or "") + len(spec.poolings)


def gate_of(owner: str, config: ModelConfig) -> str:
    """Names the requests that share one `max_async_requests`: a batch's, or a client's."""
    return f"{owner}:{_digest(config)}"


@lru_cache(maxsize=256)
def _digest(config: ModelConfig) -> str:
    return hashlib.blake2b(encode(config_to_dict(config)), digest_size=8).hexdigest()


def too_many_jobs() -> OutOfBounds:
    return OutOfBounds(f"a batch may have {MAX_BATCH_JOBS:,} jobs at most; use client.stream")
