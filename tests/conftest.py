import functools
import os
from contextlib import ExitStack

import pytest

from tests.marks import FAULTY
from tests.processes import Fleet


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs CuPy and a GPU")


def pytest_configure(config):
    """Keeps compiled kernels in pytest's cache, and the developer's Redis out of reach."""
    os.environ.setdefault("POOLQ_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "kernels"))
    os.environ["POOLQ_REDIS_URL"] = "unix:///nonexistent/redis.sock"


@pytest.fixture
def fleet():
    """A Redis of the test's own, with no worker yet."""
    with Fleet() as fleet:
        yield fleet


@pytest.fixture(scope="session")
def _served_fleets():
    with ExitStack() as stack:

        @functools.cache
        def served_by(device):
            fleet = stack.enter_context(Fleet())
            workers = [fleet.launch("-d", device, "--nireq", 2, env=FAULTY) for _ in range(2)]
            for worker in workers:
                worker.await_ready(fleet.client)
            return fleet

        yield served_by


@pytest.fixture(params=["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def served(request, _served_fleets):
    """A shared fleet: two workers of two slots each, on the CPU and then on a GPU."""
    return _served_fleets(request.param)


@pytest.fixture
def client(served):
    return served.client
