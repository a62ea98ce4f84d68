"""`Worker`: a `poolq worker` that a test started."""

import sys
from collections.abc import Mapping, Sequence

from poolq.client import Client
from poolq.testing.program import Program


class Worker:
    """A `poolq worker`, from `Fleet.start_worker`. Its `name` is what `Outcome.worker` holds.

    >>> with Fleet() as fleet:
    ...     worker = fleet.start_worker("--nireq", 1)
    ...     fleet.client.submit([1, 2], Pooling("max", 2)).outcome().worker == worker.name
    True
    """

    _launcher: Sequence[object] = ()  # A command that replaces itself with the worker.

    def __init__(self, url: str, *flags: object, env: Mapping[str, str] | None = None) -> None:
        """Not public: use `Fleet.start_worker`, whose fleet also ends it."""
        self.name = ""
        self._program = Program()
        # -P, since a file of the tested project must not stand in for a module of the same name.
        command = [sys.executable, "-P", "-m", "poolq", "worker", "--redis", url, *flags]
        try:
            self._program.run([*self._launcher, *command], env)
        except BaseException:
            self._close()
            raise

    @property
    def pid(self) -> int:
        """Its parent process, for `os.kill`. After SIGTERM it finishes its requests and exits."""
        return self._program.process.pid

    @property
    def log(self) -> str:
        """All that it has written so far."""
        return self._program.log

    def kill(self) -> None:
        """Ends it as a crash would. Its requests run elsewhere once their lease expires."""
        self._program.process.kill()

    def __repr__(self) -> str:
        state = "running" if self._program.process.poll() is None else "ended"
        return f"<Worker {self.name or 'with no name yet'}: pid {self.pid}, {state}>"

    def _await_ready(self, client: Client) -> None:
        self.name = self._program.require(
            lambda: next((live.name for live in client.workers() if live.pid == self.pid), None),
            "the worker did not start; correct its flags, which `poolq worker --help` lists",
        )

    def _close(self) -> None:
        self._program.close()
