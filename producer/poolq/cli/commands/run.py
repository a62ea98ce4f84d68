"""`poolq run` and `poolq submit`."""

from collections.abc import Sequence
from typing import Any

import click

from poolq.cli import options
from poolq.cli.display.notices import Notices
from poolq.cli.display.summary import announce, summarize
from poolq.cli.display.terminal import say
from poolq.cli.inputs import input_options, read_jobs, with_outputs
from poolq.cli.manifest import report
from poolq.direct_files import run_direct
from poolq.outcome import Outcome
from poolq_shared.config.devices import CPU
from poolq_shared.config.model_config import ModelConfig, config_to_dict
from poolq_shared.config.worker_settings import resolve_url
from poolq_shared.errors import ParameterMismatch
from poolq_shared.host.selection import local_devices
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.outputs import records
from poolq_shared.pooling.effort import pays_on_gpu
from poolq_shared.storage import real_of
from poolq_shared.storage.locations import locate

_DIRECT_SETTINGS = {"device", "num_threads", "num_streams"}

_job_options = options.together(
    input_options,
    click.option("-o", "--out", help="A file for one input or for --stack, or a folder."),
    click.option("--overwrite", is_flag=True, help="Replace outputs that poolq did not write."),
    click.option(
        "--report",
        type=locate,
        metavar="FILE",
        help="List each job's status in a .csv or .jsonl, which --manifest reads back.",
    ),
    options.pooling_options,
    options.config_options,
    click.option("--profile", is_flag=True, help="Show where the time went, stage by stage."),
    options.json_option,
)


@click.command()
@_job_options
@click.option("--direct", is_flag=True, help="Pool in this process, with no queue.")
def run(direct: bool, **flags: Any) -> int:
    """Pool files on this host, through a private Redis and workers.

    INPUTS are files, folders or quoted patterns. Run it again to do only what is missing.
    """
    jobs, config = _read_flags(flags)
    configs = dict.fromkeys(
        each.config or config for each in (jobs if flags["manifest"] else jobs[:1])
    )
    devices = list(dict.fromkeys(device for each in configs for device in local_devices(each)))
    if not direct:
        from poolq.cli.private_queue import run_privately

        if not any(each.devices for each in configs) and not _is_heavy(
            jobs if flags["manifest"] else jobs[:1]
        ):
            devices = [CPU]
        if ran := run_privately(jobs, config, devices, needs_all=len(configs) > 1):
            return _conclude(flags, jobs, config, *ran)
        say("No Redis 7 or later is installed, so this runs direct, with no queue.")
    given = {name for each in configs for name in config_to_dict(each)}
    if unused := sorted(given - _DIRECT_SETTINGS):
        say(f"With no queue, these settings do nothing: {', '.join(unused)}.")
    return _conclude(flags, jobs, config, None, run_direct(jobs, config, Notices()))


@click.command()
@_job_options
@click.option("--detach", is_flag=True, help="Print the batch's id and exit; see poolq wait.")
@options.redis_option
def submit(redis: str | None, detach: bool, **flags: Any) -> int:
    """Pool files on the workers of a Redis, and wait for them.

    INPUTS are files, folders or quoted patterns. Run it again to do only what is missing.
    """
    from poolq.cli import queued

    if detach and (flags["report"] or flags["profile"]):
        raise click.UsageError("--report and --profile need the outcomes, so not --detach.")
    jobs, config = _read_flags(flags)
    url = resolve_url(redis)
    if detach:
        return announce(queued.detach(url, jobs, config), as_json=flags["as_json"])
    return _conclude(flags, jobs, config, *queued.run(url, jobs, config))


def _is_heavy(jobs: Sequence[Arguments]) -> bool:
    poolings = {each for job in jobs for each in job.siblings or [job.pooling] if each}
    return any(map(pays_on_gpu, poolings))


def _read_flags(flags: dict[str, Any]) -> tuple[Sequence[Arguments], ModelConfig]:
    with options.as_usage_error():
        jobs = with_outputs(read_jobs(flags), flags)
        if (path := flags["report"]) is not None:
            report.check(path, overwrite=flags["overwrite"])
            inputs = (real_of(each.x) for each in jobs if not each.options.as_volume)
            if records.existing(path) and real_of(path) in inputs:
                raise ParameterMismatch(f"the report {path} is an input; choose another name")
    return jobs, options.config_from(flags)


def _conclude(
    flags: dict[str, Any],
    jobs: Sequence[Arguments],
    config: ModelConfig,
    batch: str | None,
    outcomes: Sequence[Outcome],
) -> int:
    if flags["report"] is not None:
        report.write(flags["report"], jobs, outcomes, config, stacked=flags["stack"])
    return summarize(
        outcomes, batch, is_stack=flags["stack"], as_json=flags["as_json"], profile=flags["profile"]
    )
