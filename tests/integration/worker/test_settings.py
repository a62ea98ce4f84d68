"""Each setting's effect, seen from outside."""

import json
import os
from pathlib import Path

import numpy as np
import psutil
import pytest

from poolq_shared.config.model_config import ModelConfig
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from tests.marks import (
    FAULTY,
    MAX2,
    MEET_ANOTHER,
    SLEEP,
    assert_max2,
    marked,
    max2,
    most_at_once,
    plain,
)
from tests.processes import ROOT, cli, wait_until

CORES = sorted(os.sched_getaffinity(0))


def test_a_higher_priority_is_taken_first(fleet):
    asked = [(p, d) for p in ("low", "none", "high") for d in ("CPU", "AUTO")]
    jobs = [fleet.client.submit(plain(), MAX2, ModelConfig(priority=p, device=d)) for p, d in asked]
    fleet.start("--nireq", 1)
    order = sorted(range(6), key=lambda i: jobs[i].outcome(60).started)
    assert [asked[i][0] for i in order] == ["high", "high", "none", "none", "low", "low"]


def test_queue_timeout_fails_unserved_jobs_held_ones_too(fleet):
    config = ModelConfig(device="GPU.3", queue_timeout=0.2, max_async_requests=1)
    outcomes = list(fleet.client.map([plain()] * 4, MAX2, config).outcomes(timeout=20))
    assert {outcome.status for outcome in outcomes} == {StatusCode.NETWORK_NOT_LOADED}
    assert "no worker served GPU.3" in outcomes[0].message


def test_queue_timeout_spares_a_job_that_waits_for_a_busy_worker(client):
    config = ModelConfig(queue_timeout=0.1, max_async_requests=1)
    assert client.map([marked(SLEEP, 1.5), plain()], MAX2, config).wait(60) == StatusCode.OK


def test_time_limit_stops_a_hung_job_alone_and_replaces_the_child(fleet):
    worker = fleet.start("--nireq", 1, env=FAULTY)
    fleet.client.submit(plain(), MAX2).result(60)
    (child,) = worker.children()
    batch = fleet.client.map([marked(SLEEP, 600), *[plain()] * 7], MAX2, ModelConfig(time_limit=1))
    hung, *others = batch.outcomes(timeout=90)
    assert (hung.status, "time_limit of 1 s" in hung.message) == (StatusCode.GENERAL_ERROR, True)
    assert_max2([outcome.output for outcome in others], [plain()] * 7)
    assert not child.is_running()


def test_latency_sends_one_job_to_a_request(client):
    def requests(config):
        return len({o.request_id for o in client.map([plain()] * 64, MAX2, config).outcomes()})

    assert requests(ModelConfig.min_latency("AUTO")) == 64
    assert requests(ModelConfig()) == 16


def test_the_numbers_of_multi_bound_the_requests(client):
    config = ModelConfig(device="MULTI:GPU(2),CPU(1)")
    assert (
        most_at_once(client.map([marked(SLEEP, 0.2)] * 9, MAX2, config).outcomes(timeout=60)) == 3
    )


def test_preferred_fp16_halves_the_bytes_unless_that_would_harm(served):
    def run(x, pooling=MAX2, precision="preferred_fp16"):
        before = served.redis.raw.info("stats")["total_net_input_bytes"]
        y = served.client.submit(x, pooling, ModelConfig(precision=precision)).result(60)
        return y, (served.redis.raw.info("stats")["total_net_input_bytes"] - before) / x.nbytes

    x = plain(0, (1024, 1024))
    (exact, whole), (rounded, halved) = run(x, precision="exact"), run(x)
    assert (whole, halved) == pytest.approx((1.25, 0.625), abs=0.03)
    assert_max2([exact, rounded], [x, x.astype(np.float16).astype(np.float32)])
    x[5, 5] = 1e6
    assert_max2([run(x)[0]], [x])
    assert run(np.float32([60000, 60000]), Pooling("sum", 2))[0].tolist() == [120000]
    assert run(np.float32([-9999, 3]), Pooling("min", 2, nodata=-9999))[0].tolist() == [3]


