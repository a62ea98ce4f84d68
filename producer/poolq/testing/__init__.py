"""pytest fixtures with a real Redis and real workers. Put this in your top `conftest.py`:

    pytest_plugins = ["poolq.testing"]

The names below are the public interface. The modules of this package are private.

PYTEST_DONT_REWRITE: otherwise pytest warns when this is imported before it is named as a plugin.
"""

from collections.abc import Iterator

import pytest

from poolq.client import Client
from poolq.testing.fleet import Fleet
from poolq.testing.worker import Worker

__all__ = ["Fleet", "Worker", "poolq_client", "poolq_fleet"]


@pytest.fixture(scope="session")
def poolq_client(_poolq_fleet_class: type[Fleet]) -> Iterator[Client]:
    """A `Client` of a private Redis with one CPU worker, which all the tests of a run share.

    def test_halving(poolq_client):
        job = poolq_client.submit([1, 2, 3, 4], poolq.Pooling("max", 2))
        assert job.result(timeout=60).tolist() == [2, 4]
    """
    with _poolq_fleet_class() as fleet:
        # By default it would start a process for each core, in each of pytest-xdist's runners.
        fleet.start_worker("--device", "CPU", "--nireq", 1)
        yield fleet.client


@pytest.fixture
def poolq_fleet(_poolq_fleet_class: type[Fleet]) -> Iterator[Fleet]:
    """A `Fleet` of the test's own: an empty Redis, with no worker yet.

    def test_a_job_waits_for_a_worker(poolq_fleet):
        job = poolq_fleet.client.submit([1, 2, 3, 4], poolq.Pooling("max", 2))
        assert job.status() == poolq.StatusCode.INFER_NOT_STARTED
        poolq_fleet.start_worker("--nireq", 1)
        assert job.result(timeout=60).tolist() == [2, 4]
    """
    with _poolq_fleet_class() as fleet:
        yield fleet


@pytest.fixture(scope="session")
def _poolq_fleet_class() -> type[Fleet]:
    """poolq's own tests override this, with a subclass that can bring about faults."""
    return Fleet
