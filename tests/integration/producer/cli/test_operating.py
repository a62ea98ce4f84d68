"""What an operator sees of a fleet, and does to it, from another shell."""

import json
import os
import re
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import click
import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import poolq
from poolq.cli import poolq as commands
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.ledger import batches
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from tests.marks import BUG, FAULTY, MAX2, SLEEP, SMALL, assert_max2, marked, max2, plain
from tests.processes import POOLQ, cli, wait_until

MAX2_FLAGS = ("--mode=max", "--kernel=2")


def command(fleet, *arguments):
    """Runs a command in this process, which spares the start of another."""
    words = [*map(str, arguments), "--redis", fleet.url]
    result = CliRunner().invoke(commands, words, standalone_mode=False, catch_exceptions=False)
    return result.return_value or 0, result.stdout


def status(fleet, *arguments):
    return json.loads(command(fleet, "status", *arguments, "--json")[1])


@contextmanager
def started(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*POOLQ, *map(str, arguments)], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def save(folder, count):
    for seed in range(count):
        np.save(folder / f"{seed}.npy", plain(seed))
    return [folder / f"{seed}.npy" for seed in range(count)]


def test_status_shows_workers_queues_progress_and_failures_by_cause(fleet, tmp_path):
    assert "No worker is live" in command(fleet, "status")[1]
    worker = fleet.start(*SMALL, "--allow", tmp_path, env=FAULTY)
    for name in ("a b", "c\x1b[2J"):
        (tmp_path / f"{name}.npy").write_bytes(b"junk")
    bad = [*tmp_path.glob("*.npy"), *(tmp_path / f"no{n}.npy" for n in range(3))]
    one_by_one = ModelConfig(performance="latency")
    batch = fleet.client.map([*bad, plain(), plain(), marked(SLEEP, 60), plain()], MAX2, one_by_one)
    stuck = fleet.client.submit(plain(), MAX2, ModelConfig(device="GPU.7", priority="low"))
    wait_until(lambda: batch[7].status() == StatusCode.RESULT_NOT_READY)
    wait_until(lambda: fleet.client.workers()[0].busy)

    view = status(fleet)
    assert [each["name"] for each in view["workers"]] == [worker.name]
    assert view["devices"] == [{"device": "CPU", "workers": 1, "slots": 1, "busy": 1}]
    assert [tuple(queue.values()) for queue in view["queues"]] == [
        ("ANY", "medium", 1, True),
        ("GPU.7", "low", 1, False),
    ]
    ours, waiting = view["batches"]
    assert [ours[name] for name in ("batch", "state", "size", "ok", "failed")] == [
        batch.id,
        "running",
        9,
        2,
        5,
    ]
    assert ours["seconds_left"] == pytest.approx(2 / ours["rate"])
    causes = [(cause["status"], cause["count"]) for cause in ours["failures"]]
    assert causes == [("NOT_FOUND", 3), ("NETWORK_NOT_READ", 2)]
    assert (waiting["state"], "poolq worker -d GPU.7" in waiting["unserved"]) == ("queued", True)

    text = command(fleet, "status")[1]
    assert all(part in text for part in (worker.name, "7/9", "3 x NOT_FOUND", "no live worker"))
    assert "\x1b" not in text
    assert status(fleet, stuck.id)["job"]["status"] == "INFER_NOT_STARTED"
    assert status(fleet, batch[5].id)["job"]["status"] == "OK"
    assert_max2([batch[5].result()], [plain()])

    assert command(fleet, "cancel", stuck.id) == (0, "Cancelled 1 jobs\n")
    assert command(fleet, "cancel", batch.id) == (0, "Cancelled 2 jobs\n")
    (ours,) = status(fleet, batch.id, "--watch")["batches"]
    assert (ours["state"], ours["cancelled"], ours["seconds_left"]) == ("finished", 2, None)
    worker.children()[0].kill()


def test_status_counts_the_tiles_of_a_volume(small):
    x = plain(0, (24, 200, 200))
    x[[9, 10], 0, :2] = SLEEP, 1.5
    np.save(small.data / "watched.npy", x)
    out = small.data / "watched-out.npy"
    job = small.client.submit(small.data / "watched.npy", Pooling("max", (2, 2)), out=out)
    wait_until(lambda: status(small, job.id)["batches"][0]["tiles_finished"] >= 9)
    (batch,) = status(small, job.id)["batches"]
    assert (batch["tiles"], batch["finished"], batch["seconds_left"] > 0) == (24, 0, True)
    assert job.wait(60) == StatusCode.OK


@pytest.mark.parametrize("name", ["status", "wait", "cancel", "retry"])
@pytest.mark.parametrize("id", ["0123456789abcdef", "0123456789abcdef-1", "a:open"])
def test_an_unknown_id_is_not_found(served, name, id):
    with pytest.raises(poolq.NotFound, match="id is wrong or expired"):
        command(served, name, id)


