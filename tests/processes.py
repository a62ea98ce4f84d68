"""Real Redis servers and workers, for tests and benchmarks to start, signal and kill."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import redis

import poolq
from poolq.local_fleet import find_redis_server
from poolq_shared.ledger.fleet import tick

ROOT = Path(__file__).parent.parent
POOLQ = [sys.executable, "-m", "poolq"]
LASTING_KEYS = re.compile(r"poolq:(state|room|expiries|_kombu\.binding.*)")


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def cli(*arguments, **options):
    options.setdefault("timeout", 120)
    return subprocess.run([*POOLQ, *map(str, arguments)], capture_output=True, text=True, **options)


class Redis:
    """A server on a socket of its own, or with `tcp` on a free loopback port."""

    def __init__(self, *options, tcp=False):
        server = find_redis_server()
        assert server, "these tests need Redis 7 or later; scripts/test installs it"
        self._folder = tempfile.TemporaryDirectory(prefix="redis-")
        self.socket = f"{self._folder.name}/redis.sock"
        self.port = free_port() if tcp else 0
        self.url = f"redis://127.0.0.1:{self.port}/0" if tcp else f"unix://{self.socket}"
        self._command = [
            server,
            *("--port", str(self.port), "--bind", "127.0.0.1", "--unixsocket", self.socket),
            *("--dir", self._folder.name, "--save", "", *map(str, options)),
        ]
        self.raw = redis.Redis(unix_socket_path=self.socket, protocol=2, retry=None)
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.raw.close()
        self.kill()
        self._folder.cleanup()

    def keys(self, pattern="*"):
        return sorted(key.decode() for key in self.raw.keys(pattern))

    def _answers(self):
        assert self.process.poll() is None, "redis-server did not start"
        try:
            return self.raw.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False


class Worker:
    """`poolq worker`, as a user starts it."""

    def __init__(self, url, *flags, env=None):
        self._log = tempfile.NamedTemporaryFile(prefix="worker-")  # noqa: SIM115
        self._folder = tempfile.TemporaryDirectory(prefix="worker-")
        self.process = subprocess.Popen(
            [*POOLQ, "worker", "--redis", url, *map(str, flags)],
            stderr=self._log,
            env={**os.environ, "TMPDIR": self._folder.name, **(env or {})},
            start_new_session=True,
        )
        self.pid = self.process.pid

    def await_ready(self, client):
        def listed():
            assert self.process.poll() is None, self.log
            return next((worker for worker in client.workers() if worker.pid == self.pid), None)

        self.name = wait_until(listed).name
        return self

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def children(self):
        """The processes that run its jobs."""
        found = []
        for child in psutil.Process(self.pid).children():
            with suppress(psutil.Error):
                if "spawn_main" in " ".join(child.cmdline()):
                    found.append(child)
        return found

    def signal_all(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def kill(self):
        """`kill -9`. The SIGTERM ends children still starting, and spares billiard's tidier."""
        self.process.kill()
        self.process.wait()
        self.signal_all(signal.SIGTERM)
        self.signal_all(signal.SIGCONT)

    def close(self):
        self.kill()
        self._log.close()
        self._folder.cleanup()


class Fleet:
    """One Redis, a client of it, and the workers that a test adds."""

    def __init__(self, *options, tcp=False):
        self.redis = Redis(*options, tcp=tcp)
        self.url = self.redis.url
        self.client = poolq.connect(self.url)
        self.workers = []

    def launch(self, *flags, env=None):
        self.workers.append(Worker(self.url, *flags, env=env))
        return self.workers[-1]

    def start(self, *flags, env=None):
        return self.launch(*flags, env=env).await_ready(self.client)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        for worker in self.workers:
            worker.close()
        self.redis.close()

    def assert_everything_expires(self):
        """Once every job has an outcome, only a named few keys lack an expiry."""
        raw = self.redis.raw

        def lasting():
            for key in self.redis.keys("poolq:batch:*:open"):
                self.client.batch(key.split(":")[2]).cancel()
            raw.hdel("poolq:state", "tick", "paused")
            tick(self.client._session.server)
            keys = self.redis.keys("poolq:*")
            return [key for key in keys if raw.ttl(key) == -1 and not LASTING_KEYS.fullmatch(key)]

        with suppress(AssertionError):
            wait_until(lambda: not lasting(), 10)
        assert lasting() == []
