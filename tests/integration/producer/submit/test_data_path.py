"""Packs, shared memory and streams."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import poolq
from poolq_shared.host import shared_memory
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from tests.marks import BUG, FAULTY, MAX2, SLEEP, assert_max2, marked, plain
from tests.processes import slots_of, wait_until

LARGE = (4, 2, 256, 256)


@pytest.fixture(scope="module", params=["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def local(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", FAULTY["PYTHONPATH"])
        client = poolq.local(request.param, nireq=1)
    with client:
        yield client
    assert not folder_of(client).exists()


def folder_of(client):
    return shared_memory.ROOT / client._session.shm_pool.folder


def large(seed, code=0, seconds=0):
    x = plain(seed, LARGE)
    x.flat[:2] = code, seconds
    return x


def test_large_arrays_bypass_redis_in_one_reused_segment(local):
    def redis_bytes():
        return int(local._session.server.info()["total_net_input_bytes"])

    before, known = redis_bytes(), set(folder_of(local).iterdir())
    inputs = [large(seed) for seed in range(6)]
    outcomes = [local.submit(x, MAX2).outcome(60) for x in inputs]
    assert_max2([outcome.output for outcome in outcomes], inputs)
    assert outcomes[0].profile["load"].exec_type == "shared memory"
    assert redis_bytes() - before < inputs[0].nbytes / 4
    assert len(set(folder_of(local).iterdir()) - known) <= 1


def test_masks_indices_and_odd_arrays_travel_in_shared_memory(local):
    x = np.asfortranarray(large(0))
    mask, masked = x[0, 0] > 0, Pooling("average", 3)
    expected = poolq.pool(x, masked, mask=mask)
    np.testing.assert_allclose(local.submit(x, masked, mask=mask).result(60), expected, atol=1e-5)
    select = Pooling("max", 3, stride=1, save_index=True)
    y, indices = local.submit(x, select).result(60)
    assert np.array_equal((y, indices), poolq.pool(x, select))
    ones, backward = np.ones_like(y), select.backward(x.shape)
    dx = local.submit(ones, backward, indices=indices).result(60)
    assert np.array_equal(dx, poolq.pool(ones, backward, indices=indices))


def test_an_array_of_the_client_is_read_where_it_lies_and_goes_with_its_last_user(local):
    x = local.empty((12, *LARGE))
    x[:] = expected = plain(0, x.shape)
    segment = shared_memory.ROOT / shared_memory.place_of(x).segment
    jobs = [local.submit(part, MAX2) for part in (*x, x[0, ::-1], x[0, 0, 0])]
    del x
    results = [job.result(60) for job in jobs]
    del jobs
    assert not segment.exists()
    assert [bool(getattr(y.base, "base", None)) for y in results[:12]] == [True] * 8 + [False] * 4

    other = local.empty(LARGE)
    other[:] = 0
    for _ in range(12):  # They find no segment that an earlier result still lies in.
        assert not local.submit(other, MAX2).result(60).any()
    assert_max2(results, [*expected, expected[0, ::-1], expected[0, 0, 0]])
    del results
    gc.collect()
    assert not shared_memory.leases


def test_any_client_gives_an_array_to_fill(served, local):
    for client, shape in itertools.product((served.client, local), [(3, 4), (0, 2), 5]):
        x = client.empty(shape, "int16")
        x[:] = 1
        assert (x.shape, x.dtype) == (np.empty(shape).shape, np.int16)


def test_a_long_map_recycles_its_segments(local):
    inputs = [large(0), plain(), large(1)] * 40
    assert_max2(local.map(inputs, MAX2).results(60), inputs)
    assert len(list(folder_of(local).iterdir())) < 60


def test_another_client_collects_from_shared_memory_once(local):
    job = local.submit(large(0), MAX2)
    with poolq.connect(local.url) as other:
        assert_max2([other.job(job.id).result(60)], [large(0)])
    with pytest.raises(poolq.NotAllocated):
        job.result()


def test_a_segment_that_a_lost_attempt_touched_is_never_reused(local):
    x = large(0, SLEEP, 0.5)
    job = local.submit(x, MAX2)
    (segment,) = (
        name for name, batch in local._session.shm_pool.lent_now().items() if batch in job.id
    )
    wait_until(lambda: job.status() == StatusCode.RESULT_NOT_READY)
    for child in slots_of(local.workers()[0].pid):
        child.send_signal(signal.SIGKILL)
    assert_max2([job.result(60)], [x])
    assert job.outcome().attempts == 2
    assert not (shared_memory.ROOT / segment).exists()


def test_a_failed_job_keeps_its_segment_for_a_retry(local):
    batch = local.map([large(0, BUG)], MAX2)
    assert batch[0].outcome(60).status == StatusCode.UNEXPECTED
    assert local.submit(large(1), MAX2).wait(60) == StatusCode.OK
    assert "marked as a bug" in batch.retry_failed()[0].outcome(60).message


def test_redis_carries_the_data_where_there_is_no_shared_memory(local, monkeypatch):
    monkeypatch.setattr(local._session.shm_pool, "folder", "poolq-missing")
    x = plain(0, (3, 3, 600, 600))
    outcome = local.submit(x, MAX2).outcome(60)
    assert outcome.profile["load"].exec_type == "redis"
    assert_max2([outcome.output], [x])


@pytest.mark.parametrize("ordered", [True, False])
def test_a_stream_yields_every_outcome_and_leaves_nothing(served, ordered):
    inputs = [plain(seed) for seed in range(3000)]
    inputs[7], inputs[1500] = None, marked(BUG)
    outcomes = list(served.client.stream(iter(inputs), MAX2, ordered=ordered))
    assert served.redis.keys(f"poolq:*puts:{outcomes[0].request_id[:16]}*") == []
    outcomes = outcomes if ordered else sorted(outcomes, key=lambda outcome: outcome.index)
    assert [outcome.index for outcome in outcomes] == list(range(3000))
    assert [outcome.index for outcome in outcomes if outcome.status] == [7, 1500]
    assert_max2([outcome.output for outcome in outcomes[1501:]], inputs[1501:])


def test_an_endless_stream_reads_only_a_little_ahead_and_cancels_when_closed(served):
    pulled = itertools.count()
    stream = served.client.stream((plain() for _ in pulled), MAX2)
    assert next(pulled) == 0
    *_, last = itertools.islice(stream, 10_000)
    assert next(pulled) < 10_000 + 14 * 256
    stream.close()
    wait_until(lambda: not served.redis.keys(f"poolq:*puts:{last.request_id[:16]}*"))


def test_slow_inputs_are_not_held_back_for_a_pack(client):
    class Slow:
        def __len__(self):
            return 10**6

        def __iter__(self):
            for _ in range(3):
                time.sleep(0.06)
                yield plain()

    assert len({outcome.request_id for outcome in client.stream(Slow(), MAX2)}) == 3


def test_a_thousand_shapes_compile_only_a_few_kernels(fleet, tmp_path):
    fleet.start("--nireq", 1, env={"POOLQ_COMPILE": "always", "POOLQ_CACHE_DIR": str(tmp_path)})
    inputs = [plain(0, (2 * (1 + n // 40), 2 * (1 + n % 40))) for n in range(1000)]
    assert_max2([outcome.output for outcome in fleet.client.stream(inputs, MAX2)], inputs)
    assert 1 <= len(os.listdir(tmp_path / "kernels")) <= 5  # noqa: PTH208


def test_importing_poolq_loads_no_compiler_and_no_celery():
    heavy = "{'numba', 'cupy', 'celery', 'ml_dtypes'}"
    program = f"import sys, poolq; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
