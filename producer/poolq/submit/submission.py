"""Turns the orders of one call or command into a batch."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

import numpy as np

from poolq.collect.collector import Tracker
from poolq.submit import payload as cargo
from poolq.submit.packer import Recorder
from poolq.submit.packing import Packer
from poolq.submit.payload import Cargo
from poolq.submit.routes import Route, blueprint_for, choose_route
from poolq.submit.session import Session
from poolq.submit.tile_sender import Feeder
from poolq.submit.worker_view import Audience
from poolq_shared.config.model_config import ModelConfig, config_to_dict
from poolq_shared.errors import PoolqError, RequestBusy, naming
from poolq_shared.jobs.arguments import Order, path_of
from poolq_shared.jobs.prepare import Checked, opened
from poolq_shared.jobs.recipe import UP_TO_DATE, bare_target, is_done, target_of
from poolq_shared.ledger import recording
from poolq_shared.ledger.connection import Unreachable, outages_until
from poolq_shared.ledger.stores import CHUNK
from poolq_shared.outputs.stack import Stack
from poolq_shared.status import StatusCode
from poolq_shared.wire.messages import JobSpec, Result, Target, Tiling, encode, failure, tensor_of

# These are no fault of the job, and so not its outcome.
_QUEUE_FAULTS = (RequestBusy, Unreachable)


class Submission:
    """The jobs added to it are all recorded once `flush` or `finish` returns."""

    def __init__(
        self,
        session: Session,
        config: ModelConfig,
        *,
        expected: int = 0,
        single: bool = False,
        endless: bool = False,
        on_checked: Callable[[Checked], None] | None = None,
    ) -> None:
        """`expected` is the number of jobs, if it is known. `single` marks one from `submit`."""
        self.tracker = Tracker(session.server, secrets.token_hex(8), owner=True)
        self._session = session
        self._config = config
        self._owner = session.id if single else self.tracker.batch
        self._audience = Audience(session.server, config)
        self._audiences = {config: self._audience}
        self._on_checked = on_checked
        self._stack: Stack | None = None
        self._last: tuple[object, Cargo] | None = None
        packer = Packer(expected, 1 if single else self.slots)
        self._recorder = Recorder(
            session, self.tracker, packer, config, self._gate, growing=not single, endless=endless
        )

    @property
    def slots(self) -> int:
        return self._audience.slots

    @contextmanager
    def dropped_on_error(self) -> Iterator[None]:
        """After an error the caller has no handle, so the batch's jobs are dropped."""
        try:
            yield
        except BaseException:
            self.drop()
            raise

    def drop(self) -> None:
        with suppress(PoolqError), outages_until(0):
            recording.seal(self._session.server, self.tracker.batch)
            self.tracker.discard()

    def add_all(self, orders: Iterable[Order]) -> None:
        """Records the whole batch, or nothing."""
        with self.dropped_on_error():
            for order in orders:
                self.add(order)
            self.finish()

    def add(self, order: Order) -> None:
        """Adds a job. A bad input becomes that job's outcome."""
        x, recorder = order.x, self._recorder
        plain = type(x) is np.ndarray and order.mask is order.indices is order.out is None
        kind = (x.shape, x.dtype, order.pooling, order.config) if plain else None
        if kind and self._last and kind == self._last[0]:
            # Most jobs differ from the one before only in their values, and need no checking.
            last = self._last[1]
            last.spec, last.arrays = JobSpec(recorder.total, last.spec.x), [x]
            recorder.append(last)
            return
        if order.row is not None and order.out is not None and self._stack is None:
            self._stack = Stack(order.out, overwrite=order.overwrite)
            self._stack.check_free()
        try:
            ready, settled = self._prepare(order, block=True)
        except _QUEUE_FAULTS:
            raise
        except PoolqError as error:
            self.add_refused(order, error)
            return
        as_given = plain and ready.arrays[:1] and ready.arrays[0] is x
        self._last = (kind, ready) if as_given and _is_reusable(ready) else None
        self._append(ready, settled, block=True)

    def add_or_raise(self, order: Order, *, block: bool) -> None:
        self._append(*self._prepare(order, block=block), block=block)

    def add_refused(self, order: Order, error: PoolqError) -> None:
        ready, settled = self._refused(order, error)
        self._recorder.append(ready, settled=settled)

    def flush(self) -> None:
        self._recorder.flush()

    def finish(self) -> None:
        self._recorder.flush()
        if not self._recorder.total:
            self._recorder.record()
        recording.seal(self._session.server, self.tracker.batch)

    def _append(self, ready: Cargo, settled: Result | None, *, block: bool) -> None:
        try:
            self._recorder.append(ready, block=block, settled=settled)
        except BaseException:
            if (tiles := self.tracker.tiles.pop(ready.spec.index, None)) is not None:
                with suppress(PoolqError), outages_until(0):
                    tiles.discard()
            raise

    def _prepare(self, order: Order, *, block: bool) -> tuple[Cargo, Result | None]:
        """The job for the recorder, with its outcome if it has one already."""
        index, config = self._recorder.total, order.config or self._config
        audience = self._audience if config is self._config else self._audience_of(config)
        with opened(order) as job:
            row = self._stack.admit(job) if self._stack else None
            route = choose_route(job, audience, self._session.most_room)
            target = target_of(job, config, row, by_worker=route.writes)
            if self._on_checked is not None:
                self._on_checked(job)
            if target is not None and (self._stack.holds if self._stack else is_done)(target):
                done = Result(index, StatusCode.OK, UP_TO_DATE, target=target)
                return Cargo(JobSpec(index), job.pooling, config), done
            if not route.memory:
                spec = cargo.spec_of(index, order, target)
                return cargo.whole(spec, job, config, by_path=route.reads), None
            try:
                return self._cut(job, config, route, target, block), None
            except _QUEUE_FAULTS:
                raise
            except PoolqError as error:  # It depends on the fleet, so it is an outcome.
                return self._refused(order, error)

    def _cut(
        self, job: Checked, config: ModelConfig, route: Route, target: Target | None, block: bool
    ) -> Cargo:
        """A tiled job has a request to itself."""
        self._recorder.flush()
        index, blueprint, gate = self._recorder.total, blueprint_for(job, route), self._gate(config)
        ready = cargo.without_inputs(index, job.order, target, config)
        ready.pooling, spec = job.pooling, ready.spec
        spec.x, spec.stamp = tensor_of(job.source.shape, job.plans[0].problem.dtype), job.stamp
        if route.writes:
            spec.tiling = Tiling(blueprint, secrets.token_hex(8), gate, fed=False)
            return ready
        parent = f"{self.tracker.batch}:{index}"
        feeder = Feeder(
            self._session, job, config, route, target, blueprint, gate=gate, parent=parent
        )
        feeder.feed(block=block)
        spec.tiling, self.tracker.tiles[index] = feeder.tiling, feeder.tracker
        return ready

    def _refused(self, order: Order, error: PoolqError) -> tuple[Cargo, Result]:
        index, config = self._recorder.total, order.config or self._config
        ready = cargo.without_inputs(index, order, bare_target(order), config)
        return ready, failure(index, naming(error, order.x) if path_of(order.x) else error)

    def _audience_of(self, config: ModelConfig) -> Audience:
        return self._audiences.setdefault(config, Audience(self._session.server, config))

    def _gate(self, config: ModelConfig) -> str:
        """Names the requests that share one `max_async_requests`: a batch's, or a client's."""
        return f"{self._owner}:{_digest(config)}"


def _is_reusable(ready: Cargo) -> bool:
    return ready.input_bytes <= CHUNK and ready.config.precision == "exact"


@lru_cache(maxsize=256)
def _digest(config: ModelConfig) -> str:
    return hashlib.blake2b(encode(config_to_dict(config)), digest_size=8).hexdigest()
