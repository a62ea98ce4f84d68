"""The owner's end of `supervisor.py`."""

import atexit
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from poolq.local_fleet import supervisor
from poolq_shared.errors import GeneralError

T = TypeVar("T")

# A worker takes a few seconds on an idle host, and far longer on a shared one.
_START_SECONDS = 120
# A socket's path may have 107 bytes, of which poolq's own part takes 35.
_LONGEST_BASE = 70


class Process(NamedTuple):
    pid: int
    folder: Path

    def poll(self) -> int | None:
        """Its exit code, as `subprocess` gives it."""
        with suppress(OSError, ValueError):
            return int((self.folder / f"{self.pid}.exit").read_text())
        return None if self.folder.exists() else -signal.SIGKILL

    def kill(self) -> None:
        if self.poll() is None:
            supervisor.crash(self.pid)
            deadline = time.monotonic() + _START_SECONDS
            while self.poll() is None and time.monotonic() < deadline:
                time.sleep(0.002)


class Supervisor:
    """Neither its processes nor its folders outlive `stop`, or the process that made it."""

    def __init__(self, *folders: Path) -> None:
        base = tempfile.gettempdir()
        base = base if len(os.fsencode(base)) <= _LONGEST_BASE else "/tmp"
        self.folder = Path(base, f"poolq-{secrets.token_hex(8)}")
        self._owner = os.getpid()
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-I",
                "-S",
                supervisor.__file__,
                str(self._owner),
                self.folder,
                *folders,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is for the owner alone.
        )
        atexit.register(self.stop)

    def start(
        self,
        command: Sequence[object],
        env: Mapping[str, str] | None = None,
        *,
        log: Path | None = None,
    ) -> Process:
        """With no `log`, it writes to standard error, and is started again if it is killed."""
        spec = {
            "command": list(map(str, command)),
            "environment": {**os.environ, "TMPDIR": str(self.folder), **(env or {})},
            "folder": f"/proc/{self._owner}/cwd",
            "log": log and str(log),
            "restart": log is None,
        }
        assert self._process.stdout is not None
        with suppress(BrokenPipeError, ValueError):
            print(json.dumps(spec), file=self._process.stdin, flush=True)
            return Process(int(self._process.stdout.readline()), self.folder)
        raise GeneralError(f"{command[0]} did not start; see standard error")

    def wait_for(self, attempt: Callable[[], T | None], process: Process | None = None) -> T | None:
        """Repeats `attempt` until it gives something, or until its processes end."""
        from poolq_shared.ledger.connection import Unreachable, outages_until

        deadline, watched = time.monotonic() + _START_SECONDS, process or self._process
        while watched.poll() is None and time.monotonic() < deadline:
            with suppress(Unreachable), outages_until(0):
                if found := attempt():
                    return found
            time.sleep(0.005)
        return None

    def stop(self) -> None:
        if os.getpid() == self._owner and self._process.returncode is None:
            self._process.communicate("\n")  # A forked child may be keeping the pipe open.
        atexit.unregister(self.stop)
