"""Tells how a batch stands while a command waits for it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from poolq.cli.display.terminal import say
from poolq.monitor.batch_status import Survey
from poolq.progress import Advance, progress_bar
from poolq_shared.errors import PoolqError
from poolq_shared.ledger.connection import Server, outages_until

_LOOK_SECONDS = 0.5


@contextmanager
def watching(server: Server, batch: str, total: int) -> Iterator[None]:
    """Looks from a thread, since the command may be held up in a file or in a wait for room."""
    done = threading.Event()
    with progress_bar(total, shown=sys.stderr.isatty()) as advance:
        thread = threading.Thread(target=_watch, args=(server, batch, advance, done), daemon=True)
        thread.start()
        try:
            yield
            advance(total, "")
        finally:
            done.set()


def _watch(server: Server, batch: str, advance: Advance, done: threading.Event) -> None:
    survey, said = Survey(server), None
    while not done.wait(_LOOK_SECONDS):
        with suppress(PoolqError), outages_until(0):  # The command reports an outage itself.
            if (standing := survey.of(batch)) is None or done.is_set():
                continue
            tiles = f"({standing.tiles_finished}/{standing.tiles} tiles)" if standing.tiles else ""
            advance(standing.progress, tiles)
            if standing.unserved and standing.unserved != said:
                say(f"Batch {batch} is waiting: {standing.unserved}")
            said = standing.unserved
