import io

import numpy as np
import pytest

import poolq
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from tests.marks import BUG, MAX2, OUT_OF_MEMORY, SLEEP, marked, plain
from tests.processes import wait_until

UNSERVED = ModelConfig(device="GPU.9", max_async_requests=1, queue_timeout=2)


def running(client):
    job = client.submit(marked(SLEEP, 1), MAX2)
    wait_until(lambda: job.status() != StatusCode.INFER_NOT_STARTED)
    return job


def cancelled(client):
    job = client.submit(plain(), MAX2, UNSERVED)
    job.cancel()
    return job


REACH = {
    "GENERAL_ERROR": lambda c: poolq.connect("unix:///nonexistent/redis.sock"),
    "NOT_IMPLEMENTED": lambda c: c.submit(np.zeros(4, complex), MAX2),
    "NETWORK_NOT_LOADED": lambda c: c.submit(plain(), MAX2, UNSERVED).result(60),
    "PARAMETER_MISMATCH": lambda c: c.submit(plain(), Pooling("max", 9)),
    "NOT_FOUND": lambda c: c.job("0" * 16 + "-0").result(),
    "OUT_OF_BOUNDS": lambda c: c.submit(
        np.zeros(256), Pooling("max", 2, save_index=True, index_type="uint8")
    ),
    "UNEXPECTED": lambda c: c.submit(marked(BUG), MAX2).result(60),
    "REQUEST_BUSY": lambda c: [c.submit(plain(), MAX2, UNSERVED, block=False) for _ in range(2)],
    "RESULT_NOT_READY": lambda c: running(c).result(0),
    "NOT_ALLOCATED": lambda c: c.submit(marked(OUT_OF_MEMORY), MAX2).result(60),
    "INFER_NOT_STARTED": lambda c: c.submit(plain(), MAX2, UNSERVED).result(0),
    "NETWORK_NOT_READ": lambda c: c.submit(io.BytesIO(b"\x93NUMPY\x01"), MAX2),
    "INFER_CANCELLED": lambda c: cancelled(c).result(60),
}


@pytest.mark.parametrize("status", StatusCode, ids=lambda status: status.name)
def test_each_status_is_reached_through_the_public_api(client, status):
    if status == StatusCode.OK:
        assert client.submit(plain(), MAX2).wait(60) is StatusCode.OK
        return
    with pytest.raises(poolq.PoolqError, match=rf"^\[ {status.name} \] \w") as raised:
        REACH[status.name](client)
    assert raised.value.status is status
    (public,) = (kind for kind in poolq.PoolqError.__subclasses__() if kind.status is status)
    assert isinstance(raised.value, getattr(poolq, public.__name__))
