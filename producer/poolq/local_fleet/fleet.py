"""`LocalFleet`: the private Redis and workers behind `poolq.local()`."""

import itertools
import os
import re
import secrets
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

from poolq.local_fleet.processes import Supervisor
from poolq_shared.config.devices import Device
from poolq_shared.config.worker_settings import (
    NAMESPACE_VARIABLE,
    WORKER_COMMAND,
    WorkerSettings,
    worker_environment,
)
from poolq_shared.errors import GeneralError, NotFound
from poolq_shared.host import shared_memory
from poolq_shared.storage.locations import BUCKET_SCHEMES, WEB_SCHEMES

_EVERYWHERE = ("/", *(f"{scheme}://" for scheme in (*BUCKET_SCHEMES, *WEB_SCHEMES)))


class LocalFleet:
    def __init__(self, devices: Sequence[Device], nireq: int) -> None:
        """Returns at once, so that its owner can load what it needs while the workers do."""
        if (redis := find_redis_server()) is None:
            raise NotFound(
                "no redis-server of version 7 or later, or valkey-server, is on the PATH; install "
                "one with a package manager, such as conda, or use poolq.pool, which needs none"
            )
        shared = shared_memory.ROOT / f"poolq-{secrets.token_hex(8)}"
        self.shared_folder = shared.name if os.access(shared.parent, os.W_OK) else None
        supervisor = Supervisor(shared) if self.shared_folder else Supervisor()
        self._supervisor, self._workers, self.stop = supervisor, len(devices), supervisor.stop
        self.url = f"unix://{quote(str(supervisor.folder))}/redis.sock"
        self.url += "?namespace=" if os.environ.get(NAMESPACE_VARIABLE) else ""
        try:
            supervisor.start(redis_command(redis, supervisor.folder))
            for device in devices:
                settings = WorkerSettings(
                    device=str(device), nireq=nireq, allow=_EVERYWHERE, quiet=True
                )
                environment = worker_environment(self.url, settings)
                supervisor.start(WORKER_COMMAND, environment | {"TMPDIR": str(supervisor.folder)})
        except BaseException:
            self.stop()
            raise

    def await_workers(self) -> None:
        """Returns once every worker takes jobs."""
        try:
            from poolq_shared.ledger.connection import Server
            from poolq_shared.ledger.fleet import live_workers

            with closing(Server(self.url)) as server:
                if not self._supervisor.wait_for(
                    lambda: len(live_workers(server)) >= self._workers
                ):
                    raise GeneralError(
                        "the private Redis or a worker did not start; see standard error"
                    )
        except BaseException:
            self.stop()
            raise


def find_redis_server() -> str | None:
    """A server that can run the ledger's scripts. Conda's lies beside its Python."""
    folders = None, Path(sys.executable).parent
    for folder, name in itertools.product(folders, ("redis-server", "valkey-server")):
        if path := shutil.which(name, path=folder):
            with suppress(OSError):
                banner = subprocess.run(
                    [path, "--version"], capture_output=True, check=False
                ).stdout
                version = re.search(rb"v=(\d+)", banner)
                if version and int(version[1]) >= 7:
                    return path
    return None


def redis_command(server: str, folder: Path) -> list[object]:
    """It listens only on `redis.sock` in its folder, and saves nothing."""
    socket = ("--unixsocket", folder / "redis.sock", "--unixsocketperm", 700)
    return [server, "--port", 0, *socket, "--dir", folder, "--save", ""]
