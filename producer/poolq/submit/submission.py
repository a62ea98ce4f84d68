"""Turns the jobs of one call or command into a batch."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import cast

import msgspec
import numpy as np

from poolq.collect.collector import Collector
from poolq.submit import payload
from poolq.submit.packer import PackCounter, Packer, gate_of
from poolq.submit.session import Session
from poolq.submit.tile_sender import TileSender
from poolq.submit.worker_view import WorkerView
from poolq_shared.arrays import boxes
from poolq_shared.arrays.dtypes import Array
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.config.array_keys import NO_KEYS
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import OutOfBounds, PoolqError, RequestBusy, naming
from poolq_shared.jobs.arguments import PATHS, Arguments, name_of, target_of
from poolq_shared.jobs.look_ahead import look_ahead
from poolq_shared.jobs.prepare import prepare
from poolq_shared.jobs.prepared import PreparedJob
from poolq_shared.jobs.row_vote import matrix_for, voters_of
from poolq_shared.jobs.unopened import Unopened
from poolq_shared.ledger import recording
from poolq_shared.ledger.connection import LedgerError, outages_until
from poolq_shared.ledger.stores import CHUNK
from poolq_shared.limits import MAX_REQUEST_BYTES
from poolq_shared.mapped import Alike
from poolq_shared.outputs import records
from poolq_shared.outputs.matrix import Matrix
from poolq_shared.outputs.records import UP_TO_DATE
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from poolq_shared.storage.locations import Url
from poolq_shared.tiling.blueprint import Blueprint
from poolq_shared.wire.messages import JobSpec, Result, Tiling, failure
from poolq_shared.wire.tensors import Tensor, describe

# Masks that only a retry would need must not crowd the jobs of their batch out of Redis.
_MOST_KEPT_BYTES = 2**26
# So many of a batch's jobs are opened here, so that a mistake in all of them is met at once.
_OPENED = 16


class BadInput(Exception):
    """Its cause is the fault of one job, and the submission can go on."""


class Submission:
    """The jobs added to it are all recorded once `flush` or `finish` returns."""

    def __init__(
        self,
        session: Session,
        config: ModelConfig,
        *,
        expected: int = 0,
        single: bool = False,
        apart: bool = False,
        endless: bool = False,
        on_prepared: Callable[[PreparedJob], None] | None = None,
    ) -> None:
        """`expected` is the number of jobs, if it is known. `single` marks one from `submit`.

        `apart` marks several from `submit`, whose bad inputs are raised, and become no jobs. It
        never waits for room, since their callers have no handles yet.
        """
        self.collector = Collector(session.server, secrets.token_hex(8), owner=True)
        self._session, self._config, self._on_prepared = session, config, on_prepared
        self._owner = session.id if single or apart else self.collector.batch
        self._apart = apart
        self._view = WorkerView(session, config)
        self._views = {config: self._view}
        self._stack: Matrix | None = None
        self._unopened: dict[ModelConfig | None, Unopened] = {}
        self._row_bytes: int | None = None  # Set if the last job is a row that others may follow.
        self._kept_bytes = 0
        # The kind of the last job, if it was a small array, and what it was packed with.
        self._last: tuple[object, Tensor | None, Pooling, ModelConfig, int] | None = None
        counter = PackCounter(expected, 1 if single else self.slots)
        self._packer = Packer(
            session,
            self.collector,
            counter,
            config,
            self._owner,
            growing=not single,
            endless=endless,
        )

    @property
    def slots(self) -> int:
        return self._view.slots

    @property
    def total(self) -> int:
        return self._packer.total

    @contextmanager
    def dropped_on_error(self) -> Iterator[None]:
        """After an error the caller has no handle, so the batch's jobs are dropped."""
        try:
            yield
        except BaseException:
            self.drop()
            raise

    def drop(self) -> None:
        self.end_early()
        with suppress(PoolqError), outages_until(0):
            self.collector.discard()

    def end_early(self) -> None:
        """The jobs that are recorded go on, and no more will come."""
        with suppress(PoolqError), outages_until(0):
            recording.seal(self._session.server, self.collector.batch)

    def add_all(
        self, jobs: Iterable[Arguments | PreparedJob], *, is_looked_up: bool = False
    ) -> None:
        """Records the whole batch, or nothing. A prepared job must need nothing of its source."""
        with self.dropped_on_error():
            for job in jobs if is_looked_up else self.look_ahead(cast(Iterable[Arguments], jobs)):
                if isinstance(job, PreparedJob):
                    self._append(job, self._load(job), block=True)
                else:
                    self.add(job)
            self.finish()

    def add(self, arguments: Arguments) -> None:
        """Adds a job. A bad input becomes that job's outcome."""
        x, packer, self._row_bytes = arguments.x, self._packer, None
        is_path = type(x) is not np.ndarray and isinstance(x, PATHS)
        if is_path and not self._apart and self._add_unopened(arguments):
            self._last = None
            return
        plain = (
            type(x) is np.ndarray
            and not (arguments.has_arrays or arguments.out or arguments.row or arguments.siblings)
            and arguments.keys is NO_KEYS
        )
        kind = (x.shape, x.dtype, arguments.pooling, arguments.config) if plain else None
        if kind and self._last and kind == self._last[0]:
            # Most jobs differ from the one before only in their values, and need no checking.
            _, tensor, pooling, config, output_bytes = self._last
            spec = JobSpec(packer.total, tensor)
            packer.append(spec, pooling, config, (x,), output_bytes, block=not self._apart)
            return
        preparing, self._last, inputs = self.prepare(arguments), None, None
        try:
            with preparing as job:
                inputs = self._load(job)
                self._append(job, inputs, block=not self._apart)
        except Exception as error:
            if inputs is not None or isinstance(error, LedgerError):  # It is no fault of the job.
                raise
            if self._apart:
                raise BadInput from error
            if not isinstance(error, PoolqError):
                raise
            self.add_refused(arguments, error)
            return
        if plain and inputs.x is x and x.nbytes <= CHUNK and job.config.precision == "exact":
            self._last = kind, describe(x), job.pooling, job.config, job.plans[0].output_bytes

    def add_or_raise(self, arguments: Arguments, *, block: bool) -> None:
        with self.prepare(arguments) as job:
            self._append(job, self._load(job), block=block)

    def add_refused(self, arguments: Arguments, error: PoolqError) -> None:
        index, out = self._packer.total, arguments.out
        target = target_of(arguments, row=arguments.row) if out or arguments.row else None
        error = naming(error, arguments.x, arguments.matched_key) if name_of(arguments.x) else error
        result = failure(index, error)
        spec, config = payload.spec_of(index, arguments, target), arguments.config or self._config
        kept = self._keep_for_retry(spec, arguments)
        self._packer.append(spec, arguments.pooling, config, kept, settled=result)

    def prepare(self, arguments: Arguments) -> AbstractContextManager[PreparedJob]:
        """Raises at once, and not on entry, if the batch's stack may not be written."""
        self._stack = self._stack or matrix_for([arguments], self._config)
        return prepare(arguments, *self._config_and_view(arguments), self._stack)

    def look_ahead(self, jobs: Iterable[Arguments]) -> Iterable[Arguments]:
        """Leaves out the rows that have followed a job, once that is added."""
        voters, every = voters_of(jobs)
        self._stack = matrix_for(voters, self._config)
        if self._stack is not None and isinstance(jobs, Alike):
            every = self._leaders(jobs)
        return look_ahead(every, self._view)

    def flush(self) -> None:
        self._packer.flush()

    def finish(self) -> None:
        self._packer.flush(block=not self._apart)
        if not self._packer.total:
            self._packer.record()
        recording.seal(self._session.server, self.collector.batch)

    def _config_and_view(self, arguments: Arguments) -> tuple[ModelConfig, WorkerView]:
        if (config := arguments.config or self._config) is self._config:
            return config, self._view
        return config, self._views.setdefault(config, WorkerView(self._session, config))

    def _leaders(self, jobs: Alike[Arguments]) -> Iterator[Arguments]:
        """The jobs to `add`. After each, it adds those that can follow it."""
        at = 0
        while at < len(jobs):
            yield jobs[at]
            at += 1
            if at == self.total and self._row_bytes is not None:  # No job is on its way to `add`.
                unopened = self._unopened[None]
                files = unopened.followers(jobs.inputs, at)
                self._packer.follow(unopened.settings, files, self._row_bytes)
                at = self.total

    def _add_unopened(self, arguments: Arguments) -> bool:
        """False if this process has to open it."""
        index, config = self._packer.total, arguments.config
        if index < (1 if type(arguments.x) is Url else _OPENED):
            return False
        if (unopened := self._unopened.get(config)) is None:
            unopened = self._unopened[config] = Unopened(
                *self._config_and_view(arguments), self._stack
            )
            if self._stack is not None:
                self._stack.invite_workers(self.collector.batch)
        try:
            described = unopened.describe(index, arguments)
        except PoolqError:  # Preparing it meets that again.
            return False
        if described is None:
            return False
        (spec, output_bytes, is_done), config = described, config or self._config
        if is_done:
            done = Result(index, StatusCode.OK, UP_TO_DATE, target=spec.target)
            self._packer.append(JobSpec(index), arguments.pooling, config, settled=done)
        else:
            self._packer.append(spec, arguments.pooling, config, (), output_bytes)
            if arguments.row and not arguments.row.concat and type(arguments.x) is not Url:
                self._row_bytes = output_bytes
        return True

    def _load(self, job: PreparedJob) -> Inputs:
        """Reads `x`, if it travels whole."""
        if job.is_done or job.reads or job.tile_memory:
            return Inputs(None, job.mask, job.indices)
        x = job.tile_source().read(boxes.whole(job.source.shape))
        job.check_unchanged()
        return Inputs(x, job.mask, job.indices)

    def _keep_for_retry(self, spec: JobSpec, arguments: Arguments) -> list[Array]:
        most = min(_MOST_KEPT_BYTES, self._session.most_room / 4) - self._kept_bytes
        arrays = payload.keep_for_retry(spec, arguments, max(most, 0))
        self._kept_bytes += sum(array.nbytes for array in arrays)
        return arrays

    def _append(self, job: PreparedJob, inputs: Inputs, *, block: bool) -> None:
        index = self._packer.total
        if self._on_prepared is not None:
            self._on_prepared(job)
        if job.is_done:
            done = Result(index, StatusCode.OK, UP_TO_DATE, target=job.target)
            self._packer.append(JobSpec(index), job.pooling, job.config, block=block, settled=done)
        elif job.tile_memory:
            self._append_tiled(job, block)
        else:
            spec = payload.spec_of(index, job.arguments, job.target)
            arrays, size = payload.attach(spec, job, inputs), job.output_bytes
            self._packer.append(spec, job.pooling, job.config, arrays, size, block=block)

    def _append_tiled(self, job: PreparedJob, block: bool) -> None:
        """A tiled job has a request to itself."""
        self._packer.flush(block=block)
        index, gate = self._packer.total, gate_of(self._owner, job.config)
        spec = payload.spec_of(index, job.arguments, job.target)
        payload.attach(spec, job, Inputs(None))
        with ExitStack() as on_error:
            try:
                if job.writes:
                    spec.tiling = Tiling(
                        _storable(job.blueprint()), secrets.token_hex(8), gate, fed=False
                    )
                else:
                    parent = f"{self.collector.batch}:{index}"
                    sender = TileSender(self._session, job, self._owner, parent, block=block)
                    on_error.callback(sender.abandon)
                    sender.send()
                    spec.tiling = Tiling(
                        msgspec.Raw(sender.blueprint), sender.collector.batch, gate, fed=True
                    )
                    self.collector.tiles[index] = sender.collector
                    on_error.callback(self.collector.tiles.pop, index, None)
            except (RequestBusy, LedgerError):  # These are no fault of the job.
                raise
            except PoolqError as error:  # It depends on the fleet, so it is an outcome.
                on_error.close()
                if job.target is not None and not job.target.row and records.is_done(job.target):
                    job.is_done = True  # Another run of it was quicker.
                    self._append(job, Inputs(None), block=block)
                else:
                    self.add_refused(job.arguments, error)
                return
            kept = self._keep_for_retry(spec, job.arguments)
            self._packer.append(spec, job.pooling, job.config, kept, block=block)
            on_error.pop_all()


def _storable(blueprint: Blueprint) -> msgspec.Raw:
    if len(encoded := blueprint.encode()) > MAX_REQUEST_BYTES - 2**16:
        raise OutOfBounds(
            f"it has {len(blueprint.parts or blueprint.images):,} files or images, too many for "
            "one request; split it, or run it with --direct"
        )
    return msgspec.Raw(encoded)
