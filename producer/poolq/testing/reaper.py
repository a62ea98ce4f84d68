"""Ends one program of a test and removes its folder, even if the test's process is killed.

It is run as a script and imports nothing of poolq's, so it starts in milliseconds. Each line of its
input is the program's latest pid. An empty line, or the end of the input, sets it to work.
"""

import fcntl
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

# The program and all that it starts write to this file, and so hold a lock on it until they exit.
LOG = "log"
# Celery's pool has a helper that takes milliseconds to remove its semaphores from /dev/shm.
_GRACE_SECONDS = 2


def signal_group(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, number)


def crash(pid: int) -> None:
    """Kills a group's leader. SIGTERM ends the others, but for the helper, which ignores it."""
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    signal_group(pid, signal.SIGTERM)
    signal_group(pid, signal.SIGCONT)


def _all_exit(folder: Path, seconds: float) -> bool:
    """Unlike a signal, the lock is deceived neither by a zombie nor by a pid that was reused."""
    deadline = time.monotonic() + seconds
    with (folder / LOG).open() as log:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.002)


def main() -> None:
    folder, pid = Path(sys.argv[1]), 0
    while line := sys.stdin.readline().strip():
        pid = int(line)
    if pid and not _all_exit(folder, 0):
        crash(pid)
        if not _all_exit(folder, _GRACE_SECONDS):
            signal_group(pid, signal.SIGKILL)
            _all_exit(folder, _GRACE_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