def test_a_batch_has_files_to_write_until_a_wait_can_write_them(served, tmp_path):
    flags = ("-o", "out/", *MAX2_FLAGS, "--redis", served.url, "--detach")
    batch = cli("submit", *save(tmp_path, 2), *flags, cwd=tmp_path).stdout.strip()
    (tmp_path / "out").write_text("in the way")
    assert command(served, "wait", batch)[0] == 1
    assert status(served, batch)["batches"][0]["uncollected"]
    (tmp_path / "out").unlink()
    assert command(served, "wait", batch)[0] == 0
    assert not status(served, batch)["batches"][0]["uncollected"]


def test_wait_collects_a_detached_batch_and_retry_mends_it(served, tmp_path):
    paths = save(tmp_path, 3)
    paths[1].write_bytes(b"junk")
    flags = ("-o", "all.npy", "--stack", *MAX2_FLAGS, "--redis", served.url)
    done = cli("submit", *paths, *flags, "--detach", cwd=tmp_path)
    assert (done.returncode, re.fullmatch(r"[0-9a-f]{16}\n", done.stdout) is not None) == (0, True)
    assert not (tmp_path / "all.npy").exists()
    assert status(served, done.stdout.strip())["batches"][0]["uncollected"]
    assert command(served, "wait", done.stdout.strip()) == (1, "2 of 3 jobs OK\n")
    assert not status(served, done.stdout.strip())["batches"][0]["uncollected"]
    assert len(np.load(tmp_path / "all.npy")) == 2
    assert "all.npy has shape (2, " in cli("wait", done.stdout.strip(), *flags[-2:]).stderr

    np.save(paths[1], plain(1))
    assert command(served, "retry", done.stdout.strip())[0] == 0
    assert_max2(np.load(tmp_path / "all.npy"), map(plain, range(3)))
    (tmp_path / "all.npy").unlink()
    assert command(served, "wait", done.stdout.strip()) == (1, "2 of 3 jobs OK\n")


def test_wait_assembles_detached_tiles(small, tmp_path):
    np.save(tmp_path / "x.npy", x := plain(0, (900, 700)))
    _, id = command(
        small, "submit", tmp_path / "x.npy", "-o", tmp_path / "y.npy", *MAX2_FLAGS, "--detach"
    )
    assert command(small, "wait", id.strip()) == (0, f"Wrote {tmp_path / 'y.npy'}\n")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), max2(x))


def test_wait_takes_no_array_from_its_owner_and_can_time_out(served):
    batch = served.client.map([plain(), marked(SLEEP, 1)], MAX2)
    with pytest.raises(poolq.ResultNotReady):
        command(served, "wait", batch.id, "--timeout", 0)
    with pytest.raises(poolq.ResultNotReady):
        command(served, "retry", batch.id)
    assert command(served, "wait", batch.id) == (0, "2 of 2 jobs OK\n")
    assert_max2(batch.results(), [plain(), marked(SLEEP, 1)])


def test_detach_is_refused_for_a_batch_that_does_not_fit(make_fleet, tmp_path):
    fleet = make_fleet("--maxmemory", "8mb")
    np.save(tmp_path / "x.npy", plain(0, (1200, 1200)))
    done = cli(
        "submit",
        "x.npy",
        "-o",
        "y.npy",
        *MAX2_FLAGS,
        "--detach",
        "--redis",
        fleet.url,
        cwd=tmp_path,
    )
    assert (done.returncode, "--allow" in done.stderr) == (2, True)
    assert fleet.redis.keys("poolq:batch*") == []


def test_detach_is_refused_for_a_pyramid_that_must_be_streamed(small, tmp_path):
    np.save(tmp_path / "x.npy", plain(0, (900, 900)))
    flags = ("-o", tmp_path / "y.ome.zarr", *MAX2_FLAGS, "--levels=5", "--detach")
    with pytest.raises(click.UsageError, match="streamed in turn"):
        command(small, "submit", tmp_path / "x.npy", *flags)


def test_cancel_stops_a_producer_that_is_still_submitting(fleet):
    def inputs():
        yield from (plain(), plain())
        (batch,) = status(fleet)["batches"]
        assert batch["state"] == "submitting"
        command(fleet, "cancel", batch["batch"])
        yield plain()

    with pytest.raises(poolq.InferCancelled, match="while it was submitted"):
        fleet.client.map(inputs(), MAX2)


def test_a_waiting_command_says_when_its_last_worker_has_gone(fleet, tmp_path):
    worker = fleet.start("--nireq", 1, "--lease", 1, env=FAULTY)
    np.save(tmp_path / "x.npy", marked(SLEEP, 60))
    flags = ("-o", "y.npy", *MAX2_FLAGS, "-d", "CPU", "--redis", fleet.url)
    with started("submit", "x.npy", *flags, cwd=tmp_path) as waiting:
        wait_until(lambda: status(fleet)["requests"]["running"])
        worker.kill()
        assert "start one with: poolq worker -d CPU" in waiting.stderr.readline()