def test_cpu_streams_run_parts_of_a_request_at_once(fleet):
    def meet(streams, patience):
        """Both jobs of the first pack succeed only if they are in progress together."""
        inputs = [marked(MEET_ANOTHER, patience)] * 2 + [plain()] * 6
        return fleet.client.map(inputs, MAX2, ModelConfig(num_streams=streams)).wait(60)

    fleet.start("--nireq", 1, env=FAULTY)
    assert meet("GPU:1,CPU:2", 30) == StatusCode.OK
    assert meet("GPU:2,CPU:1", 0.2) == StatusCode.UNEXPECTED


def test_num_threads_caps_the_workers_threads(fleet):
    worker = fleet.start("--nireq", 1, "--nthreads", 2, env={"POOLQ_COMPILE": "always"})
    x = plain(0, (2048, 1024))

    def threads_after(cap):
        assert_max2([fleet.client.submit(x, MAX2, ModelConfig(num_threads=cap)).result(60)], [x])
        return worker.children()[0].num_threads()

    capped = threads_after(1)
    assert threads_after(8) == capped + 1


@pytest.mark.parametrize(
    ("flags", "mask", "slots"),
    [
        (("--cores", CORES[-1]), 1, 1),
        (("--affinity", "big", "--nireq", 1, "--nthreads", 1), 1, 1),
        (("--nthreads", len(CORES)), len(CORES), 1),
    ],
)
def test_a_worker_and_its_children_keep_to_their_cores(fleet, flags, mask, slots):
    worker = fleet.start(*flags)
    (child,) = wait_until(worker.children)
    assert child.cpu_affinity() == psutil.Process(worker.pid).cpu_affinity()
    assert len(child.cpu_affinity()) == mask
    assert "--cores" not in flags or child.cpu_affinity() == [CORES[-1]]
    assert fleet.client.workers()[0].slots == slots


@pytest.mark.parametrize("flags", [("-d", "GPU"), ("--match", "H100")])
def test_a_gpu_worker_with_no_gpu_exits_and_names_the_fix(flags):
    done = cli("worker", *flags, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, timeout=25)
    assert done.returncode == 1
    assert done.stderr.startswith("[ NOT_FOUND ] no GPU is visible; check the NVIDIA driver")


def test_hetero_and_multi_finish_on_the_cpu_with_no_gpu_worker(fleet):
    names = ("HETERO:GPU,CPU", "MULTI:GPU.1,CPU")
    early = [fleet.client.submit(plain(), MAX2, ModelConfig(device=name)) for name in names]
    fleet.start("--nireq", 1)
    late = [fleet.client.submit(plain(), MAX2, ModelConfig(device=name)) for name in names]
    assert [job.outcome(60).device for job in early + late] == ["CPU"] * 4
    wait_until(lambda: not fleet.redis.keys("poolq:queue*"))


def test_query_runs_nothing(served):
    device = served.client.workers()[0].device
    answer = served.client.query(MAX2, (2, 3, 8, 9), np.float16)
    assert (answer.status, answer.output_shape, answer.devices) == (0, (2, 3, 4, 4), [device])
    elsewhere = served.client.query(MAX2, (8, 8), "uint8", ModelConfig(device="GPU.7"))
    assert (elsewhere.devices, "poolq worker -d GPU.7" in elsewhere.message) == ([], True)
    assert served.client.query(MAX2, (8, 8), "complex64").status == StatusCode.NOT_IMPLEMENTED


def test_plan_foretells_the_run(served, tmp_path):
    for seed in range(40):
        np.save(tmp_path / f"{seed}.npy", plain(seed, (1, 3, 8, 8)))
    flags = (tmp_path, "--mode=max", "--kernel=2", "--redis", served.url, "--json")
    planned = json.loads(cli("plan", *flags).stdout)
    assert (planned["input_bytes"], planned["output_bytes"]) == (40 * 768, 40 * 192)
    assert planned["jobs"][0]["output_shape"] == [1, 3, 4, 4]
    assert planned["jobs"][0]["miopen_key"] == MAX2.network_config((1, 3, 8, 8), "float32")
    assert planned["devices"] == [served.client.workers()[0].device]
    batch = served.client.map(sorted(tmp_path.iterdir()), MAX2)
    assert planned["requests"] == len({outcome.request_id for outcome in batch.outcomes()})


