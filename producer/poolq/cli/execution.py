"""Runs a command's orders, through the queue or in this process."""

import sys
from collections.abc import Sequence

from poolq.batch import Batch
from poolq.cli.terminal import say
from poolq.direct import run_here
from poolq.intake import Order, check
from poolq.outcome import Outcome
from poolq.progress import progress_bar
from poolq.session import Session
from poolq.submission import Submission
from poolq_shared import formats
from poolq_shared.config import ModelConfig
from poolq_shared.errors import PoolqError
from poolq_shared.ledger.fleet import live_workers
from poolq_shared.profile import Profile, Stopwatch, profile_of
from poolq_shared.routing import unserved_advice
from poolq_shared.status import StatusCode


def run_queued(url: str, orders: Sequence[Order], config: ModelConfig) -> tuple[str, list[Outcome]]:
    """The batch's id and outcomes. An interruption cancels the rest, as nobody would write it."""
    session = Session(url)
    if advice := unserved_advice(
        config, (worker.device for worker in live_workers(session.server))
    ):
        say(f"Waiting: {advice}")
    submission = Submission(session, config, expected=len(orders))
    tracker, outcomes = submission.tracker, []
    with (
        progress_bar(len(orders), shown=sys.stderr.isatty()) as advance,
        submission.all_or_nothing(),
    ):
        for order in orders:
            submission.add(order)
            advance(len(tracker.records))
        submission.finish()
        for outcome in Batch(session, tracker).outcomes(ordered=False):
            outcomes.append(outcome)
            advance(len(tracker.records))
    return tracker.batch, sorted(outcomes, key=lambda outcome: outcome.index)


def run_direct(orders: Sequence[Order], config: ModelConfig) -> list[Outcome]:
    outcomes = []
    with progress_bar(len(orders), shown=sys.stderr.isatty()) as advance:
        for index, order in enumerate(orders):
            try:
                profile = _write_here(order, config)
                outcomes.append(Outcome(index, StatusCode.OK, output=order.out, profile=profile))
            except PoolqError as error:
                outcomes.append(Outcome(index, error.status, error.message))
            advance(index + 1)
    return outcomes


def _write_here(order: Order, config: ModelConfig) -> Profile:
    assert order.out is not None
    watch = Stopwatch()
    _, resolved, inputs, _ = check(order)
    load = watch.stage("load", "file")
    arrays, profile = run_here(resolved, inputs, config)
    watch = Stopwatch()
    formats.write(order.out, arrays, overwrite=order.overwrite)
    return profile_of(*profile, load, watch.stage("store", "file"))
