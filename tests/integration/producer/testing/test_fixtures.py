"""`poolq.testing`, as a user meets it."""

import doctest
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import poolq
from poolq import testing
from tests.processes import ROOT, wait_until

CONFTEST, EXAMPLE = re.findall(
    r"^```python\n(.*?)^```", (ROOT / "docs" / "testing.md").read_text(), re.S | re.M
)
PYTEST = [sys.executable, "-m", "pytest", "-q", "-W", "error"]


@pytest.fixture
def scratch(monkeypatch):
    """The temporary folder of all that the test starts. `tmp_path` is too long for a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


def left_behind(scratch):
    """The files in `scratch`, and the processes that were started with it or within it."""
    found = list(scratch.iterdir())
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TMPDIR", "").startswith(str(scratch)):
                found.append(process)
    return found


def test_the_manuals_example_passes_and_touches_nothing_else(scratch, tmp_path, monkeypatch):
    (tmp_path / "conftest.py").write_text(f"from poolq.testing import Fleet\n{CONFTEST}")
    (tmp_path / "test_example.py").write_text(EXAMPLE)
    with testing.Fleet() as own:
        monkeypatch.setenv("POOLQ_REDIS_URL", own.url)
        before = own.client._session.server.info()["total_connections_received"]
        done = subprocess.run(PYTEST, cwd=tmp_path, capture_output=True, text=True)
        assert own.client._session.server.info()["total_connections_received"] == before
    assert "3 passed in" in done.stdout, done.stdout + done.stderr
    assert left_behind(scratch) == []


def test_nothing_outlives_a_killed_pytest(scratch, tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_doomed.py").write_text(
        "import os\ndef test_doomed(poolq_client):\n    os.kill(os.getpid(), 9)\n"
    )
    assert subprocess.run(PYTEST, cwd=tmp_path).returncode == -signal.SIGKILL
    wait_until(lambda: left_behind(scratch) == [], 20)


def test_a_frozen_worker_is_ended_too_and_its_log_stays_readable(scratch):
    with testing.Fleet() as fleet:
        worker = fleet.start_worker("--nireq", 1, env={"GREETING": "hello"})
        assert psutil.Process(worker.pid).environ()["GREETING"] == "hello"
        shown = f"<Worker {worker.name}: pid {worker.pid}, running>"
        assert repr(fleet) == f"<Fleet at {fleet.url}, workers=[{shown}]>"
        wait_until(lambda: "is ready" in worker.log)
        os.killpg(worker.pid, signal.SIGSTOP)
    assert left_behind(scratch) == []
    assert repr(worker) == shown.replace("running", "ended")
    assert f"{worker.name} is ready" in worker.log
    fleet.close()


def test_a_worker_that_does_not_start_gives_its_reason(poolq_fleet):
    with pytest.raises(poolq.GeneralError, match=r"(?s)worker --help.*exited with 2.*--colour"):
        poolq_fleet.start_worker("--colour")


def test_a_redis_that_does_not_start_gives_its_reason(scratch):
    with pytest.raises(poolq.GeneralError, match=r"(?s)Redis did not start.*maxmemory.*plenty"):
        testing.Fleet("--maxmemory", "plenty")
    assert left_behind(scratch) == []


def test_a_missing_redis_names_the_fix(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(poolq.NotFound, match="apt-get install redis-server"):
        testing.Fleet()


@pytest.mark.parametrize("name", ["a space, 100% ü?", "long" * 30], ids=["odd", "long"])
def test_any_temporary_folder_serves(name, scratch, monkeypatch):
    (scratch / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch / name))
    with testing.Fleet() as fleet:
        assert fleet.client.workers() == []


def test_poolq_needs_no_pytest_and_the_plugin_no_psutil():
    program = (
        "import sys; sys.modules['psutil'] = None\n"
        "import poolq, poolq.cli; assert 'pytest' not in sys.modules\n"
        "import poolq.testing"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["Fleet", "Worker"])
def test_the_docstrings_example_runs(name):
    scope = {"Fleet": testing.Fleet, "Pooling": poolq.Pooling}
    (example,) = [
        found
        for found in doctest.DocTestFinder().find(getattr(testing, name), globs=scope)
        if found.examples
    ]
    assert doctest.DocTestRunner().run(example) == (0, 1)