def test_plan_devices_and_profile_print_tables(tmp_path):
    cell, flags = ROOT / "examples" / "cell.png", ("--mode=max", "--kernel=2")
    planned = cli("plan", cell, "absent.npy", *flags, env=os.environ | {"POOLQ_REDIS_URL": ""})
    assert (planned.returncode, "330x275 uint8" in planned.stdout) == (1, True)
    assert "[ NOT_FOUND ] absent.npy" in planned.stderr
    assert cli("devices").stdout.splitlines()[1].startswith("CPU ")
    profiled = cli("run", cell, "-o", tmp_path / "y.png", *flags, "--profile", "-d", "CPU")
    rows = [line.split()[:2] for line in profiled.stdout.splitlines()[2:]]
    assert dict(rows) == {
        **dict.fromkeys(("load", "pool", "store"), "EXECUTED"),
        **dict.fromkeys(("upload", "download"), "OPTIMIZED_OUT"),
    }


@pytest.mark.gpu
def test_routing_between_a_gpu_and_the_cpu(fleet):
    def devices(name, inputs):
        outcomes = list(
            fleet.client.map(inputs, MAX2, ModelConfig(device=name)).outcomes(timeout=90)
        )
        assert_max2([outcome.output for outcome in outcomes], inputs)
        return [outcome.device for outcome in outcomes]

    uuid = json.loads(cli("devices", "--json").stdout)[1]["uuid"]
    limited = FAULTY | {"CUPY_GPU_MEMORY_LIMIT": str(8 * 2**20)}
    gpu = fleet.launch("--match", uuid, "--nireq", 1, "--lease", 1, env=limited)
    fleet.start("--nireq", 1, env=FAULTY)
    gpu.await_ready(fleet.client)
    large = plain(0, (2048, 2048))
    assert devices("HETERO:GPU,CPU", [plain(), large, plain()]) == ["GPU.0", "CPU", "GPU.0"]
    assert devices("HETERO:CPU,GPU", [plain()]) == ["CPU"]
    assert devices("cuda:0", [plain()] * 4) == ["GPU.0"] * 4
    assert set(devices("MULTI:GPU,CPU", [marked(SLEEP, 0.2)] * 6)) == {"GPU.0", "CPU"}
    assert devices("GPU", [large]) == ["GPU.0"], "with no next device, it is cut into tiles"
    opened = [str(fd.readlink()) for fd in Path(f"/proc/{gpu.pid}/fd").iterdir()]
    assert not any("nvidia" in name for name in opened), "CUDA starts in the child alone"
    gpu.kill()
    assert devices("HETERO:GPU,CPU", [plain()] * 4) == ["CPU"] * 4


@pytest.mark.gpu
def test_gpu_streams_follow_the_config(fleet):
    fleet.start("-d", "GPU", "--nireq", 1)
    x = plain(0, (16, 3, 64, 64))
    for config, streams in [
        (ModelConfig(num_streams="CPU:2,GPU:4"), 4),
        (ModelConfig.min_latency("GPU"), 1),
    ]:
        outcome = fleet.client.submit(x, MAX2, config).outcome(60)
        assert np.array_equal(outcome.output, max2(x))
        assert outcome.profile["upload"].exec_type == f"cuda.copy x{streams}"


@pytest.mark.gpu
def test_a_gpu_worker_without_cupy_exits_and_names_the_fix(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['cupy'] = None\n")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = cli("worker", "-d", "GPU", env=os.environ | {"PYTHONPATH": path})
    assert (done.returncode, "cuda13" in done.stderr) == (1, True)
