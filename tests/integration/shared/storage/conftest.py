import pytest

from tests import s3
from tests.marks import FAULTY
from tests.processes import Fleet


@pytest.fixture(scope="session")
def _apart(s3_proxy, tmp_path_factory):
    with Fleet() as fleet:
        fleet.data = tmp_path_factory.mktemp("allowed")
        flags = (
            "--nireq",
            1,
            "--memory",
            "2MB",
            "--lease",
            2,
            "--allow",
            "s3://lab",
            "--allow",
            fleet.data,
        )
        fleet.flags, fleet.env = flags, FAULTY | s3.environment(s3_proxy.endpoint)
        for worker in [fleet.launch(*flags, env=fleet.env) for _ in range(2)]:
            worker.await_ready(fleet.client)
        yield fleet
        fleet.assert_everything_expires()


@pytest.fixture
def lab(_apart, bucket):
    """Two workers of little memory, which may open the bucket `lab` and the folder `lab.data`."""
    return _apart


@pytest.fixture(params=["disk", "bucket"])
def store(request, lab, bucket, tmp_path):
    return bucket if request.param == "bucket" else s3.DiskFolder(lab.data / tmp_path.name)
