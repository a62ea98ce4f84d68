"""A progress bar on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float, str], None]


@contextmanager
def progress_bar(total: int, *, shown: bool) -> Iterator[Advance]:
    """Gives a function to call with the number of finished jobs, and a note."""
    if not shown:
        yield lambda finished, note: None
        return
    # rich takes longer to load than a small job takes to run.
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("jobs {task.description}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda finished, note: bar.update(task, completed=finished, description=note)
