"""Workers that are killed, frozen, stopped or crashed, by real signals."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from poolq_shared.config.model_config import ModelConfig
from poolq_shared.status import StatusCode
from tests.marks import (
    BREAK_CUDA,
    FAULTY,
    HOLD_GIL,
    MAX2,
    SEGFAULT,
    SLEEP,
    assert_max2,
    marked,
    max2,
    plain,
)
from tests.processes import wait_until


def start(fleet, *flags, lease=1):
    return fleet.start("--nireq", 1, "--lease", lease, *flags, env=FAULTY)


def running(fleet, x, *config, **options):
    job = fleet.client.submit(x, MAX2, *config, **options)
    wait_until(lambda: job.status() == StatusCode.RESULT_NOT_READY)
    return job


def test_a_killed_workers_job_runs_on_another_within_ten_seconds_at_the_default_lease(fleet):
    doomed = start(fleet, lease=5)
    job = running(fleet, marked(SLEEP, 1))
    doomed.signal_all(signal.SIGSTOP)
    silent_since = fleet.redis.raw.time()[0]
    other = start(fleet, lease=5)
    doomed.kill()
    outcome = job.outcome(60)
    assert (outcome.worker, outcome.attempts) == (other.name, 2)
    assert outcome.started - silent_since < 10 + 1  # Redis's clock was read to the second.
    assert_max2([outcome.output], [marked(SLEEP, 1)])


def test_a_killed_childs_job_runs_again(fleet):
    worker = start(fleet)
    job = running(fleet, marked(SLEEP, 1))
    worker.children()[0].kill()
    assert (job.wait(60), job.outcome().attempts) == (StatusCode.OK, 2)


def test_a_job_sent_to_a_frozen_idle_worker_is_not_lost(fleet):
    frozen = start(fleet, lease=2)
    fleet.client.submit(plain(), MAX2).result(60)

    def freeze_while_it_pops():
        frozen.signal_all(signal.SIGSTOP)
        job = fleet.client.submit(plain(1), MAX2)
        if not fleet.redis.raw.exists("poolq:queue:ANY:medium"):
            return job
        frozen.signal_all(signal.SIGCONT)
        job.result(60)
        return None

    job = wait_until(freeze_while_it_pops)
    frozen.kill()
    other = start(fleet, lease=2)
    assert (job.outcome(60).worker, job.outcome().attempts) == (other.name, 1)


def test_a_frozen_worker_that_wakes_alters_no_result(fleet, tmp_path):
    flags = ("--allow", tmp_path)
    frozen = fleet.start("--nireq", 2, "--lease", 1, *flags, env=FAULTY)
    x, out = marked(SLEEP, 2), tmp_path / "y.npy"
    np.save(tmp_path / "x.npy", x)
    jobs = [running(fleet, x), running(fleet, tmp_path / "x.npy", out=out)]
    frozen.signal_all(signal.SIGSTOP)
    other = fleet.start("--nireq", 2, "--lease", 1, *flags, env=FAULTY)
    assert [job.wait(60) for job in jobs] == [StatusCode.OK] * 2
    written = out.stat()

    frozen.signal_all(signal.SIGCONT)
    wait_until(lambda: frozen.log.count(", stale:") == 2)
    assert [job.outcome().worker for job in jobs] == [other.name] * 2
    assert_max2([jobs[0].result(), np.load(out)], [x, x])
    assert out.stat().st_ino == written.st_ino
    assert sorted(path.name for path in tmp_path.rglob("*.[np]*")) == [".poolq", "x.npy", "y.npy"]
    assert fleet.redis.raw.xlen(f"poolq:batch:{jobs[0].id[:-2]}:outcomes") == 1
    assert fleet.redis.keys("poolq:outputs:*") == []


def test_a_job_ten_leases_long_that_holds_the_gil_runs_once(fleet):
    fleet.start("--nireq", 2, "--lease", 1, env=FAULTY)
    outcome = fleet.client.submit(marked(HOLD_GIL, 10), MAX2).outcome(60)
    assert (outcome.status, outcome.attempts) == (StatusCode.OK, 1)


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGTERM), (os.killpg, signal.SIGHUP)],
)
def test_a_stop_finishes_what_started_takes_nothing_new_and_exits_0(fleet, send, number):
    worker = start(fleet)
    started = running(fleet, marked(SLEEP, 4))
    later = fleet.client.submit(plain(), MAX2)
    send(worker.pid, number)
    wait_until(lambda: not fleet.client.workers())
    assert (started.wait(60), started.outcome().attempts) == (StatusCode.OK, 1)
    assert worker.exit_code(30) == 0
    assert later.status() == StatusCode.INFER_NOT_STARTED
    assert "Traceback" not in worker.log


@pytest.mark.parametrize(
    ("device", "fault"), [("CPU", SEGFAULT), pytest.param("GPU", BREAK_CUDA, marks=pytest.mark.gpu)]
)
def test_a_job_that_kills_its_process_is_unexpected_and_its_pack_is_ok(fleet, device, fault):
    worker = start(fleet, "-d", device)
    inputs = [plain(seed) for seed in range(16)]
    outcomes = list(
        fleet.client.map([*inputs[:2], marked(fault), *inputs[3:]], MAX2).outcomes(timeout=120)
    )
    crashed = outcomes.pop(2)
    assert (crashed.status, crashed.attempts) == (StatusCode.UNEXPECTED, 4)
    assert "crashed its worker process 3 times" in crashed.message
    assert_max2([outcome.output for outcome in outcomes], inputs[:2] + inputs[3:])
    assert np.array_equal(fleet.client.submit(plain(), MAX2).result(60), max2(plain()))
    assert worker.process.poll() is None


def test_the_first_slots_are_forked_and_one_that_replaces_them_is_spawned(fleet):
    worker = start(fleet)
    (slot,) = worker.children()
    assert slot.cmdline() == slot.parent().cmdline()
    assert slot.environ()["MALLOC_ARENA_MAX"] == "1"
    slot.kill()
    wait_until(lambda: any("spawn_main" in " ".join(each.cmdline()) for each in worker.children()))
    assert_max2([fleet.client.submit(plain(), MAX2).result(60)], [plain()])


def test_a_job_that_hangs_with_the_gil_is_stopped_at_its_time_limit(fleet):
    start(fleet)
    job = fleet.client.submit(marked(HOLD_GIL, 600), MAX2, ModelConfig(time_limit=1))
    assert job.wait(60) == StatusCode.GENERAL_ERROR
    assert fleet.client.submit(plain(), MAX2).wait(60) == StatusCode.OK


def test_a_cancelled_job_never_starts_later_and_frees_its_tensors(fleet):
    early = fleet.client.submit(plain(), MAX2)
    assert (early.cancel(), early.cancel()) == (True, False)
    start(fleet)
    busy = running(fleet, marked(SLEEP, 1))
    queued = fleet.client.submit(plain(), MAX2)
    assert queued.cancel()
    assert busy.cancel()
    fleet.client.submit(plain(), MAX2).result(60)
    outcomes = [fleet.client.job(job.id).outcome(0) for job in (early, queued, busy)]
    assert {outcome.status for outcome in outcomes} == {StatusCode.INFER_CANCELLED}
    assert [outcome.attempts for outcome in outcomes] == [0, 0, 1]
    assert fleet.redis.keys("poolq:*puts:*") == []
    assert fleet.redis.raw.hget("poolq:room", "total") == b"0"


def test_a_slot_whose_parent_was_killed_as_it_started_ends_with_no_traceback():
    program = """
import billiard
from celery.concurrency.asynpool import Worker
from poolq_worker.celery_app.celery_internals import end_quietly_if_orphaned

slot = Worker(billiard.SimpleQueue(), billiard.SimpleQueue())
slot.outq._reader.close()
end_quietly_if_orphaned()
slot.on_loop_start(pid=0)
print("it went on")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
    assert "Traceback" not in done.stderr
