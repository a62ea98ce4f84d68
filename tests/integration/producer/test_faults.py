"""Producers that die, fork or share a client."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import poolq
from poolq.local_fleet.fleet import find_redis_server
from poolq_shared.pooling.pooling import Pooling
from tests.marks import FAULTY, MAX2, SLEEP, assert_max2, marked, plain
from tests.processes import POOLQ, POWERLESS, wait_until

DIES_AFTER_SUBMIT = """
import os, sys, numpy, poolq
client = poolq.connect(sys.argv[1])
config = poolq.ModelConfig(max_async_requests=1)
print(client.map([numpy.arange(4) + i for i in range(3)], poolq.Pooling("max", 2), config).id)
print(client.submit(numpy.arange(4), poolq.Pooling("min", 2)).id, flush=True)
os.kill(os.getpid(), 9)
"""


def test_a_dead_producers_jobs_run_even_if_their_messages_never_arrived(fleet):
    done = subprocess.run([sys.executable, "-c", DIES_AFTER_SUBMIT, fleet.url], capture_output=True)
    batch, job = done.stdout.decode().split()
    # Recording and publishing are one script, so the state between them has to be made.
    assert fleet.redis.raw.delete("poolq:queue:ANY:medium")
    fleet.start("--nireq", 1, "--lease", 1)
    assert fleet.client.job(job).result(60).tolist() == [0, 2]
    assert np.array_equal(fleet.client.batch(batch).results(60), [[1, 3], [2, 4], [3, 5]])


def test_a_map_whose_inputs_raise_leaves_nothing_behind(fleet):
    def inputs():
        yield from [plain()] * 10
        raise KeyError("the source ran dry")

    with pytest.raises(KeyError):
        fleet.client.map(inputs(), MAX2)
    assert fleet.redis.keys("poolq:*puts:*") + fleet.redis.keys("poolq:request:*") == []


def test_sixteen_threads_share_one_client_and_one_batch(client):
    inputs = [plain(seed) for seed in range(320)]
    shared = client.map(inputs, MAX2)

    def work(thread):
        own = inputs[thread::16]
        assert_max2([client.submit(x, MAX2).result(60) for x in own], own)
        assert_max2(client.map(own, MAX2).results(60), own)
        assert_max2(shared.results(60), inputs)

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(work, range(16)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_client_works_on_both_sides_of_a_fork():
    def work(seed):
        inputs = [plain(seed + i) for i in range(50)]
        assert_max2([client.submit(x, MAX2).result(60) for x in inputs], inputs)

    def child(seed):
        with client:
            work(seed)

    with poolq.local("CPU", nireq=1) as client:
        pending = client.submit(plain(), MAX2)
        children = [
            multiprocessing.get_context("fork").Process(target=child, args=(n,)) for n in (1, 99)
        ]
        for process in children:
            process.start()
        work(500)
        for process in children:
            process.join()
        assert [process.exitcode for process in children] == [0, 0]
        assert_max2([pending.result(60)], [plain()])


def shared_memory_of(processes):
    """The files in /dev/shm that these processes have mapped, known by inode."""
    maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in processes)
    inodes = {int(line.split()[4]) for line in maps.splitlines() if "/dev/shm/" in line}
    return [Path(entry.path) for entry in os.scandir("/dev/shm") if entry.inode() in inodes]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_run_leaves_no_process_socket_or_shared_memory(
    tmp_path_factory, number, status
):
    work, temporary = tmp_path_factory.mktemp("run"), tmp_path_factory.mktemp("t")
    np.save(work / "x.npy", marked(SLEEP, 600))
    command = [*POOLQ, "run", "x.npy", "-o", "y.npy", "--mode=max", "--kernel=2", "-d", "CPU"]
    environment = os.environ | FAULTY | {"TMPDIR": str(temporary)}
    run = subprocess.Popen(
        command,
        cwd=work,
        env=environment,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    socket = wait_until(lambda: next(temporary.glob("*/redis.sock"), None))
    assert socket.parent.stat().st_mode & 0o777 == 0o700
    with poolq.connect(f"unix://{socket}") as client:
        wait_until(lambda: any(worker.busy for worker in client.workers()))
    family = psutil.Process(run.pid).children(recursive=True)
    shared = shared_memory_of(family)
    assert len(family) >= 4
    assert shared

    os.killpg(run.pid, number)
    _, errors = run.communicate(timeout=30)
    said = b"Interrupted, and the rest is cancelled. The same command resumes it."
    assert (run.returncode, errors.strip()) == (status, said if status == 130 else b"")
    _, alive = psutil.wait_procs(family, timeout=5)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert [path for path in shared if path.exists()] == []
    assert list(temporary.iterdir()) == []


def test_local_finds_the_redis_of_an_environment_that_is_not_activated(tmp_path, monkeypatch):
    (tmp_path / "redis-server").symlink_to(find_redis_server())
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(python))
    monkeypatch.setenv("PATH", "")
    with poolq.local("CPU", nireq=1) as client:
        assert_max2([client.submit(plain(), MAX2).result(60)], [plain()])


def test_run_works_from_a_folder_that_its_user_may_not_enter(tmp_path):
    np.save(tmp_path / "x.npy", plain())
    (closed := tmp_path / "closed").mkdir()
    flags = tmp_path / "x.npy", "-o", tmp_path / "y.npy", "--mode=max", "--kernel=2", "-d", "CPU"
    done = subprocess.run(
        [*POWERLESS, *POOLQ, "run", *flags],
        cwd=closed,
        preexec_fn=lambda: closed.chmod(0),
        capture_output=True,
        text=True,
    )
    closed.chmod(0o700)
    assert (done.returncode, done.stderr) == (0, "")
    assert_max2([np.load(tmp_path / "y.npy")], [plain()])


def test_local_replaces_a_worker_that_is_killed():
    with poolq.local("CPU", nireq=1) as client:
        os.kill(client.workers()[0].pid, signal.SIGKILL)
        assert client.submit(np.arange(4), Pooling("sum", 2)).result(60).tolist() == [1, 5]
