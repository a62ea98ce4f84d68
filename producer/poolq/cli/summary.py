"""Tells how a command's jobs ended."""

import json
from collections.abc import Sequence
from typing import Any

from poolq.cli.terminal import printable, say
from poolq.outcome import Outcome

_FAILURES_SHOWN = 20


def summarize(outcomes: Sequence[Outcome], batch: str | None, *, as_json: bool) -> int:
    """Prints the summary, and returns the exit status."""
    failed = [outcome for outcome in outcomes if outcome.status]
    for outcome in failed[:_FAILURES_SHOWN]:
        say(f"[ {outcome.status.name} ] {outcome.message}")
    if len(failed) > _FAILURES_SHOWN:
        say(f"... and {len(failed) - _FAILURES_SHOWN} more, which --json lists")
    done = len(outcomes) - len(failed)
    if as_json:
        jobs = [_as_json(outcome) for outcome in outcomes]
        print(json.dumps({"batch": batch, "ok": done, "failed": len(failed), "jobs": jobs}))
    elif len(outcomes) == done == 1:
        print(printable(f"Wrote {outcomes[0].output}"))
    else:
        print(f"{done} of {len(outcomes)} jobs OK")
    return int(bool(failed))


def _as_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "index": outcome.index,
        "status": outcome.status.name,
        "message": outcome.message,
        "output": outcome.output and str(outcome.output),
        "worker": outcome.worker,
        "device": outcome.device,
        "attempts": outcome.attempts,
    }
