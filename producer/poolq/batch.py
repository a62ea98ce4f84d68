"""`Batch`: the handle of many jobs."""

import operator
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import numpy as np

from poolq.collect.collector import Collector
from poolq.collect.outcome_reader import deadline_after
from poolq.handle import Handle, shared_session
from poolq.job import Job, parse_id, value_of
from poolq.outcome import Outcome
from poolq.progress import progress_bar
from poolq.submit.retry import resubmit_failed
from poolq.submit.session import Session
from poolq_shared.errors import NotFound, ResultNotReady
from poolq_shared.ledger import batches
from poolq_shared.ledger.connection import outages_until
from poolq_shared.status import StatusCode


def batch_of(session: Session, id: str) -> "Batch":
    batch, index = parse_id(id)
    return Batch(session, Collector(session.server, batch if index is None else id))


def _unpickle(url: str, id: str) -> "Batch":
    return batch_of(shared_session(url), id)


class Batch(Handle):
    """The jobs of one `Client.map`, numbered as their inputs were.

    >>> batch = client.map([np.arange(4), np.arange(2)], Pooling("max", 2))
    >>> batch.results(timeout=30)
    [array([1, 3]), array([1])]
    """

    def __init__(self, session: Session, collector: Collector) -> None:
        self._session = session
        self._collector = collector

    @property
    def id(self) -> str:
        """What `Client.batch` takes, in any process."""
        return self._collector.batch

    def wait(self, timeout: float | None = None, progress: bool = False) -> StatusCode:
        """Blocks until every job ends. Gives OK, the first failure by index, or RESULT_NOT_READY.

        `progress` draws a bar on standard error, or in a notebook's cell.
        """
        collector, deadline = self._collector, deadline_after(timeout)
        try:
            if not collector.await_all_recorded(deadline, f"batch {self.id}"):
                return StatusCode.RESULT_NOT_READY
            with progress_bar(len(self), shown=progress) as advance:

                def done() -> bool:
                    advance(len(collector.records), "")
                    return len(collector.records) >= collector.size

                if not collector.wait(done, deadline, f"batch {self.id}"):
                    return StatusCode.RESULT_NOT_READY
        except NotFound:
            return StatusCode.NOT_FOUND
        return collector.conclude()

    def outcomes(self, ordered: bool = True, timeout: float | None = None) -> Iterator[Outcome]:
        """Yields each outcome, by index or as it comes. `timeout` is for all of them together."""
        deadline = deadline_after(timeout)
        if not self._collector.await_all_recorded(deadline, f"batch {self.id}"):
            raise ResultNotReady(f"batch {self.id} is still being submitted")
        return (self._outcome_at(position, ordered, deadline) for position in range(len(self)))

    def results(self, timeout: float | None = None) -> Any:
        """A list of every output, by index; or the matrix, of a stack that has no `out`.

        Raises the error of the first job that failed.
        """
        outputs = [value_of(outcome) for outcome in self.outcomes(timeout=timeout)]
        if (concat := self._collector.gives_rows) is None:
            return outputs
        if not concat:
            return np.stack(outputs)
        return np.concatenate([rows for rows in outputs if len(rows)] or outputs[:1])

    def cancel(self) -> int:
        """Cancels the jobs that have no outcome yet, and returns how many."""
        return batches.cancel_batch(self._collector.server, self.id)

    def retry_failed(self) -> "Batch":
        """A new batch of the jobs that have failed so far, in order. Cancelled ones are left.

        An output that failed only to be written is written now, and is no part of the new batch.
        A stack is finished first, and then gains the rows of the new batch.
        """
        self.wait(0)
        if self._collector.is_stack:
            self.wait()
        self._collector.write_files(range(len(self)), again=True)
        return Batch(self._session, resubmit_failed(self._session, self._collector))

    def __len__(self) -> int:
        if not self._collector.size:
            self._collector.confirm(f"batch {self.id}")
        return self._collector.size

    def __getitem__(self, index: int) -> Job:
        index, size = operator.index(index), len(self)
        if not -size <= index < size:
            raise IndexError(f"batch {self.id} has {size} jobs, so no job {index}")
        return Job(self._collector, index % size)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._results_later().__await__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._session.server.url, self.id)

    def __repr__(self) -> str:
        return f"<Batch {self.id} of {self._collector.size} jobs>"

    async def _results_later(self) -> Any:
        from poolq.collect.waiter import shared_waiter

        async with shared_waiter(self._collector.server) as waiter:
            await waiter.until_finished(self._collector)
            return await waiter.in_thread(self.results)

    def _is_ready(self, position: int, ordered: bool) -> bool:
        collector = self._collector
        return (
            position in collector.records if ordered else position < len(collector.records.arrivals)
        )

    def _outcome_at(self, position: int, ordered: bool, deadline: float) -> Outcome:
        collector, name = self._collector, f"batch {self.id}"
        if not collector.wait(partial(self._is_ready, position, ordered), deadline, name):
            first = next((i for i in range(len(self)) if i not in collector.records), position)
            reason = batches.pending_reason(collector.server, self.id, first)
            raise reason or ResultNotReady(f"{name} is not finished")
        index = position if ordered else collector.records.arrivals[position]
        if collector.has_collected(index):
            return collector.glance(index)
        with outages_until(deadline):
            return collector.outcome(index, with_neighbours=True)
