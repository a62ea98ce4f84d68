import asyncio
import io
import threading

import numpy as np
import pytest
from PIL import Image

import poolq
from poolq_shared.arrays.dtypes import DTYPES, SUPPORTED
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from tests.marks import BUG, MAX2, SLEEP, assert_max2, marked, most_at_once, plain
from tests.oracle import assert_matches
from tests.processes import ROOT, wait_until


def test_a_thousand_jobs_come_back_right_from_both_workers(served):
    inputs = [plain(seed, (2, 3, 8, 8)) for seed in range(1000)]
    names = {worker.name for worker in served.workers}
    # Slow jobs on all four slots first, so that no child is still starting.
    served.client.map([marked(SLEEP, 0.3)] * 4, MAX2).results(60)
    outcomes = list(served.client.map(inputs, MAX2).outcomes(timeout=60))
    assert_max2([outcome.output for outcome in outcomes], inputs)
    assert [outcome.index for outcome in outcomes] == list(range(1000))
    assert {outcome.worker for outcome in outcomes} == names


@pytest.mark.parametrize("dtype", [name for name in SUPPORTED if name != "bool"])
def test_every_dtype_survives_the_trip(client, dtype):
    x = (np.abs(plain(1, (2, 7, 9, 3))) * 30).astype(DTYPES[dtype])
    pooling = Pooling("average", 3, stride=2, pad=1, ceil_mode=True, layout="NHWC")
    assert_matches(client.submit(x, pooling).result(60), x, pooling)


def test_an_array_of_many_chunks_is_whole_and_copied_at_submit(client):
    x = plain(2, (3, 4, 600, 602))
    original = x.copy()
    job = client.submit(x, MAX2)
    x[:] = 0
    assert_max2([job.result(60)], [original])


def test_a_generator_may_reuse_its_buffer(client):
    def reusing():
        buffer = np.empty((8, 8), np.float32)
        for seed in range(200):
            buffer[:] = plain(seed)
            yield buffer

    assert_max2(client.map(reusing(), MAX2).results(60), [plain(seed) for seed in range(200)])


def test_odd_memory_layouts_give_the_same_result(client):
    x = plain(3, (8, 12))
    odd = [x.astype(">f4"), np.asfortranarray(x), np.repeat(x, 2, axis=1)[:, ::2]]
    assert_max2(client.map(odd, MAX2).results(60), [x] * 3)


def test_empty_batches_and_empty_carried_axes(client):
    batch = client.map([], MAX2)
    assert (len(batch), batch.wait(5), batch.results()) == (0, StatusCode.OK, [])
    assert client.submit(np.zeros((0, 3, 4, 4)), MAX2).result(60).shape == (0, 3, 2, 2)


@pytest.mark.parametrize("id", ["0123456789abcdef-0", "nonsense", "", "a:outcomes"])
def test_an_unknown_id_is_not_found(fleet, id):
    assert fleet.client.job(id).status() == StatusCode.NOT_FOUND
    assert fleet.client.batch(id).wait() == StatusCode.NOT_FOUND
    with pytest.raises(poolq.NotFound, match=id or None):
        fleet.client.job(id).result()


def test_a_queued_job_has_not_started_and_says_that_no_worker_lives(fleet):
    job = fleet.client.submit(plain(), MAX2, ModelConfig(device="GPU"))
    assert job.wait(0.05) == StatusCode.INFER_NOT_STARTED
    with pytest.raises(poolq.InferNotStarted, match="poolq worker -d GPU"):
        job.result(0)
    assert fleet.client.job(job.id.replace("-0", "-1")).status() == StatusCode.NOT_FOUND


def test_a_running_job_is_not_ready(client):
    job = client.submit(marked(SLEEP, 1), MAX2)
    wait_until(lambda: job.status() == StatusCode.RESULT_NOT_READY)
    with pytest.raises(poolq.ResultNotReady):
        job.outcome(0)
    assert job.wait(60) == StatusCode.OK


def test_a_bad_input_fails_alone(client, tmp_path):
    inputs = [plain(seed) for seed in range(200)]
    bad = {
        3: (np.zeros((1, 1)), StatusCode.PARAMETER_MISMATCH),
        4: (np.zeros((4, 4), complex), StatusCode.NOT_IMPLEMENTED),
        50: (tmp_path / "absent.npy", StatusCode.NOT_FOUND),
        77: (None, StatusCode.PARAMETER_MISMATCH),
        120: (marked(BUG), StatusCode.UNEXPECTED),
    }
    batch = client.map([bad[i][0] if i in bad else x for i, x in enumerate(inputs)], MAX2)
    assert batch.wait(60) == StatusCode.PARAMETER_MISMATCH
    for outcome in batch.outcomes():
        if outcome.index in bad:
            assert outcome.status == bad[outcome.index][1]
        else:
            assert_max2([outcome.output], [inputs[outcome.index]])
    assert "absent.npy" in batch[50].outcome().message
    with pytest.raises(poolq.ParameterMismatch, match="no window fits"):
        batch.results()


def test_submit_raises_what_shape_and_dtype_rule_out(fleet):
    with pytest.raises(poolq.ParameterMismatch, match="CHW, HWC, DHW or NCW"):
        fleet.client.submit(np.zeros((4, 4, 4)), MAX2)
    assert fleet.redis.keys() == []


def test_max_async_requests_lets_two_overlap_and_never_three(client):
    inputs = [marked(SLEEP, 0.15, seed) for seed in range(8)]
    limited = ModelConfig(max_async_requests=2)
    assert most_at_once(client.map(inputs, MAX2, limited).outcomes(timeout=60)) == 2
    jobs = [client.submit(x, MAX2, limited) for x in inputs]
    assert most_at_once(job.outcome(60) for job in jobs) == 2
    assert most_at_once(client.map(inputs, MAX2).outcomes(timeout=60)) > 2


