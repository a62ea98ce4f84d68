"""A Redis that answers, but says no for a while; and URLs and servers as they really are."""

import os
import shutil
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import numpy as np
import pytest
import redis

import poolq
from tests.marks import FAULTY, MAX2, SLEEP, SMALL, assert_max2, plain
from tests.processes import POOLQ, Redis, Worker, free_port, wait_until


@contextmanager
def refusing(server, code):
    raw = server.raw
    if code == "MISCONF":
        (folder := server.program.folder / "dump.rdb").mkdir()
        raw.config_set("save", "3600 1")
        raw.bgsave()
        wait_until(lambda: raw.info()["rdb_last_bgsave_status"] == "err")
        yield
        raw.config_set("save", "")
        shutil.rmtree(folder)
    elif code == "NOREPLICAS":
        raw.config_set("min-replicas-to-write", 1)
        yield
        raw.config_set("min-replicas-to-write", 0)
    elif code == "BUSY":
        raw.config_set("busy-reply-threshold", 10)
        with socket.socket(socket.AF_UNIX) as other:
            other.connect(server.socket)
            other.sendall(b'EVAL "while true do end" 0\r\n')
            time.sleep(0.1)
            yield
            raw.script_kill()
    else:  # Becoming a replica also answers UNBLOCKED to whoever waits.
        raw.config_set("replica-serve-stale-data", "yes" if code == "READONLY" else "no")
        raw.replicaof("127.0.0.1", free_port())
        yield
        raw.replicaof("NO", "ONE")


@pytest.mark.parametrize("code", ["MISCONF", "BUSY", "NOREPLICAS", "READONLY", "MASTERDOWN"])
def test_workers_and_clients_wait_out_a_refusal_and_say_what_it_was(
    fleet, code, caplog, monkeypatch
):
    worker = fleet.start("--nireq", 1, "--lease", 1)
    monkeypatch.setenv("POOLQ_RETRY_SECONDS", "0.2")
    with ThreadPoolExecutor(1) as thread, poolq.connect(fleet.url) as impatient:
        with refusing(fleet.redis, code):
            output = thread.submit(lambda: fleet.client.map([plain()], MAX2).results(60))
            with pytest.raises(poolq.GeneralError, match=code):
                impatient.map([plain()], MAX2)
            time.sleep(1.5)  # The worker asks for work once a second.
        assert_max2(output.result(), [plain()])
    assert worker.process.poll() is None
    assert ("READONLY" if code == "MASTERDOWN" else code) in worker.log  # It writes first.
    assert code in caplog.text
    assert "Traceback" not in worker.log


def test_a_tiled_job_outlasts_a_refusal_that_its_worker_gives_up_on(fleet, tmp_path):
    x = plain(0, (24, 200, 200))
    x[:, 0, :2] = SLEEP, 0.05
    np.save(tmp_path / "x.npy", x)
    env = FAULTY | {"POOLQ_RETRY_SECONDS": "0.1"}
    fleet.start(*SMALL, "--lease", 1, "--allow", tmp_path, env=env)
    job = fleet.client.submit(
        tmp_path / "x.npy", poolq.Pooling("max", (2, 2)), out=tmp_path / "y.npy"
    )
    wait_until(lambda: (tmp_path / ".poolq").exists())
    with refusing(fleet.redis, "NOREPLICAS"):
        time.sleep(1)
    assert_max2([np.load(job.result(60))], [x])


def test_a_client_and_a_worker_follow_an_address_to_a_new_primary(tmp_path):
    with closing(Redis()) as old, closing(Redis()) as new:
        (address := tmp_path / "s").symlink_to(old.socket)
        url = f"unix://{address}"
        with poolq.connect(url) as client, closing(Worker(url, "--nireq", 1)) as worker:
            worker.await_ready(client)
            address.unlink()
            address.symlink_to(new.socket)
            old.raw.replicaof("127.0.0.1", free_port())
            assert_max2([client.submit(plain(), MAX2).result(30)], [plain()])


def test_another_apps_celery_variables_are_ignored(fleet):
    with closing(Redis()) as other:
        url = f"redis+socket://{other.socket}"
        names = ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND")
        env = {f"CELERY_{name}": url for name in names} | {"CELERY_CONFIG_MODULE": "their.settings"}
        fleet.start("--nireq", 1, env=env)
        assert_max2([fleet.client.submit(plain(), MAX2).result(20)], [plain()])
        assert other.keys() == []


def test_a_server_whose_info_lacks_maxmemory_serves(fleet, tmp_path):
    def carry(source, target):
        with suppress(OSError), source:
            while data := source.recv(2**20):
                target.sendall(data.replace(b"\nmaxmemory", b"\nsomething"))

    def serve(listener):
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.socket(socket.AF_UNIX)
                far.connect(fleet.redis.socket)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        url = f"redis://127.0.0.1:{listener.getsockname()[1]}"
        assert "maxmemory" not in redis.Redis.from_url(url, protocol=2).info()
        with poolq.connect(url) as client, closing(Worker(url, "--nireq", 1)):
            assert_max2([client.submit(plain(), MAX2).result(60)], [plain()])


@pytest.mark.parametrize(
    "url",
    [
        "valkey://127.0.0.1:{port}/3",
        "REDIS://127.0.0.1:{port}/3/",
        " redis://127.0.0.1:{port}?db=3\n",
        "redis+socket://{socket}?virtual_host=3",
    ],
)
def test_urls_as_other_tools_write_them_name_the_same_database(url):
    with closing(Redis(tcp=True)) as server:
        with poolq.connect(url.format(port=server.port, socket=server.socket)) as client:
            client.submit(plain(), MAX2)
        assert list(server.raw.info("keyspace")) == ["db3"]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://127.0.0.1:{port}/db3", "must be a number.*db3"),
        ("redis://127.0.0.1:{port}/1/2", "must be a number"),
        ("redis://127.0.0.1:{port}?colour=red", "option colour"),
        ("redis://127.0.0.1:{port}?ssl_cert_reqs=required", "TLS needs rediss"),
    ],
)
def test_a_wrong_url_names_its_fault(url, cause):
    with pytest.raises(poolq.ParameterMismatch, match=cause):
        poolq.connect(url.format(port=free_port()))


def test_a_scrape_of_a_frozen_redis_says_so_before_prometheus_gives_up(fleet):
    port = free_port()
    command = [*POOLQ, "metrics", "--redis", fleet.url, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as exporter:
        try:
            exporter.stderr.readline()
            os.kill(fleet.redis.process.pid, signal.SIGSTOP)
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=9) as reply:
                assert b"poolq_redis_up 0" in reply.read()
        finally:
            os.kill(fleet.redis.process.pid, signal.SIGCONT)
            exporter.terminate()
