"""`CommandClient`: a `Client` with the further calls that the command line needs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

from poolq.batch import Batch
from poolq.client import Client
from poolq.collect.collector import Collector
from poolq.job import parse_id
from poolq.outcome import Outcome
from poolq.submit.submission import Submission
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import PoolqError, ResultNotReady
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.jobs.prepared import PreparedJob
from poolq_shared.ledger import batches
from poolq_shared.mapped import Mapped
from poolq_shared.status import StatusCode

OnPrepared = Callable[[PreparedJob], None]


class CommandClient(Client):
    def run(
        self,
        jobs: Sequence[Arguments],
        config: ModelConfig,
        on_prepared: OnPrepared,
        watch: Callable[[str], AbstractContextManager[None]],
    ) -> tuple[str, Sequence[Outcome]]:
        """The batch's id and outcomes. An interruption cancels the rest: nobody would write it."""
        submission = Submission(self._session, config, expected=len(jobs), on_prepared=on_prepared)
        batch = Batch(self._session, submission.collector)
        with watch(batch.id), submission.dropped_on_error():
            submission.add_all(jobs)
            if batch.wait() == StatusCode.NOT_FOUND:
                submission.collector.confirm(f"batch {batch.id}")
            return batch.id, Mapped(
                lambda at, _: submission.collector.outcome(at), range(len(batch))
            )

    def detach(
        self,
        jobs: Sequence[Arguments],
        config: ModelConfig,
        on_prepared: OnPrepared,
        check: Callable[[list[PreparedJob], int], None],
    ) -> str:
        """Records a batch, unless `check` raises at its jobs and the room that Redis has."""
        submission = Submission(self._session, config, expected=len(jobs), on_prepared=on_prepared)
        ready: list[Arguments | PreparedJob] = [*jobs]
        to_run = []
        for index, arguments in enumerate(submission.look_ahead(jobs)):
            preparing = submission.prepare(arguments)
            with suppress(PoolqError), preparing as job:  # A bad input fails as a job.
                to_run += [] if job.is_done else [job]
                if job.is_done or job.writes or (job.reads and not job.tile_memory):
                    ready[index] = job  # Its file need not be opened again.
        check(to_run, max(self._session.free_room(), 0))
        submission.add_all(ready, is_looked_up=True)
        if any(job.room for job in to_run):
            batches.note(self._session.server, submission.collector.batch, "uncollected", "1")
        return submission.collector.batch

    def write_files(self, id: str, deadline: float) -> tuple[list[Outcome], bool]:
        """Waits for a batch or a job, and writes its files as they come. Arrays stay in Redis.

        Returns the outcomes, and whether they are the rows of a stack that is written.
        """
        batch, index = parse_id(id)
        collector, written = Collector(self._session.server, batch), 0

        def finished() -> bool:
            nonlocal written
            collector.write_files(collector.records.arrivals[written:])
            written = len(collector.records.arrivals)
            return written >= collector.size if index is None else index in collector.records

        is_recorded = index is not None or collector.await_all_recorded(deadline, id)
        if not is_recorded or not collector.wait(finished, deadline, id):
            raise ResultNotReady(f"{id} has not finished yet; it goes on")
        outcomes = list(map(collector.glance, range(collector.size) if index is None else [index]))
        faults = (each.index for each in outcomes if each.status == StatusCode.GENERAL_ERROR)
        # One of a job that its worker finished is a file that could not be written here.
        if index is None and all(collector.records[at][0].status for at in faults):
            batches.note(collector.server, batch, "uncollected", "")
        return outcomes, collector.is_stack
