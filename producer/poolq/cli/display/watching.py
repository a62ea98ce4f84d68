"""What a command says while its jobs are submitted and run."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from poolq.cli.display.terminal import say
from poolq.monitor.batch_status import Monitor
from poolq.progress import Advance, progress_bar

_LOOK_SECONDS = 0.5


@contextmanager
def watching(monitor: Monitor, batch: str, total: int) -> Iterator[None]:
    """Looks from a thread, since the command may be held up in a file or in a wait for room."""
    done = threading.Event()
    with progress_bar(total, shown=sys.stderr.isatty()) as advance:
        thread = threading.Thread(target=_watch, args=(monitor, batch, advance, done), daemon=True)
        thread.start()
        try:
            yield
            advance(total, "")
        finally:
            done.set()


def _watch(monitor: Monitor, batch: str, advance: Advance, done: threading.Event) -> None:
    said = None
    while not done.wait(_LOOK_SECONDS):
        if (status := monitor.glance(batch)) is None or done.is_set():
            continue
        tiles = f"({status.tiles_finished}/{status.tiles} tiles)" if status.tiles else ""
        advance(status.progress, tiles)
        if status.unserved and status.unserved != said:
            say(f"Batch {batch} is waiting: {status.unserved}")
        said = status.unserved
