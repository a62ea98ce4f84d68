"""A program that a test runs, with a folder and a log of its own."""

import fcntl
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from poolq.local_fleet.fleet import START_SECONDS, socket_base
from poolq.testing import reaper
from poolq_shared.errors import GeneralError

T = TypeVar("T")


class Program:
    """Neither its processes nor its folder outlive `close`, or the process that made it."""

    process: subprocess.Popen[bytes]

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="poolq-test-", dir=socket_base()))
        self._last_log: str | None = None
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the test alone.
        )

    def start(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        """Starts the program, or starts it again after `kill`."""
        with (self.folder / reaper.LOG).open("ab") as log:
            fcntl.flock(log, fcntl.LOCK_SH)
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env={**os.environ, "TMPDIR": str(self.folder), **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        assert self._reaper.stdin is not None
        self._reaper.stdin.write(b"%d\n" % self.process.pid)

    def wait_for(self, ready: Callable[[], T | None], failure: str) -> T:
        """Repeats `ready` until it gives something. If the program ends first, raises `failure`."""
        deadline = time.monotonic() + START_SECONDS
        while (code := self.process.poll()) is None and time.monotonic() < deadline:
            if found := ready():
                return found
            time.sleep(0.01)
        end = f"is not ready after {START_SECONDS} s" if code is None else f"exited with {code}"
        raise GeneralError(f"{failure}. It {end}, and wrote:\n{self.log}")

    @property
    def log(self) -> str:
        if self._last_log is not None:
            return self._last_log
        return (self.folder / reaper.LOG).read_text(errors="replace")

    def kill(self) -> None:
        if self.process.returncode is None:
            reaper.crash(self.process.pid)
            self.process.wait()

    def close(self) -> None:
        if self._reaper.returncode is not None:
            return
        if hasattr(self, "process"):
            self.kill()
            self._last_log = self.log
        self._reaper.communicate(b"\n")  # A forked child may be keeping the pipe open.
