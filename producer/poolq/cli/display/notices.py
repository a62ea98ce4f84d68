"""What the command line says of its jobs before they run."""

from poolq.cli.display.terminal import say
from poolq_shared.jobs.meaning import loss_notice
from poolq_shared.jobs.prepared import PreparedJob


class Notices:
    """Says each kind of thing once, of the first job that it holds for."""

    def __init__(self) -> None:
        self._said: set[object] = set()

    def __call__(self, job: PreparedJob) -> None:
        name = job.arguments.x
        if "floor" not in self._said and (edges := _dropped_edges(job)):
            say(f"{name}: floor mode drops edge elements ({edges}); --ceil-mode keeps them.")
            self._said.add("floor")
        options, rank = job.arguments.options, len(job.plans[-1].pooled)
        for flag, sizes in ("--chunks", options.chunks), ("--shards", options.shards):
            if flag not in self._said and isinstance(sizes, tuple) and len(sizes) == 1 < rank:
                each = ",".join(map(str, sizes * rank))
                say(f"{flag} {sizes[0]} is for the last axis alone; for {rank} axes, give {each}.")
                self._said.add(flag)
        if not job.is_done and (notice := loss_notice(job)) and notice not in self._said:
            say(f"{name}: {notice}.")
            self._said.add(notice)


def _dropped_edges(job: PreparedJob) -> str:
    """Where windows stop short of an edge which ceil mode would reach."""
    pooling, plan = job.pooling, job.plans[0]
    if pooling.ceil_mode or pooling.output_size or isinstance(pooling.pad, str):
        return ""
    dropped = {
        f"axis {plan.layout[at] if plan.layout else at}": axis.size - axis.reach(0, axis.out)[1]
        for at, axis in plan.axes.items()
        if axis.bounds(axis.out, axis.out + 1)[0] < axis.size
    }
    return ", ".join(f"{count} on {name}" for name, count in dropped.items() if count)
