"""When the CPU back end compiles, and what it keeps on disk."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from poolq_shared.arrays.inputs import Inputs
from poolq_shared.errors import ParameterMismatch
from poolq_shared.pooling.effort import first_of
from poolq_shared.pooling.plan import plan
from poolq_shared.pooling.pooling import Pooling
from poolq_worker.engine import background, disk
from poolq_worker.engine.arrays import pool_arrays
from poolq_worker.engine.cpu import CpuBackend, compiler
from poolq_worker.engine.cpu.choose import choose
from poolq_worker.engine.cpu.kernels import LazyKernel
from poolq_worker.engine.cpu.simplify import simplify

HALVE = Pooling("max", 2)

SCRIPT = """
import sys, numpy as np
from poolq_shared.pooling.plan import plan
from poolq_shared.pooling import Pooling
from poolq_shared.arrays.inputs import Inputs
from poolq_worker.engine.arrays import pool_arrays
from poolq_worker.engine.cpu import CpuBackend
x = np.arange(660 * 550, dtype=np.float32).reshape(660, 550)
(y,), name = pool_arrays(np, CpuBackend(), plan(Pooling("max", 2), x.shape, x.dtype), Inputs(x))
assert np.array_equal(y, x[1::2, 1::2])
print(name, "numba" in sys.modules)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POOLQ_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("POOLQ_COMPILE", raising=False)
    return tmp_path / "kernels"


def run(backend, x, pooling=HALVE, threads=1):
    return pool_arrays(np, backend, plan(pooling, x.shape, x.dtype), Inputs(x), threads=threads)


def spec_of(pooling, shape):
    return choose(simplify(plan(pooling, shape, np.dtype("float32")).problem))


def start_process(policy):
    environment = {**os.environ, "POOLQ_COMPILE": policy}
    command = [sys.executable, "-c", SCRIPT]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def output_of(process):
    return process.communicate()[0].strip()


def test_one_image_does_not_import_numba():
    assert output_of(start_process("auto")) == "numpy False"


def test_a_stream_of_small_arrays_earns_its_kernel():
    backend, x = CpuBackend(), np.ones((4, 14), np.int16)
    pooling = Pooling("max", (1, 7))
    assert run(backend, x, pooling).kernel == "numpy"
    with background.lock:  # The compiler is busy, and no call waits for it.
        assert {run(backend, x, pooling).kernel for _ in range(14_000)} == {"numpy"}
    run(backend, x, pooling)
    background.settle()
    assert run(backend, x, pooling).kernel == "numba.shuffle"


def test_one_huge_array_earns_its_kernel():
    x = np.ones((4096, 4096), np.int8)
    assert run(CpuBackend(), x, Pooling("max", 25, stride=1)).kernel == "numba.bands"


def test_a_tile_earns_its_kernel_by_those_that_follow():
    backend, x, pooling = CpuBackend(), np.ones((4, 22), np.int16), Pooling("min", (2, 11))
    with first_of(10):
        assert run(backend, x, pooling).kernel == "numpy"
        with first_of(2000):
            assert run(backend, x, pooling).kernel.startswith("numba.")


def test_never_ignores_a_kernel_that_is_ready(monkeypatch):
    x = np.ones((4, 4), np.float32)
    assert run(CpuBackend("always"), x).kernel == "numba.shuffle"
    monkeypatch.setenv("POOLQ_COMPILE", "never")
    assert run(CpuBackend(), x).kernel == "numpy"


def test_an_unknown_policy_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("POOLQ_COMPILE", "yes")
    with pytest.raises(ParameterMismatch, match="POOLQ_COMPILE must be one of auto, always, never"):
        CpuBackend()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_many_shapes_share_few_kernels(layout):
    shapes = [tuple(map(int, s)) for s in np.random.default_rng(0).integers(5, 300, (1000, 4))]
    stem = Pooling("average", 3, stride=2, pad=1, layout=layout)
    assert len({spec_of(stem, shape) for shape in shapes}) <= 5
    planes = [tuple(shape[layout.index(letter)] for letter in "HW") for shape in shapes]
    whole = [Pooling("average", plane, layout=layout) for plane in planes]
    assert len(set(map(spec_of, whole, shapes))) <= 10


@pytest.mark.parametrize("features", [32, 768])
def test_sentences_of_any_length_share_few_kernels(features):
    mean = Pooling("average", output_size=1, layout="WC")
    assert len({spec_of(mean, (length, features)) for length in range(5, 513)}) <= 2


def test_racing_processes_leave_one_entry_that_a_third_loads(cache):
    racers = [start_process("always") for _ in range(2)]
    assert [output_of(racer) for racer in racers] == ["numba.shuffle True"] * 2
    (entry,) = cache.iterdir()
    inode = entry.stat().st_ino
    assert output_of(start_process("always")) == "numba.shuffle True"
    assert entry.stat().st_ino == inode


def test_a_damaged_entry_is_replaced(cache):
    spec = spec_of(HALVE, (8, 8))
    LazyKernel(spec).require()
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compiler.load(spec) is None
    LazyKernel(spec).require()
    assert compiler.load(spec) is not None


def test_an_entry_serves_only_its_own_spec_and_sources(monkeypatch):
    spec = spec_of(HALVE, (8, 8))
    compiler.create(spec)
    assert compiler.load(spec_of(Pooling("max", 3), (9, 9))) is None
    monkeypatch.setattr(compiler, "_toolchain", lambda: "edited")
    assert compiler.load(spec) is None


def test_kernels_compile_where_the_cache_cannot_be_written(cache):
    cache.write_text("not a folder")
    assert callable(LazyKernel(spec_of(HALVE, (8, 8))).require())


def test_the_cache_drops_the_entry_used_longest_ago(cache, monkeypatch):
    monkeypatch.setattr(disk, "MAX_ENTRIES", 2)
    for age, key in enumerate("ab"):
        disk.write(key, b"code")
        os.utime(cache / f"{key}.kernel", (age, age))
    disk.read("a")
    disk.write("c", b"code")
    assert [disk.read(key) for key in "abc"] == [b"code", None, b"code"]


def halve_on_threads(_=None):
    x = np.arange(2**20, dtype=np.float32).reshape(1024, 1024)
    np.testing.assert_array_equal(run(CpuBackend("always"), x, threads=2).arrays[0], x[1::2, 1::2])


def test_callers_may_share_the_threads():
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(halve_on_threads, range(16)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own():
    halve_on_threads()
    child = multiprocessing.get_context("fork").Process(target=halve_on_threads, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
