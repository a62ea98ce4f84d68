"""`local`: a private Redis and workers on this host."""

import atexit
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from poolq.client import Client
from poolq.submit.session import Session
from poolq_shared.checks import whole
from poolq_shared.config.worker_settings import WORKER_COMMAND, WorkerSettings
from poolq_shared.errors import GeneralError, NotFound, invalid
from poolq_shared.host import shared_memory as segments
from poolq_shared.host.selection import choose_device, usable_devices
from poolq_shared.ledger.address import URL_VARIABLE
from poolq_shared.ledger.connection import outages_until

T = TypeVar("T")

# A worker takes a few seconds on an idle host, and far longer on a shared one.
START_SECONDS = 120
# A socket's path may have 107 bytes, of which poolq's own part takes 35.
_LONGEST_BASE = 70


def local(devices: str | Iterable[str] | None = None, *, nireq: int = 0) -> Client:
    """Starts a private Redis and a worker for each device: by default, the CPU and every GPU.

    `nireq` is how many requests each worker runs at once. Nothing outlives the client or its
    process, however that ends.

    >>> with local("CPU", nireq=1) as private:
    ...     [worker.device for worker in private.workers()]
    ['CPU']
    """
    nireq = whole("nireq", nireq, 0)
    if devices is None:
        chosen = usable_devices()
    else:
        chosen = [
            choose_device(name)
            for name in (
                [devices]
                if isinstance(devices, str) or not isinstance(devices, Iterable)
                else devices
            )
        ]
    if not chosen:
        raise invalid("devices", devices, "None, or at least one device")
    server = find_redis_server()
    if server is None:
        raise NotFound(
            "no redis-server of version 7 or later, or valkey-server, is on the PATH; install "
            "one with the system's package manager, or use poolq.pool, which needs none"
        )

    folder = socket_base() / f"poolq-{secrets.token_hex(8)}"
    socket = folder / "redis.sock"
    url = f"unix://{quote(str(socket))}"
    processes = [{"command": _redis_command(server, socket), "environment": {}}]
    for device in chosen:
        settings = WorkerSettings(device=str(device), nireq=nireq, allow=("/",), quiet=True)
        environment = {
            URL_VARIABLE: url,
            "TMPDIR": str(folder),
            **settings.to_environment(),
        }
        processes.append({"command": WORKER_COMMAND, "environment": environment})

    shared = f"poolq-{secrets.token_hex(8)}" if os.access(segments.ROOT, os.W_OK) else None
    folders = [str(folder), *([str(segments.ROOT / shared)] if shared else [])]
    supervisor = _Supervisor({"folders": folders, "processes": processes})
    try:
        client = supervisor.wait_for(lambda: _LocalClient(url, supervisor.stop, shared))
        supervisor.wait_for(lambda: len(client.workers()) >= len(chosen) or None)
    except BaseException:
        supervisor.stop()
        raise
    return client


def socket_base() -> Path:
    """The temporary folder, unless a socket's path would be too long there."""
    base = tempfile.gettempdir()
    return Path(base if len(os.fsencode(base)) <= _LONGEST_BASE else "/tmp")


def find_redis_server() -> str | None:
    """The path of a server that can run the ledger's scripts."""
    for name in ("redis-server", "valkey-server"):
        if path := shutil.which(name):
            with suppress(OSError):
                banner = subprocess.run(
                    [path, "--version"], capture_output=True, check=False
                ).stdout
                version = re.search(rb"v=(\d+)", banner)
                if version and int(version[1]) >= 7:
                    return path
    return None


def _redis_command(server: str, socket: Path) -> list[str]:
    return [
        server,
        *("--port", "0", "--unixsocket", str(socket), "--unixsocketperm", "700"),
        *("--dir", str(socket.parent), "--save", "", "--appendonly", "no"),
    ]


class _LocalClient(Client):
    """Sends large arrays through shared memory, and stops its fleet when it is closed."""

    def __init__(self, url: str, stop: Callable[[], None], shared_folder: str | None) -> None:
        self._stop = stop
        self._shared_folder = shared_folder
        super().__init__(url)

    def close(self) -> None:
        super().close()
        self._stop()
        self._session.server.ended = "this poolq.local() is closed; get results inside its block"
        segments.forget_removed()

    def _open_session(self) -> Session:
        return Session(self._url, self._shared_folder)


class _Supervisor:
    """The owner's end of `supervisor.py`."""

    def __init__(self, order: dict[str, Any]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the owner alone.
        )
        self._owner = os.getpid()
        self._send(json.dumps({"owner": self._owner, **order}))
        atexit.register(self.stop)

    def wait_for(self, attempt: Callable[[], T | None]) -> T:
        """Repeats `attempt` until it gives something, for as long as the processes live."""
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(GeneralError), outages_until(0):
                if (found := attempt()) is not None:
                    return found
            time.sleep(0.005)
        raise GeneralError("the private Redis or a worker did not start; see standard error")

    def stop(self) -> None:
        if os.getpid() == self._owner and self._process.returncode is None:
            with suppress(BrokenPipeError):
                self._send("stop")
            self._process.communicate()
        atexit.unregister(self.stop)

    def _send(self, line: str) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(f"{line}\n".encode())
