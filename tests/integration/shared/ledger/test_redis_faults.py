"""A Redis that dies, forgets or fills up."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import redis

import poolq
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.status import StatusCode
from tests.marks import FAULTY, MAX2, SLEEP, assert_max2, marked, plain
from tests.processes import wait_until

SMALL = ("--maxmemory", "24mb")


def test_workers_and_waiters_carry_on_through_a_restart_with_aof(make_fleet):
    fleet = make_fleet("--appendonly", "yes", "--appendfsync", "always")
    fleet.start("--nireq", 2, "--lease", 2, env=FAULTY)
    inputs = [marked(SLEEP, 0.3, seed) for seed in range(8)]
    batch = fleet.client.map(inputs, MAX2)
    with ThreadPoolExecutor(1) as waiter:
        outcomes = waiter.submit(lambda: list(batch.outcomes(timeout=90)))
        batch[0].wait(60)
        fleet.redis.kill()
        time.sleep(2.5)  # The outage outlasts a lease.
        fleet.redis.start()
        assert_max2([outcome.output for outcome in outcomes.result()], inputs)
    assert {outcome.attempts for outcome in outcomes.result()} == {1}


def test_a_redis_that_is_gone_for_good_is_a_general_error(fleet, monkeypatch):
    monkeypatch.setenv("POOLQ_RETRY_SECONDS", "0.3")
    with poolq.connect(fleet.url) as client:
        job = client.submit(plain(), MAX2)
        fleet.redis.kill()
        for call in (job.result, job.wait, client.workers, lambda: client.map([plain()], MAX2)):
            with pytest.raises(poolq.GeneralError, match="unreachable"):
                call()
    fleet.redis.start()


def test_after_redis_comes_back_empty_waiters_get_not_found_and_workers_serve(fleet):
    fleet.start("--nireq", 1, "--lease", 1, env=FAULTY)
    job = fleet.client.submit(marked(SLEEP, 1), MAX2)
    batch = fleet.client.map([plain()] * 3, MAX2)
    wait_until(lambda: job.status() == StatusCode.RESULT_NOT_READY)
    fleet.redis.kill()
    fleet.redis.start()
    assert (job.wait(), batch.wait()) == (StatusCode.NOT_FOUND,) * 2
    assert_max2([fleet.client.submit(plain(), MAX2).result(60)], [plain()])


def test_a_map_of_ten_times_maxmemory_finishes(make_fleet):
    fleet = make_fleet(*SMALL)
    fleet.start("--nireq", 2)
    kinds = [plain(0, (1024, 768)), plain(1, (64, 64)), plain(2, (300, 300))]
    inputs = [kinds[0], *[kinds[1]] * 30, kinds[2]] * 64
    assert sum(x.nbytes for x in inputs) > 10 * 24 * 2**20
    assert_max2(fleet.client.map(inputs, MAX2).results(120), inputs)
    assert fleet.redis.raw.hget("poolq:room", "total") == b"0"


def test_a_wait_that_nothing_can_end_names_the_batch_that_holds_the_room(make_fleet):
    fleet = make_fleet(*SMALL)
    fleet.start("--nireq", 1)
    x, same = plain(0, (800, 1024)), poolq.Pooling("max", 1)
    with poolq.connect(fleet.url) as other:
        hoard = []
        for _ in range(3):
            hoard.append(other.submit(x, same))
            hoard[-1].wait(60)
        with pytest.raises(poolq.RequestBusy, match=hoard[0].id[:-2]):
            fleet.client.submit(x, same)
        for job in hoard:
            job.result()
    assert np.array_equal(fleet.client.submit(x, same).result(60), x)
    larger_than_redis = np.tile(x, (3, 3))
    assert np.array_equal(
        fleet.client.submit(larger_than_redis, same).result(60), larger_than_redis
    )


def test_when_something_else_fills_redis_accepted_jobs_finish_once_there_is_room(make_fleet):
    fleet = make_fleet(*SMALL)
    accepted = fleet.client.map(
        [plain(seed) for seed in range(4)], MAX2, ModelConfig(max_async_requests=1)
    )
    raw = fleet.redis.raw
    raw.setrange("not ours", 40 * 2**20, "x")
    with pytest.raises(redis.OutOfMemoryError):
        raw.set("more", 1)
    worker = fleet.start("--nireq", 1, "--lease", 1)
    for block in (False, True):
        with pytest.raises(poolq.RequestBusy, match="no room"):
            fleet.client.submit(plain(), MAX2, block=block)
    assert accepted.wait(0) == StatusCode.RESULT_NOT_READY
    assert worker.process.poll() is None
    raw.delete("not ours")
    assert_max2(accepted.results(60), map(plain, range(4)))


def test_a_worker_warns_of_a_policy_that_evicts(make_fleet):
    fleet = make_fleet(*SMALL, "--maxmemory-policy", "allkeys-lru")
    assert "set maxmemory-policy to noeviction" in fleet.start("--nireq", 1).log


def test_await_rides_out_an_outage(make_fleet):
    fleet = make_fleet("--appendonly", "yes", "--appendfsync", "always")
    job = fleet.client.submit(plain(), MAX2)

    async def main():
        waiting = asyncio.ensure_future(job)
        fleet.redis.kill()
        await asyncio.wait([waiting], timeout=1)
        fleet.redis.start()
        job.cancel()
        await waiting

    with pytest.raises(poolq.InferCancelled):
        asyncio.run(main())
