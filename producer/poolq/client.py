"""`Client`: submits jobs to one Redis."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Literal, Self

import numpy as np

from poolq.batch import Batch, batch_of
from poolq.handle import Handle
from poolq.job import Job, job_of
from poolq.local_fleet.fleet import LocalFleet
from poolq.outcome import Outcome
from poolq.submit.calls import (
    count_of,
    jobs_like,
    one_job,
    out_path,
    require_config,
    require_id,
    streamed_jobs,
    with_masks,
)
from poolq.submit.key_patterns import by_key, is_pattern
from poolq.submit.output_names import placed
from poolq.submit.packer import too_many_jobs
from poolq.submit.query import Query, ask
from poolq.submit.session import Session
from poolq.submit.stream import Stream
from poolq.submit.submission import Submission
from poolq_shared.arrays.dtypes import Array
from poolq_shared.checks import flag, whole_number
from poolq_shared.config.array_keys import array_keys
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.config.worker_settings import resolve_url
from poolq_shared.errors import ParameterMismatch, invalid
from poolq_shared.host import shared_memory
from poolq_shared.host.selection import choose_device, usable_devices
from poolq_shared.jobs.arguments import Arguments, common_arguments
from poolq_shared.ledger.fleet import live_workers
from poolq_shared.limits import MAX_BATCH_JOBS
from poolq_shared.pooling.pooling import Pooling, require_pooling
from poolq_shared.wire.messages import Worker

PathLike = str | os.PathLike[str]
Poolings = Pooling | Sequence[Pooling]


def connect(url: str | None = None, *, namespace: str | None = None) -> "Client":
    """A client of the Redis at `url`, else at `$POOLQ_REDIS_URL`, else on this host's port 6379.

    `namespace`, by default `$POOLQ_NAMESPACE`, chooses among the fleets that share the server.

    >>> with connect(url) as client:
    ...     client.submit(np.arange(4), Pooling("max", 2)).result()
    array([1, 3])
    """
    return Client(resolve_url(url, namespace))


def local(devices: str | Iterable[str] | None = None, *, nireq: int = 0) -> "Client":
    """Starts a private Redis and a worker for each device: by default, the CPU and every GPU.

    `nireq` is how many requests each worker runs at once. Nothing outlives the client or its
    process, however that ends.

    >>> with local("CPU", nireq=1) as private:
    ...     [worker.device for worker in private.workers()]
    ['CPU']
    """
    nireq = whole_number("nireq", nireq, 0)
    is_one = isinstance(devices, str) or not isinstance(devices, Iterable)
    names: Any = [devices] if is_one else devices
    chosen = usable_devices() if devices is None else [choose_device(name) for name in names]
    if not chosen:
        raise invalid("devices", devices, "None, or at least one device")
    return _LocalClient(LocalFleet(chosen, nireq))


class Client(Handle):
    """Submits jobs and finds them again. Thread-safe. Get one from `connect` or `local`.

    >>> client.map([np.arange(4), np.arange(6)], Pooling("sum", 2)).results()
    [array([1, 5]), array([1, 5, 9])]
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._session = self._open_session()
        self._admission = threading.Lock()

    @property
    def url(self) -> str:
        """The URL of its Redis, for `connect` or `poolq worker --redis`."""
        return self._url

    def submit(
        self,
        x: Any,
        pooling: Poolings | None = None,
        config: ModelConfig | None = None,
        *,
        indices: Any = None,
        mask: Any = None,
        out: PathLike | None = None,
        key: str | None = None,
        levels: int | Literal["auto"] = 0,
        options: VolumeOptions | None = None,
        overwrite: bool = False,
        block: bool = True,
        anonymous: bool = False,
        regions: Any = None,
        offsets: Any = None,
        mask_key: str | None = None,
        regions_key: str | None = None,
        offsets_key: str | None = None,
    ) -> Job:
        """Records one job: `x` is an array, a path, a URL or an open binary file.

        `out` is a path or a URL. `anonymous` reads a public bucket with no credentials.
        With `levels`, `out` is a pyramid of the source and that many levels, and `pooling` may be
        left out. `options` say how a volume is read and stored. A list of poolings gives a list.
        `regions` or `offsets` name parts to pool apart. A `_key` names such an array in `x`'s file.
        It waits for room in Redis, and between the rounds of a pyramid that it streams. With
        `block=False` it raises RequestBusy instead, as it does when `max_async_requests` of this
        client's jobs are unfinished.
        """
        config = require_config(config)
        arguments = one_job(
            x,
            pooling,
            indices=indices,
            mask=mask,
            out=out,
            key=key,
            levels=levels,
            options=options,
            overwrite=overwrite,
            anonymous=anonymous,
            regions=regions,
            offsets=offsets,
            mask_key=mask_key,
            regions_key=regions_key,
            offsets_key=offsets_key,
        )
        submission = Submission(self._session, config, single=True)
        # Counting the unfinished jobs and joining them are two steps.
        with nullcontext() if block else self._admission:
            submission.add_or_raise(arguments, block=block)
        return Job(submission.collector, 0)

    def map(
        self,
        inputs: Iterable[Any],
        pooling: Poolings | None = None,
        config: ModelConfig | None = None,
        *,
        out: PathLike | None = None,
        key: str | None = None,
        levels: int | Literal["auto"] = 0,
        options: VolumeOptions | None = None,
        overwrite: bool = False,
        stack: bool = False,
        anonymous: bool = False,
        concat: bool = False,
        masks: Iterable[Any] | None = None,
        regions: Any = None,
        offsets: Any = None,
        mask_key: str | None = None,
        regions_key: str | None = None,
        offsets_key: str | None = None,
        id_key: str | None = None,
    ) -> Batch:
        """Records a job for each input. A bad input fails its own job only.

        `out` is a folder, or with `stack` the one file that gets a row for each input. With
        `concat`, each gives many rows. Without `out`, `results()` then returns the matrix.
        `masks` has one for each input, while `regions` and `offsets` hold for them all.
        """
        config, place = require_config(config), out_path(out)
        keys = array_keys(
            mask_key=mask_key, regions_key=regions_key, offsets_key=offsets_key, id_key=id_key
        )
        like = common_arguments(pooling, key, levels, overwrite, options, keys, masks is not None)
        like = like._replace(regions=regions, offsets=offsets)
        if like.options.in_place and place is not None:
            raise ParameterMismatch("in_place takes no out")
        stack = flag("stack", stack) | flag("concat", concat)
        if id_key and not (stack and place):
            raise ParameterMismatch("id_key goes with stack or concat, and with out")
        expected = count_of(inputs)
        if expected > MAX_BATCH_JOBS:
            raise too_many_jobs()
        jobs: Iterable[Arguments] = jobs_like(inputs, like, flag("anonymous", anonymous))
        if masks is not None:
            jobs = with_masks(jobs, masks, anonymous)
        if is_pattern(key):
            jobs = list(by_key(jobs)) if isinstance(jobs, Sequence) else by_key(jobs)
        if place is not None or stack:
            jobs = placed(jobs, place, stack=stack, concat=concat)
        expected = len(jobs) if isinstance(jobs, Sequence) else expected
        submission = Submission(self._session, config, expected=expected)
        submission.add_all(jobs)
        return Batch(self._session, submission.collector)

    def stream(
        self,
        inputs: Iterable[Any],
        pooling: Poolings,
        config: ModelConfig | None = None,
        *,
        key: str | None = None,
        ordered: bool = True,
        anonymous: bool = False,
        mask_key: str | None = None,
        regions_key: str | None = None,
        offsets_key: str | None = None,
    ) -> Iterator[Outcome]:
        """Yields an outcome for each input, lazily and in bounded memory, however many there are.

        Closing the iterator early cancels the jobs that it had sent ahead.

        >>> arrays = (np.arange(n) for n in (2, 4))
        >>> [outcome.output for outcome in client.stream(arrays, Pooling("max", 2))]
        [array([1]), array([1, 3])]
        """
        config, expected = require_config(config), count_of(inputs)
        keys = {"mask_key": mask_key, "regions_key": regions_key, "offsets_key": offsets_key}
        jobs = streamed_jobs(inputs, pooling, key=key, anonymous=anonymous, **keys)
        return Stream(self._session, config, expected, ordered=ordered).outcomes(jobs)

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Array:
        """An array to fill. The workers of `local` read it where it lies, with no copy.

        So leave it unchanged until its jobs have finished.
        """
        like = np.broadcast_to(np.empty((), dtype), shape)
        shm_pool = self._session.shm_pool
        is_plain = like.size and not like.dtype.hasobject
        memory = shm_pool.for_user(like.nbytes) if shm_pool and is_plain else None
        if memory is None:
            return np.empty(like.shape, dtype)
        return memory.view(like.dtype).reshape(like.shape)

    def job(self, id: str) -> Job:
        """The job with this id, whoever submitted it. An unknown one has status NOT_FOUND."""
        return job_of(self._session.server, require_id(id))

    def batch(self, id: str) -> Batch:
        """The batch with this id, whoever submitted it."""
        return batch_of(self._session, require_id(id))

    def query(
        self, pooling: Pooling, shape: Sequence[int], dtype: Any, config: ModelConfig | None = None
    ) -> Query:
        """A job's `.status`, `.message`, `.output_shape` and live `.devices`, without running it.

        >>> client.query(Pooling("max", 2), (8, 3, 64, 64), "float32").output_shape
        (8, 3, 32, 32)
        """
        live = (worker.device for worker in self.workers())
        return ask(require_pooling(pooling), shape, dtype, require_config(config), live)

    def workers(self) -> list[Worker]:
        """The live workers, each with `.name`, `.device`, `.pid`, `.slots` and `.busy`."""
        return live_workers(self._session.server)

    def close(self) -> None:
        """Disconnects. The jobs of a `connect` client go on; `local`'s processes are stopped."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._url,)

    def __repr__(self) -> str:
        return f"<Client of Redis at {self._session.server.address}>"

    def _open_session(self) -> Session:
        return Session(self._url)


class _LocalClient(Client):
    """Sends large arrays through shared memory, and stops its fleet when it is closed."""

    def __init__(self, fleet: LocalFleet) -> None:
        self._fleet = fleet
        fleet.await_workers()
        super().__init__(fleet.url)

    def close(self) -> None:
        super().close()
        self._fleet.stop()
        self._session.server.ended = "this poolq.local() is closed; get results inside its block"
        shared_memory.forget_removed()

    def _open_session(self) -> Session:
        return Session(self._url, self._fleet.shared_folder)
