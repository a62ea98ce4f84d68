"""The ledger's scripts on a real Redis, with the test in the place of a worker."""

import json

import pytest

from poolq_shared.config.model_config import ModelConfig
from poolq_shared.ledger import attempts
from poolq_shared.ledger import fleet as ledger_fleet
from poolq_shared.ledger.connection import Server
from poolq_shared.status import StatusCode
from poolq_shared.wire.messages import Result
from poolq_shared.wire.tensors import describe
from tests.marks import MAX2, assert_max2, max2, plain
from tests.processes import wait_until

QUEUE = "poolq:queue:ANY:medium"
LEASE = 0.2


class StandIn:
    def __init__(self, fleet):
        self.raw, self.server = fleet.redis.raw, Server(fleet.url)
        self.beat()

    def beat(self, *deliveries, routes=("ANY",), lease=LEASE):
        worker = ledger_fleet.Worker("stand-in", "GPU.0", 0, 1, 0)
        ledger_fleet.beat(self.server, worker, routes, lease, deliveries, leaving=False)

    def pop(self, queue=QUEUE):
        """The delivery id of the next message, once a tick has put one there."""
        return json.loads(
            wait_until(lambda: ledger_fleet.tick(self.server) or self.raw.rpop(queue))
        )["headers"]["id"]

    def claim(self, delivery):
        return attempts.claim(
            self.server, delivery.split("#")[0], delivery, "stand-in", "CPU", LEASE
        )

    def commit(self, attempt, offset=0, jobs=None):
        outputs = {
            job: max2(plain(job)) + offset for job in (attempt.jobs if jobs is None else jobs)
        }
        finished = [
            attempts.Finished(Result(job, StatusCode.OK, "", (describe(y),)), [y])
            for job, y in outputs.items()
        ]
        return attempts.commit(self.server, attempt, finished)


@pytest.fixture
def worker(fleet):
    return StandIn(fleet)


def outcomes_recorded(fleet, batch):
    return int(fleet.redis.raw.hget(f"poolq:batch:{batch.id}", "finished"))


def test_a_message_carries_no_tensor(fleet):
    fleet.client.submit(plain(0, (512, 512)), MAX2)
    (message,) = fleet.redis.raw.lrange(QUEUE, 0, -1)
    assert len(message) < 512


def test_a_duplicate_message_stops_at_the_claim(fleet, worker):
    fleet.client.submit(plain(), MAX2)
    delivery = worker.pop()
    assert worker.claim(delivery).number == 1
    assert worker.claim(delivery) is None


def test_a_message_that_is_popped_and_lost_comes_again_before_newer_ones(fleet, worker):
    first, _ = (fleet.client.submit(plain(), MAX2) for _ in range(2))
    worker.pop()
    wait_until(lambda: ledger_fleet.tick(worker.server) or worker.raw.llen(QUEUE) == 2)
    assert worker.commit(worker.claim(worker.pop()))
    assert first.outcome(5).attempts == 1


def test_only_the_current_attempt_commits(fleet, worker):
    batch = fleet.client.map([plain()], MAX2)
    stale = worker.claim(worker.pop())
    current = worker.claim(worker.pop())
    assert not worker.commit(stale, offset=1)
    assert worker.commit(current)
    assert not worker.commit(stale, offset=1)
    assert_max2(batch.results(5), [plain()])
    assert outcomes_recorded(fleet, batch) == 1


def test_a_commit_may_be_repeated(fleet, worker):
    batch = fleet.client.map([plain()], MAX2)
    attempt = worker.claim(worker.pop())
    assert worker.commit(attempt)
    worker.commit(attempt)
    assert_max2(batch.results(5), [plain()])
    assert outcomes_recorded(fleet, batch) == 1


def test_a_cancel_and_a_commit_compete_for_each_job_of_a_pack(fleet, worker):
    batch = fleet.client.map([plain(seed) for seed in range(12)], MAX2)
    attempt = worker.claim(worker.pop())
    assert attempt.jobs == [0, 1, 2]
    assert batch[1].cancel()
    assert worker.commit(attempt)
    assert not batch[2].cancel()
    assert batch.cancel() == 9
    assert [o.index for o in batch.outcomes(timeout=5) if o.status == StatusCode.OK] == [0, 2]
    assert outcomes_recorded(fleet, batch) == 12
    assert fleet.redis.keys("poolq:*puts:*") == []
    assert fleet.redis.raw.hgetall("poolq:room") == {b"total": b"0"}


def test_a_job_is_unexpected_after_ten_expired_leases(fleet, worker):
    job = fleet.client.submit(plain(), MAX2)
    for _ in range(10):
        assert worker.claim(worker.pop())
    outcome = job.outcome(10)
    assert (outcome.status, outcome.attempts) == (StatusCode.UNEXPECTED, 10)


def test_held_requests_are_released_one_for_one(fleet, worker):
    batch = fleet.client.map(
        [plain(seed) for seed in range(4)], MAX2, ModelConfig(max_async_requests=2)
    )
    assert worker.raw.llen(QUEUE) == 2
    assert worker.commit(worker.claim(worker.pop()))
    assert worker.raw.llen(QUEUE) == 2
    assert batch[3].status() == StatusCode.INFER_NOT_STARTED
    batch.cancel()


def test_hetero_passes_on_only_what_its_first_device_left(fleet, worker):
    worker.beat(routes=("ANY", "GPU", "CPU"), lease=60)
    batch = fleet.client.map(
        [plain(seed) for seed in range(8)], MAX2, ModelConfig(device="HETERO:GPU,CPU")
    )
    first = worker.claim(worker.pop("poolq:queue:GPU:medium"))
    assert (first.jobs, first.can_pass_on) == ([0, 1], True)
    assert worker.commit(first, jobs=[1])
    second = worker.claim(worker.pop("poolq:queue:CPU:medium"))
    assert (second.jobs, second.can_pass_on) == ([0], False)
    assert worker.commit(second)
    assert_max2([batch[0].result(5), batch[1].result(5)], [plain(0), plain(1)])
    batch.cancel()


@pytest.mark.parametrize(
    ("device", "routes"),
    [("GPU.1", ["GPU.1"]), ("MULTI:GPU.2,CPU", ["CPU", "GPU.2"]), ("MULTI:GPU,CPU", ["ANY"])],
)
def test_a_request_is_offered_to_exactly_its_devices(fleet, device, routes):
    job = fleet.client.submit(plain(), MAX2, ModelConfig(device=device))
    assert fleet.redis.keys("poolq:queue:*") == [f"poolq:queue:{route}:medium" for route in routes]
    job.cancel()
