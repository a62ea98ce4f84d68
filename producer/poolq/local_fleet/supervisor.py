"""Owns the processes and folders of `poolq.local()`, and removes them when its owner is gone.

It is run as a script and imports nothing of poolq's, so it starts in milliseconds. It reads one
line of JSON that says what to start. Any further input, or the end of it, stops everything.
"""

import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

# A child that the owner forked keeps the pipe open, so the owner itself is watched too.
_WATCH_SECONDS = 0.2
_GRACE_SECONDS = 1
_PR_SET_CHILD_SUBREAPER = 36


def _start(spec: dict[str, Any]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        spec["command"],
        env=os.environ | spec["environment"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Ends a process and all that it started.

    Celery's pool has a helper that removes its semaphores from /dev/shm once the rest are dead.
    It ignores SIGTERM, so it gets a moment to do that.
    """
    process.kill()
    process.wait()
    _signal_group(process, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-process.pid, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    _signal_group(process, signal.SIGKILL)
                time.sleep(0.002)


def _supervise(order: dict[str, Any], processes: list[subprocess.Popen[bytes]]) -> None:
    processes.extend(_start(spec) for spec in order["processes"])
    while os.getppid() == order["owner"] and not select.select([0], [], [], _WATCH_SECONDS)[0]:
        for position, (process, spec) in enumerate(zip(processes, order["processes"], strict=True)):
            if process.poll() is None:
                continue
            if process.returncode > 0:  # It refused to start, and would again.
                return
            _kill(process)
            processes[position] = _start(spec)


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans become our children.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    with open(0, "rb", buffering=0, closefd=False) as pipe:
        order = json.loads(pipe.readline() or "null")
    if order is None:
        return
    processes: list[subprocess.Popen[bytes]] = []
    made = []
    try:
        for folder in order["folders"]:
            Path(folder).mkdir(mode=0o700)
            made.append(folder)
        _supervise(order, processes)
    finally:
        for process in reversed(processes):
            _kill(process)
        for folder in made:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