def test_metrics_are_served_on_loopback_and_outlive_redis(fleet):
    worker = fleet.start("--nireq", 1, "--log-format", "json", env=FAULTY)
    fleet.client.map([*[plain()] * 8, marked(BUG), "no\nsuch.npy"], MAX2).wait(60)
    waiting = fleet.client.map(
        [plain()] * 3, MAX2, ModelConfig(device="GPU", performance="latency")
    )
    waiting[0].cancel()
    with started("metrics", "--port", 0, "--redis", fleet.url) as exporter:
        url = exporter.stderr.readline().split()[-1]
        assert [c.laddr.ip for c in psutil.Process(exporter.pid).net_connections()] == ["127.0.0.1"]

        def scrape():
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
                families = text_string_to_metric_families(reply.read().decode())
            return {(s.name[6:], *s.labels.values()): s.value for f in families for s in f.samples}

        found = scrape()
        outcomes = {key[1]: n for key, n in found.items() if key[0] == "outcomes_total" and n}
        assert outcomes == {"OK": 8, "UNEXPECTED": 1, "NOT_FOUND": 1, "INFER_CANCELLED": 1}
        assert (found["queue_depth", "GPU", "medium"], found["queue_depth", "CPU", "low"]) == (2, 0)
        assert (found["queue_workers", "GPU"], found["queue_workers", "ANY"]) == (0, 1)
        assert found["stage_seconds_total", "pool"] > found["stage_seconds_total", "upload"] == 0

        lines = [json.loads(line) for line in worker.log.splitlines()]
        requests = [line for line in lines if "request" in line]
        assert sum(line["jobs"] for line in requests) == 9
        assert [line["status"] for line in requests if line["failed"]] == ["UNEXPECTED"]
        assert {line["worker"] for line in lines} == {worker.name}
        assert any("ZeroDivisionError" in line.get("traceback", "") for line in lines)

        fleet.redis.kill()
        assert scrape() == {("redis_up",): 0}
        fleet.redis.start()
        exporter.terminate()
        assert exporter.wait(10) == 0


def test_a_worker_answers_celerys_ping_and_the_health_check(served):
    names = {worker.name for worker in served.workers}
    ping = [sys.executable, "-m", "celery", "-A", "poolq_worker.app", "inspect", "ping"]
    chosen = ("--json", "--timeout", "30", "--destination", ",".join(names))
    environment = os.environ | {"POOLQ_REDIS_URL": served.url}
    done = subprocess.run([*ping, *chosen], env=environment, capture_output=True, check=True)
    assert json.loads(done.stdout) == {name: {"ok": "pong"} for name in names}

    assert set(command(served, "health")[1].split()) == names
    with pytest.raises(poolq.NotFound, match="pid 1 "):
        command(served, "health", "--pid", 1)


def test_progress_never_falls_while_a_pyramid_is_streamed(small, tmp_path):
    x, seen = plain(0, (1500, 1500)), []
    with ThreadPoolExecutor(1) as threads:
        before = {batch["batch"] for batch in status(small)["batches"]}
        out = tmp_path / "y.ome.zarr"
        running = threads.submit(lambda: small.client.submit(x, MAX2, out=out, levels=3).result(60))
        (id,) = wait_until(lambda: {batch["batch"] for batch in status(small)["batches"]} - before)
        while not running.done():
            (batch,) = status(small, id)["batches"]
            seen.append((batch["finished"], batch["tiles_finished"]))
        assert running.result() == out
    assert seen == sorted(seen)
    assert len(set(seen)) > 2


def test_two_handles_may_assemble_one_output(small, tmp_path):
    for out in (tmp_path / f"{n}.npy" for n in range(3)):
        job = small.client.submit(plain(0, (900, 900)), MAX2, out=out)
        with ThreadPoolExecutor(2) as threads:
            found = threads.map(lambda each: each.result(60), [job, small.client.job(job.id)])
            assert list(found) == [out, out]


def test_a_stream_that_is_closed_early_is_finished(served):
    before = {batch["batch"] for batch in status(served)["batches"]}
    outcomes = served.client.stream((plain() for _ in range(10**6)), MAX2)
    next(outcomes)
    outcomes.close()
    (batch,) = (each for each in status(served)["batches"] if each["batch"] not in before)
    assert batch["state"] == "finished"
    batches.trim(served.client._session.server, batch["batch"], (2**50, 0))
    with pytest.raises(poolq.NotFound, match="is a stream"):
        command(served, "wait", batch["batch"])


def test_another_handle_waits_for_jobs_that_are_still_to_be_submitted(served):
    before, seen = {batch["batch"] for batch in status(served)["batches"]}, []

    def inputs():
        yield plain()
        (id,) = {batch["batch"] for batch in status(served)["batches"]} - before
        served.client.job(f"{id}-0").wait(60)
        seen.append(served.client.batch(id).wait(0.1))
        yield plain()

    assert served.client.map(inputs(), MAX2).wait(60) == StatusCode.OK
    assert seen == [StatusCode.RESULT_NOT_READY]
