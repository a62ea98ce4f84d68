"""Starts processes for its owner, and ends them and removes their folders once that is gone.

It is run as a script and imports nothing of poolq's, so it starts in milliseconds. Its arguments
are the owner's pid and the folders to make. Each line of its input describes a process in JSON,
and is answered with the pid. An empty line, or the end of the input, stops everything.
"""

import ctypes
import json
import os
import select
import shutil
import signal
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

# A child that the owner forked keeps the pipe open, so the owner itself is watched too.
_WATCH_SECONDS = 0.2
_GRACE_SECONDS = 1
_PR_SET_CHILD_SUBREAPER = 36


def signal_group(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, number)


def crash(pid: int) -> None:
    """Kills a group's leader, and has the rest of the group end.

    Celery's pool has a helper that ignores SIGTERM, and removes the pool's semaphores from
    /dev/shm once the others are dead.
    """
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    signal_group(pid, signal.SIGTERM)
    signal_group(pid, signal.SIGCONT)


def _end(pid: int) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    with suppress(ChildProcessError):  # None of the group is left, so its id may be another's.
        os.waitpid(-pid, os.WNOHANG)
        crash(pid)
        while True:
            if not os.waitpid(-pid, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    signal_group(pid, signal.SIGKILL)
                time.sleep(0.002)


def _start(spec: dict[str, Any]) -> int:
    with suppress(PermissionError):  # As under `sudo -u`. It is still where its owner started it.
        os.chdir(spec["folder"])
    files: list[Any] = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)]
    if spec["log"]:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        files += [(os.POSIX_SPAWN_OPEN, fd, spec["log"], flags, 0o600) for fd in (1, 2)]
    command, environment = spec["command"], spec["environment"]
    # A Python that was built for an old glibc, as conda's is, cannot spawn with `setsid`.
    return os.posix_spawnp(command[0], command, environment, file_actions=files, setpgroup=0)


def _reap(started: dict[int, dict[str, Any]], folder: str) -> bool:
    """Notes each exit in a file. False means that a process refused to start, and would again."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
            if pid in started:
                with open(f"{folder}/{pid}.exit", "w") as note:
                    note.write(str(code))
                if started[pid]["restart"]:
                    if code > 0:
                        return False
                    _end(pid)
                    spec = started.pop(pid)
                    started[_start(spec)] = spec
    return True


def _supervise(owner: int, started: dict[int, dict[str, Any]], folder: str) -> None:
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while os.getppid() == owner and _reap(started, folder):
        ready = select.select([0, woken], [], [], _WATCH_SECONDS)[0]
        if woken in ready:
            os.read(woken, 4096)
        if 0 in ready:
            if not (line := sys.stdin.buffer.readline().strip()):
                return
            spec = json.loads(line)
            started[pid := _start(spec)] = spec
            print(pid, flush=True)


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans become our children.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    owner, *folders = sys.argv[1:]
    started: dict[int, dict[str, Any]] = {}
    with ExitStack() as stack, suppress(BrokenPipeError):
        for folder in folders:
            os.mkdir(folder, 0o700)  # noqa: PTH102
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            _supervise(int(owner), started, folders[0])
        finally:
            for pid in reversed(started):
                _end(pid)


if __name__ == "__main__":
    main()
