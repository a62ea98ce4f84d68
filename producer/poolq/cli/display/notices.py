"""What the command line says about a job before it runs."""

from poolq.cli.display.terminal import say
from poolq_shared.jobs.prepare import Checked


class FloorNotice:
    """Says once that windows stop short of an edge which ceil mode would reach."""

    def __init__(self) -> None:
        self._said = False

    def __call__(self, job: Checked) -> None:
        pooling = job.pooling
        if self._said or pooling.ceil_mode or pooling.output_size or isinstance(pooling.pad, str):
            return
        plan = job.plans[0]
        dropped = {
            f"axis {plan.layout[at] if plan.layout else at}": axis.size - axis.reach(0, axis.out)[1]
            for at, axis in plan.axes.items()
            if axis.bounds(axis.out, axis.out + 1)[0] < axis.size
        }
        if edges := ", ".join(f"{count} on {name}" for name, count in dropped.items() if count):
            say(f"{job.order.x}: floor mode drops edge elements ({edges}); --ceil-mode keeps them.")
            self._said = True
