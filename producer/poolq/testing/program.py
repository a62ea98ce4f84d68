"""A program that a test runs, with a folder and a log of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from poolq.local_fleet.processes import Process, Supervisor
from poolq_shared.errors import GeneralError

T = TypeVar("T")


class Program(Supervisor):
    process: Process
    _last_log: str | None = None

    def run(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        """Starts the program, or starts it again after it has ended."""
        self.process = self.start(command, env, log=self.folder / "log")

    def require(self, ready: Callable[[], T | None], failure: str) -> T:
        """Repeats `ready` until it gives something. If the program ends first, raises `failure`."""
        if found := self.wait_for(ready, self.process):
            return found
        end = "is not ready" if (code := self.process.poll()) is None else f"exited with {code}"
        raise GeneralError(f"{failure}. It {end}, and wrote:\n{self.log}")

    @property
    def log(self) -> str:
        if self._last_log is not None:
            return self._last_log
        return (self.folder / "log").read_text(errors="replace")

    def close(self) -> None:
        if hasattr(self, "process") and self.folder.exists():
            self.process.kill()
            self._last_log = self.log
        self.stop()