def test_block_false_refuses_a_job_beyond_max_async_requests(fleet):
    config = ModelConfig(max_async_requests=2)
    jobs = [fleet.client.submit(plain(), MAX2, config, block=False) for _ in range(2)]
    with pytest.raises(poolq.RequestBusy, match="max_async_requests"):
        fleet.client.submit(plain(), MAX2, config, block=False)
    jobs[0].cancel()
    fleet.client.submit(plain(), MAX2, config, block=False)


def test_a_cpu_worker_never_runs_a_gpu_job(fleet):
    on_gpu = [fleet.client.submit(plain(), MAX2, ModelConfig(device=d)) for d in ("GPU", "GPU.0")]
    fleet.start("--nireq", 1)
    assert fleet.client.submit(plain(), MAX2, ModelConfig(device="cpu")).outcome(60).device == "CPU"
    assert [job.wait(0.2) for job in on_gpu] == [StatusCode.INFER_NOT_STARTED] * 2


def test_an_output_is_collected_once_and_only_its_own(served):
    inputs = [plain(seed) for seed in range(64)]
    batch = served.client.map(inputs, MAX2)
    assert batch.wait(60) == StatusCode.OK
    with poolq.connect(served.url) as other:
        assert_max2([other.job(batch[1].id).result()], [inputs[1]])
        assert_max2([batch[0].result(), batch[0].result()], [inputs[0]] * 2)
        assert len(other.batch(batch.id)) == 64
    assert batch[1].status() == StatusCode.OK
    with pytest.raises(poolq.NotAllocated, match="another handle collected it"):
        batch[1].result()
    assert sum(outcome.output is not None for outcome in batch.outcomes()) == 63
    assert served.redis.keys(f"poolq:*puts:{batch.id}*") == []


def test_files_go_in_and_out(client, tmp_path):
    cell = ROOT / "examples" / "cell.png"
    expected = np.asarray(Image.open(cell))
    job = client.submit(cell, MAX2, out=tmp_path / "small.png")
    assert job.wait(60) == StatusCode.OK
    assert_max2([np.asarray(Image.open(tmp_path / "small.png"))], [expected])
    assert job.result() == tmp_path / "small.png"
    assert_max2([client.submit(io.BytesIO(cell.read_bytes()), MAX2).result(60)], [expected])
    (tmp_path / "theirs.png").touch()
    with pytest.raises(poolq.GeneralError, match="exists"):
        client.submit(cell, MAX2, out=tmp_path / "theirs.png")

    paths = client.map([cell, plain()], MAX2, out=tmp_path / "many").results(60)
    assert paths == [tmp_path / "many" / "cell.png", tmp_path / "many" / "1.npy"]
    assert_max2([np.load(paths[1])], [plain()])


def test_an_output_that_cannot_be_written_stays_in_redis(client, tmp_path):
    (tmp_path / "blocked").touch()
    job = client.submit(plain(), MAX2, out=tmp_path / "blocked" / "y.npy")
    assert job.wait(60) == StatusCode.GENERAL_ERROR
    (tmp_path / "blocked").unlink()
    assert_max2([np.load(client.job(job.id).result(60))], [plain()])


def test_retry_failed_reads_a_mended_file_and_keeps_order(client, tmp_path):
    batch = client.map([plain(0), tmp_path / "late.npy", marked(BUG), "x" * 300], MAX2)
    batch.wait(60)
    np.save(tmp_path / "late.npy", plain(1))
    again = batch.retry_failed()
    assert [outcome.status for outcome in again.outcomes(timeout=60)] == [
        StatusCode.OK,
        StatusCode.UNEXPECTED,
        StatusCode.NETWORK_NOT_READ,
    ]
    assert_max2([again[0].result()], [plain(1)])
    with pytest.raises(poolq.NotAllocated, match="retried"):
        batch.retry_failed()


def test_waiting_blocks_in_redis_and_does_not_poll(fleet):
    job = fleet.client.submit(plain(), MAX2)
    waiter = threading.Thread(target=job.wait)
    waiter.start()
    wait_until(lambda: fleet.redis.raw.info()["blocked_clients"] == 1)
    waiter.join(1.5)
    assert fleet.redis.raw.info("commandstats")["cmdstat_xread"]["calls"] <= 3
    job.cancel()
    waiter.join()


def test_await_leaves_the_event_loop_free(client):
    async def main():
        waiting = asyncio.ensure_future(client.submit(marked(SLEEP, 0.5), MAX2))
        beats = 0
        while not waiting.done():
            await asyncio.sleep(0.01)
            beats += 1
        return beats, waiting.result()

    beats, output = asyncio.run(main())
    assert beats > 5
    assert_max2([output], [marked(SLEEP, 0.5)])


def test_workers_are_listed(served):
    listed = served.client.workers()
    assert {(w.pid, w.slots) for w in listed} == {(w.pid, 2) for w in served.workers}


@pytest.mark.gpu
def test_cupy_and_pytorch_arrays_on_a_gpu_are_inputs(client):
    import cupy

    torch = pytest.importorskip("torch")
    x = plain(0, (2, 3, 600, 600))
    inputs = [cupy.asarray(x), torch.from_numpy(x), torch.from_numpy(x).cuda().requires_grad_()]
    assert_max2(client.map(inputs, MAX2).results(60), [x] * 3)
    assert_max2([client.submit(inputs[0][..., ::2], MAX2).result(60)], [x[..., ::2]])
