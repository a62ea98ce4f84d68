"""Tells how a command's jobs ended."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from poolq.cli.display.terminal import printable, say, table
from poolq.monitor.batch_status import cause_of
from poolq.outcome import Outcome
from poolq_shared.outputs.records import UP_TO_DATE
from poolq_shared.profile import Stage
from poolq_shared.status import StatusCode

_LINES_SHOWN = 20
_ALIKE_SHOWN = 3


def summarize(
    outcomes: Sequence[Outcome], batch: str | None, *, as_json: bool, profile: bool = False
) -> int:
    """Prints the summary, and returns the exit status."""
    failed = [outcome for outcome in outcomes if outcome.status]
    _say_failures(failed)
    done = len(outcomes) - len(failed)
    skipped = sum(outcome.message == UP_TO_DATE for outcome in outcomes)
    if as_json:
        jobs = [_as_json(outcome, profile) for outcome in outcomes]
        cancelled = sum(outcome.status == StatusCode.INFER_CANCELLED for outcome in failed)
        counts = {"ok": done, "failed": len(failed) - cancelled, "cancelled": cancelled}
        print(json.dumps({"batch": batch, "size": len(jobs), **counts, "jobs": jobs}))
    elif len(outcomes) == done == 1 and outcomes[0].output:
        output = outcomes[0].output
        print(printable(f"{output} is up to date" if skipped else f"Wrote {output}"))
    else:
        print(f"{done} of {len(outcomes)} jobs OK", *[f"({skipped} up to date)"] * bool(skipped))
    if profile and not as_json:
        print(_profile_table(outcomes))
    return int(bool(failed))


def announce(batch: str, *, as_json: bool) -> int:
    """Only the id goes to standard output, for a script to keep."""
    say(f"Submitted. Collect it within 24 hours with: poolq wait {batch}")
    print(json.dumps({"batch": batch}) if as_json else batch)
    return 0


def _say_failures(failed: Sequence[Outcome]) -> None:
    causes = defaultdict(list)
    for outcome in failed:
        causes[cause_of(outcome.status, outcome.message)].append(outcome)
    lines: list[str] = []
    for alike in causes.values():
        texts = dict.fromkeys(f"[ {each.status.name} ] {each.message}" for each in alike)
        lines += (shown := list(texts)[: _ALIKE_SHOWN if len(failed) > _LINES_SHOWN else None])
        if len(alike) > len(shown):
            lines.append(f"... and {len(alike) - len(shown)} more like it")
    for line in lines[:_LINES_SHOWN]:
        say(line)
    if len(lines) > _LINES_SHOWN:
        say("... and more, which --json lists")


def _profile_table(outcomes: Sequence[Outcome]) -> str:
    groups = defaultdict(list)
    for outcome in outcomes:
        for stage in outcome.profile:
            groups[stage.execution_index, stage.layer_type, stage.status, stage.exec_type].append(
                stage
            )
    rows = [
        (
            *key[1:],
            len(stages),
            f"{sum(stage.real_time_us for stage in stages) / 1000:.3f}",
            f"{sum(stage.cpu_us for stage in stages) / 1000:.3f}",
        )
        for key, stages in sorted(groups.items())
    ]
    return table(("Stage", "Status", "Ran as", "Jobs", "Real ms", "CPU ms"), rows)


def _as_json(outcome: Outcome, profile: bool) -> dict[str, Any]:
    return {
        "index": outcome.index,
        "status": outcome.status.name,
        "message": outcome.message,
        "output": outcome.output and str(outcome.output),
        "worker": outcome.worker,
        "device": outcome.device,
        "attempts": outcome.attempts,
        **({"profile": list(map(_stage_as_json, outcome.profile))} if profile else {}),
    }


def _stage_as_json(stage: Stage) -> dict[str, Any]:
    return {**asdict(stage), "execution_index": stage.execution_index}
