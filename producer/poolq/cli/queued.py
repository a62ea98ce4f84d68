"""Sends a command's jobs through a queue. `run --direct` does without what this imports."""

from collections.abc import Sequence
from functools import partial

import click

from poolq.cli.display.notices import Notices
from poolq.cli.display.terminal import human_bytes, printable, say
from poolq.cli.display.watching import watching
from poolq.command_client import CommandClient
from poolq.monitor.batch_status import Monitor
from poolq.outcome import Outcome
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.jobs.prepared import PreparedJob


def detach(url: str, jobs: Sequence[Arguments], config: ModelConfig) -> str:
    batch = CommandClient(url).detach(jobs, config, Notices(), _check_detached)
    if (status := Monitor(url).glance(batch)) and status.unserved:
        say(f"It will wait: {status.unserved}")
    return batch


def run(url: str, jobs: Sequence[Arguments], config: ModelConfig) -> tuple[str, Sequence[Outcome]]:
    """The batch's id, and its outcomes."""
    watch = partial(watching, Monitor(url), total=len(jobs))
    return CommandClient(url).run(jobs, config, Notices(), watch)


def _check_detached(jobs: list[PreparedJob], free: int) -> None:
    for job in jobs:
        steps = job.blueprint().steps if job.pyramids and not job.writes else ()
        if any(step.output.to == "scratch" for step in steps):
            raise click.UsageError(
                f"--detach cannot leave the pyramid of {printable(job.arguments.x)} to workers, as "
                "its rounds are streamed in turn. Leave it out, or start workers that --allow the "
                "input and the output."
            )
    if (needed := sum(job.room for job in jobs)) > free:
        raise click.UsageError(
            f"--detach would leave {human_bytes(needed)} in Redis, which has room for "
            f"{human_bytes(free)}. Leave it out, or start workers that "
            "--allow the inputs and the outputs."
        )
