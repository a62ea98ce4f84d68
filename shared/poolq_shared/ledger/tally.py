"""What a report adds to the fleet's counters, as the ledger's scripts take it."""

from collections import Counter

from poolq_shared.wire.messages import Report


def tally_of(report: Report) -> str:
    """Names and increments in turn."""
    tally = Counter[str]()
    kinds = Counter([(result.status, result.profile) for result in report.results])
    for (status, profile), jobs in kinds.items():
        tally[f"outcomes:{status.value}"] += jobs
        for stage in () if profile is None else report.profiles[profile]:
            tally[f"microseconds:{stage.layer_type}"] += round(stage.real_time_us * jobs)
    return " ".join(f"{name} {count}" for name, count in tally.items() if count)
