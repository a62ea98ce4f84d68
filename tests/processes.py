"""`poolq.testing`, with what only poolq's own tests and benchmarks need: faults and raw access."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import redis

from poolq import testing
from poolq.local_fleet.supervisor import signal_group
from poolq.testing.redis_server import RedisServer
from poolq_shared.ledger.fleet import tick

ROOT = Path(__file__).parent.parent
POOLQ = [sys.executable, "-m", "poolq"]
# What follows it obeys the modes of files, as root otherwise would not.
POWERLESS = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
LASTING_KEYS = re.compile(r"poolq:(state|room|expiries|_kombu\.binding.*)")


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def free_port():
    """One that no other test is given, and below those that Linux gives to connections."""
    for port in range(20_000, 32_768):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as claim, socket.socket() as probe:
            claim.bind(f"\0poolq-test-port-{port}")
            probe.bind(("127.0.0.1", port))
            claim.detach()  # It lasts as long as this process.
            return port
    raise OSError("no port is free")


def make_certificate(folder):
    """For 127.0.0.1, with its key."""
    certificate, key = folder / "cert.pem", folder / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=t"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    return certificate, key


def cli(*arguments, **options):
    options.setdefault("timeout", 120)
    return subprocess.run([*POOLQ, *map(str, arguments)], capture_output=True, text=True, **options)


class Redis(RedisServer):
    """A server on a socket of its own, or with `tcp` on a free loopback port."""

    def __init__(self, *options, tcp=False):
        self.port = free_port() if tcp else 0
        super().__init__("--port", self.port, "--bind", "127.0.0.1", *options)
        if tcp:
            self.url = f"redis://127.0.0.1:{self.port}/0"
        self.raw = redis.Redis(unix_socket_path=self.socket, protocol=2, retry=None)

    @property
    def process(self):
        return self.program.process

    def kill(self):
        self.process.kill()

    def close(self):
        self.raw.close()
        super().close()

    def keys(self, pattern="*"):
        return sorted(key.decode() for key in self.raw.keys(pattern))


class Worker(testing.Worker):
    """A worker whose processes a test can reach, and which needs no fleet."""

    @property
    def process(self):
        return self._program.process

    def await_ready(self, client):
        self._await_ready(client)
        return self

    def children(self):
        """The processes that run its jobs."""
        return slots_of(self.pid)

    def terminate(self):
        os.kill(self.pid, signal.SIGTERM)

    def exit_code(self, timeout):
        wait_until(lambda: self.process.poll() is not None, timeout)
        return self.process.poll()

    def signal_all(self, number):
        signal_group(self.pid, number)

    close = testing.Worker._close


class Fleet(testing.Fleet):
    """A fleet whose Redis a test can read and kill. `launch` is a `start` that does not wait."""

    _worker_class = Worker
    start = testing.Fleet.start_worker
    launch = testing.Fleet._launch

    def __init__(self, *options, tcp=False):
        self._tcp = tcp
        super().__init__(*options)

    def _start_redis(self, *options):
        self.redis = Redis(*options, tcp=self._tcp)
        return self.redis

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


def slots_of(worker_pid):
    found = []
    for child in psutil.Process(worker_pid).children():
        with suppress(psutil.Error):
            if (words := " ".join(child.cmdline())) and "billiard.semaphore" not in words:
                found.append(child)
    return found
