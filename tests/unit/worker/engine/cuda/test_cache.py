"""Where compiled CUDA kernels are kept."""

import os
import subprocess
import sys

import numpy as np
import pytest

import poolq
from poolq.direct import gpu_engine
from poolq_shared.pooling.plan import plan_for
from poolq_worker.engine import background

pytestmark = pytest.mark.gpu

# The second call also needs one of CuPy's own kernels, to move the axes.
JOB = """
import numpy as np
from poolq import Pooling, pool
x = np.arange(8.0).reshape(2, 2, 2)
assert pool(x, Pooling("max", 2, layout="CHW"), device="GPU").ravel().tolist() == [3, 7]
assert pool(x, Pooling("max", 2, layout="HCW"), device="GPU").ravel().tolist() == [5, 7]
"""


def run_job(**settings):
    unset = ("POOLQ_CACHE_DIR", "XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUPY_CACHE_IN_MEMORY")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    subprocess.run([sys.executable, "-c", JOB], env=env | settings, check=True)


def test_job_runs_where_nothing_can_be_made_under_home(tmp_path):
    (tmp_path / "home").touch()  # Unlike a folder's mode, a file stops root too.
    run_job(HOME=str(tmp_path / "home"))


def test_second_process_reuses_the_kernels_in_the_bounded_cache(tmp_path):
    def entries():
        run_job(HOME=str(tmp_path), POOLQ_CACHE_DIR=str(tmp_path / "ours"))
        return {path: path.stat().st_ino for path in (tmp_path / "ours").rglob("*.kernel")}

    first = entries()
    assert first
    assert entries() == first


def test_a_shape_that_comes_back_earns_its_kernel_while_another_serves(monkeypatch):
    import cupy

    monkeypatch.delenv("POOLQ_COMPILE", raising=False)
    x, pooling = cupy.random.rand(8, 16, 121, 123, dtype="f4"), poolq.Pooling("max", 3, stride=2)
    wanted = poolq.pool(x.get(), pooling)
    runner = gpu_engine(0).shortcut(plan_for(pooling, x), None, 1)._run

    def is_dedicated():
        np.testing.assert_array_equal(poolq.pool(x, pooling).get(), wanted)
        return "SIZES" in dict(runner._launches[16]._recipe.program.constants)

    with background.lock:  # The compiler is busy, and no call waits for it.
        assert not any(is_dedicated() for _ in range(5))
    is_dedicated()
    background.settle()
    assert is_dedicated()
