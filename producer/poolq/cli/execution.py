"""Runs a command's orders through the queue."""

import math
import sys
from collections.abc import Sequence

from poolq.batch import Batch
from poolq.cli.notices import FloorNotice
from poolq.cli.terminal import say
from poolq.intake import Order
from poolq.outcome import Outcome
from poolq.progress import progress_bar
from poolq.session import Session
from poolq.submission import Submission
from poolq_shared.config import ModelConfig
from poolq_shared.ledger.fleet import live_workers
from poolq_shared.routing import unserved_advice


def run_queued(url: str, orders: Sequence[Order], config: ModelConfig) -> tuple[str, list[Outcome]]:
    """The batch's id and outcomes. An interruption cancels the rest, as nobody would write it."""
    session = Session(url)
    if advice := unserved_advice(
        config, (worker.device for worker in live_workers(session.server))
    ):
        say(f"Waiting: {advice}")
    submission = Submission(session, config, expected=len(orders), on_checked=FloorNotice())
    tracker = submission.tracker

    def finished() -> bool:
        advance(len(tracker.records))
        return len(tracker.records) >= tracker.size

    with (
        progress_bar(len(orders), shown=sys.stderr.isatty()) as advance,
        submission.all_or_nothing(),
    ):
        for order in orders:
            submission.add(order)
            advance(len(tracker.records))
        submission.finish()
        tracker.wait(finished, math.inf, f"batch {tracker.batch}")
        return tracker.batch, list(Batch(session, tracker).outcomes())
