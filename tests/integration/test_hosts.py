"""A producer, a Redis and two workers on four hosts, which share a network and no files."""

import json
import subprocess
import sys
from contextlib import ExitStack, closing

import numpy as np
import pytest
import redis

import poolq
from poolq.testing.redis_server import RedisServer
from tests import hosts
from tests.marks import FAULTY, SMALL, assert_max2
from tests.processes import ROOT, Worker, wait_until
from tests.remote_producer import VOLUME, input_for

BRIEF = 0.05
# Long enough for the test to act while the job runs, even on a busy machine.
SLOW = 1.5


class Site:
    """The four hosts, and one batch that grows for as long as the test sends it jobs.

    The test looks on through Redis's Unix socket, which no partition cuts.
    """

    def __init__(self, stack, folder):
        self._stack, self.folder = stack, folder
        store, self.producer_host, *self._free_hosts = stack.enter_context(hosts.network(4))
        listening = ("--bind", store.address, "--port", 6379, "--protected-mode", "no")
        server = stack.enter_context(closing(RedisServer(*listening, launcher=store.launcher)))
        self._url = f"redis://{store.address}:6379/0"
        self.raw = stack.enter_context(redis.Redis(unix_socket_path=server.socket, protocol=2))
        self.client = stack.enter_context(poolq.connect(server.url))
        self.orders, self.host_of = [], {}

    def add_worker(self):
        host = self._free_hosts.pop()

        class WorkerOnHost(Worker):
            _launcher = host.launcher

        worker = WorkerOnHost(self._url, *SMALL, "--lease", 1, env=FAULTY)
        self._stack.callback(worker.close)
        self.host_of[worker] = host
        return worker.await_ready(self.client)

    def cut(self, host):
        """Redis also drops its end of the host's connections, as it would after a long silence."""
        host.cut()
        for connection in self.raw.client_list():
            if connection["addr"].startswith(f"{host.address}:"):
                self.raw.client_kill_filter(_id=connection["id"])

    def send(self, order):
        self.orders.append(order)
        self.producer.stdin.write(f"{order}\n".encode())
        return len(self.orders) - 1

    def begin(self):
        """Starts the producer with a first job, and learns from that the id of the batch."""
        launcher = (*self.producer_host.launcher, *hosts.with_private(self.folder))
        command = [*launcher, sys.executable, "-m", "tests.remote_producer", self._url, self.folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.producer = self._stack.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes))
        self._stack.callback(self.producer.kill)
        index = self.send(BRIEF)
        (key,) = wait_until(lambda: self.raw.keys("poolq:batch:*:outcomes"))
        self.batch = key.decode().split(":")[2]
        return index

    def running_on(self, index):
        def runner():
            state, name = self.raw.hmget(f"poolq:request:{self.batch}:{index}", "state", "worker")
            return state == b"running" and name.decode()

        name = wait_until(runner)
        return next(worker for worker in self.host_of if worker.name == name)

    def recorded(self):
        """The job and the worker of every outcome that Redis holds for the batch."""
        entries = self.raw.xrange(f"poolq:batch:{self.batch}:outcomes")
        return [(int(e[b"request"].split(b":")[1]), e[b"worker"].decode()) for _, e in entries]

    def tiles_recorded(self):
        """Tiles are the jobs of a batch of their own."""
        keys = self.raw.keys("poolq:batch:*:outcomes")
        return sum(self.raw.xlen(key) for key in keys if self.batch not in key.decode())

    def finished_by(self, index):
        wait_until(lambda: index in dict(self.recorded()))
        return dict(self.recorded())[index]

    def send_until_served_by(self, worker):
        wait_until(lambda: self.finished_by(self.send(BRIEF)) == worker.name)

    def finish(self):
        self.producer.stdin.close()
        return json.loads(self.producer.stdout.readline())


@pytest.fixture
def site(tmp_path):
    with ExitStack() as stack:
        try:
            made = Site(stack, tmp_path)
        except hosts.Unavailable as reason:
            pytest.skip(str(reason))
        yield made


def test_a_batch_is_exact_while_workers_join_and_leave_and_partitions_heal(site):
    first = site.add_worker()
    assert site.finished_by(site.begin()) == first.name

    # A second worker joins. Neither can see the producer's files or its shared memory.
    second = site.add_worker()
    site.send_until_served_by(second)
    assert hosts.as_seen_by(site.producer.pid, site.folder / "0.npy").exists()
    shared_memory = hosts.as_seen_by(site.producer.pid, "/dev/shm").stat().st_dev
    for worker in (first, second):
        assert list(hosts.as_seen_by(worker.pid, site.folder).iterdir()) == []
        assert hosts.as_seen_by(worker.pid, "/dev/shm").stat().st_dev != shared_memory

    # A worker is cut off while it runs a job, and the batch goes on without it.
    interrupted = site.send(SLOW)
    lost = site.running_on(interrupted)
    other = second if lost is first else first
    site.cut(site.host_of[lost])
    assert site.finished_by(interrupted) == other.name
    assert site.finished_by(site.send(BRIEF)) == other.name
    assert [worker.name for worker in site.client.workers()] == [other.name]

    # The partition heals, and the same process serves again.
    site.host_of[lost].heal()
    site.send_until_served_by(lost)
    wait_until(lambda: {w.pid for w in site.client.workers()} == {first.pid, second.pid})
    assert "Warning" not in lost.log

    # The producer is cut off as it begins to stream a file that no worker could hold.
    site.cut(site.producer_host)
    volume = site.send(VOLUME)
    wait_until(lambda: hosts.is_retransmitting(site.producer.pid))
    assert len(site.recorded()) == volume
    site.producer_host.heal()
    site.finished_by(volume)
    assert site.tiles_recorded() >= 4

    # A worker leaves. It finishes its job, and the next one is the other's.
    parting = site.send(SLOW)
    leaving = site.running_on(parting)
    staying = second if leaving is first else first
    leaving.terminate()
    assert leaving.exit_code(60) == 0
    assert site.finished_by(site.send(BRIEF)) == staying.name

    outcomes = site.finish()
    jobs = list(range(len(site.orders)))
    assert sorted(index for index, _ in site.recorded()) == jobs
    assert [(o["index"], o["status"], o["message"]) for o in outcomes] == [(i, 0, "") for i in jobs]
    assert (outcomes[interrupted]["worker"], outcomes[interrupted]["attempts"]) == (other.name, 2)
    assert (outcomes[parting]["worker"], outcomes[parting]["attempts"]) == (leaving.name, 1)
    assert_max2(
        [np.load(hosts.as_seen_by(site.producer.pid, o["output"])) for o in outcomes],
        [input_for(index, order) for index, order in enumerate(site.orders)],
    )
