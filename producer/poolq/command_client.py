"""Runs a command's orders through the queue."""

from collections.abc import Sequence
from contextlib import suppress

import click

from poolq.batch import Batch
from poolq.cli.display.notices import FloorNotice
from poolq.cli.display.terminal import human_bytes, printable, say
from poolq.cli.display.watching import watching
from poolq.monitor.batch_status import Survey
from poolq.outcome import Outcome
from poolq.submit.routes import Route, blueprint_for, choose_route, room_for
from poolq.submit.session import Session
from poolq.submit.submission import Submission
from poolq.submit.worker_view import Audience
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.errors import PoolqError
from poolq_shared.jobs.arguments import Order
from poolq_shared.jobs.prepare import Checked, opened
from poolq_shared.jobs.recipe import is_done, target_of
from poolq_shared.ledger import batches


def run_queued(url: str, orders: Sequence[Order], config: ModelConfig) -> tuple[str, list[Outcome]]:
    """The batch's id and outcomes. An interruption cancels the rest, as nobody would write it."""
    session = Session(url)
    submission = Submission(session, config, expected=len(orders), on_checked=FloorNotice())
    tracker = submission.tracker
    with watching(session.server, tracker.batch, len(orders)), submission.dropped_on_error():
        submission.add_all(orders)
        return tracker.batch, list(Batch(session, tracker).outcomes())


def run_detached(url: str, orders: Sequence[Order], config: ModelConfig) -> str:
    """The batch's id, once all of it is recorded."""
    session = Session(url)
    needed, free = _room_needed(session, orders, config), max(session.free_room(), 0)
    if needed > free:
        raise click.UsageError(
            f"--detach would leave {human_bytes(needed)} in Redis, which has room for "
            f"{human_bytes(free)}. Leave it out, or start workers that "
            "--allow the inputs and the outputs."
        )
    submission = Submission(session, config, expected=len(orders), on_checked=FloorNotice())
    submission.add_all(orders)
    if needed:
        batches.note(session.server, submission.tracker.batch, "uncollected", "1")
    standing = Survey(session.server).of(submission.tracker.batch)
    if standing is not None and standing.unserved:
        say(f"It will wait: {standing.unserved}")
    return submission.tracker.batch


def _room_needed(session: Session, orders: Sequence[Order], config: ModelConfig) -> int:
    configs = {order.config or config for order in orders}
    audiences, needed = {each: Audience(session.server, each) for each in configs}, 0
    for order in orders:
        own = order.config or config
        with suppress(PoolqError), opened(order) as job:  # A bad input fails as a job.
            if not ((target := target_of(job, own)) and is_done(target)):
                route = choose_route(job, audiences[own], session.most_room)
                needed += room_for(job, route)
                _refuse_a_streamed_pyramid(job, route)
    return needed


def _refuse_a_streamed_pyramid(job: Checked, route: Route) -> None:
    if job.order.levels <= 1 or route.writes or blueprint_for(job, route).steps()[1].is_one_tile:
        return
    raise click.UsageError(
        f"--detach cannot leave the pyramid of {printable(job.order.x)} to workers, as each level "
        "is streamed in turn. Leave it out, or start workers that --allow the input and the output."
    )
