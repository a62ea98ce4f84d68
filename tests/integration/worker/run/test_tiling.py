"""Jobs larger than a worker's memory, on each route."""

import io
import itertools
import os
import shutil
import signal
import subprocess
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import zarr

import poolq
from poolq.direct_files import run_direct
from poolq_shared import formats
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.jobs import run_tile
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from poolq_shared.wire.messages import decode_report
from tests.marks import (
    BUG,
    FAULTY,
    MAX2,
    OUT_OF_MEMORY_ABOVE,
    SLEEP,
    SMALL,
    assert_max2,
    max2,
    plain,
)
from tests.processes import POOLQ, Fleet, cli, wait_until

VOLUME = np.random.default_rng(0).integers(0, 2**16, (41, 150, 131), np.uint16)
HALVE = Pooling("average", (2, 2, 2), ceil_mode=True)


def tiles_run(fleet):
    """The worker of each tile that has run since the last call."""
    workers, raw = [], fleet.redis.raw
    for key in fleet.redis.keys("poolq:batch:*:outcomes"):
        entries = [fields for _, fields in raw.xrange(key)]
        ended = [(e[b"worker"], r) for e in entries for r in decode_report(e[b"report"]).results]
        if len(ended) > 1:
            workers += [name for name, r in ended if r.status != StatusCode.INFER_CANCELLED]
            raw.delete(key)
    return workers


def marked_planes(code, value, plane, planes=24):
    x = plain(0, (planes, 200, 200))
    x[plane, 0, :2] = code, value
    return x


def assert_room_is_free(fleet, before):
    wait_until(lambda: room(fleet) <= before, 10)


def room(fleet):
    return int(fleet.redis.raw.hget("poolq:room", "total") or 0)


@pytest.mark.parametrize(
    "pooling",
    [
        HALVE,
        Pooling("max", (3, 5, 3), stride=2, pad=1, save_index=True, index_mode="tensor"),
        Pooling("average", output_size=(1, 1, 1)),
        Pooling("mode", (2, 3, 3)),
        Pooling("sum", output_size=(3, 7, 9), nodata=7),
    ],
    ids=lambda pooling: pooling.mode,
)
def test_a_file_in_tiles_equals_the_untiled_run(small, folder, pooling):
    np.save(folder / "x.npy", VOLUME)
    before, _ = room(small), tiles_run(small)
    outcome = small.client.submit(folder / "x.npy", pooling, out=folder / "y.npz").outcome(60)
    assert (outcome.status, outcome.output, outcome.attempts) == (0, folder / "y.npz", 1)
    assert outcome.profile["pool"].real_time_us > 0
    expected = poolq.pool(VOLUME, pooling)
    with np.load(folder / "y.npz") as found:
        np.testing.assert_equal(
            tuple(found.values()), expected if pooling.save_index else (expected,)
        )
    assert len(tiles_run(small)) > 4
    assert [path.suffix for path in (folder / ".poolq").iterdir()] == [".jsonl"]
    assert_room_is_free(small, before)


@pytest.mark.parametrize("suffix", [".zarr", ".h5", ".tif", ".safetensors", ".npy"])
def test_each_format_is_read_and_written_in_tiles(small, folder, suffix):
    source, out = folder / f"x{suffix}", folder / f"y{suffix}"
    small.client.submit(VOLUME, Pooling("max", (1, 1, 1)), out=source).result(60)
    np.testing.assert_array_equal(
        formats.load(small.client.submit(source, HALVE, out=out).result(60)),
        poolq.pool(VOLUME, HALVE),
        strict=True,
    )


def test_workers_a_streaming_producer_and_direct_write_the_same_bytes(small, tmp_path):
    x = np.random.default_rng(1).standard_normal((21, 130, 150), np.float32)
    pooling, written = Pooling("average", (3, 3, 3), stride=2), []
    for folder in (small.data / "routes", tmp_path):
        folder.mkdir(exist_ok=True)
        np.save(folder / "x.npy", x)
        tiles_run(small)
        written.append(
            small.client.submit(folder / "x.npy", pooling, out=folder / "y.npy").result(60)
        )
        assert len(tiles_run(small)) > 4
    written.append(tmp_path / "direct.npy")
    with (
        mock.patch("poolq.direct_files.request_memory", return_value=10**6),
        mock.patch.object(run_tile, "run_tile", wraps=run_tile.run_tile) as tiles,
    ):
        job = Arguments(tmp_path / "x.npy", pooling, written[-1])
        config = ModelConfig(device=small.client.workers()[0].device)
        assert run_direct([job], config, print)[0].status == StatusCode.OK
    assert tiles.call_count > 4
    assert len({path.read_bytes() for path in written}) == 1
    np.testing.assert_allclose(np.load(written[0]), poolq.pool(x, pooling), atol=1e-6)


def test_tiles_spread_over_the_fleet_within_max_async_requests(small):
    x = marked_planes(SLEEP, 0.3, 0)
    np.save(small.data / "spread.npy", x)
    tiles_run(small)
    job = small.client.submit(small.data / "spread.npy", Pooling("max", (2, 2)))
    np.testing.assert_array_equal(job.result(60), max2(x))
    assert len(set(tiles_run(small))) == 2

    out, one = small.data / "one.npy", ModelConfig(max_async_requests=1)
    job = small.client.submit(small.data / "spread.npy", Pooling("max", (2, 2)), one, out=out)
    np.testing.assert_array_equal(np.load(job.result(60)), max2(x))
    (key,) = (k for k in small.redis.keys("*:outcomes") if small.redis.raw.xlen(k) > 1)
    spans = sorted(
        (float(f[b"started"]), float(f[b"finished"])) for _, f in small.redis.raw.xrange(key)
    )
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))


def test_a_large_array_is_safe_once_submitted_and_any_handle_collects_it(small):
    x, before = VOLUME.astype(np.float32), room(small)
    mask, gem = VOLUME[:1] % 3 > 0, Pooling("gem", output_size=(1, 1, 1))
    expected = poolq.pool(x, gem, mask=mask)
    job = small.client.submit(x, gem, mask=mask)
    x[...] = 0
    assert job.wait(60) == StatusCode.OK
    np.testing.assert_allclose(small.client.job(job.id).result(60), expected, rtol=1e-5)
    with pytest.raises(poolq.NotAllocated, match="another handle"):
        job.result()
    assert_room_is_free(small, before)


def test_large_and_small_jobs_share_a_batch_and_a_stream(small):
    inputs = [plain(), plain(1, (900, 700)), plain(2), io.BytesIO()]
    np.save(inputs[3], plain(3, (800, 800)))
    inputs[3].seek(0)
    expected = [*map(max2, inputs[:3]), max2(plain(3, (800, 800)))]
    np.testing.assert_equal(small.client.map(inputs, MAX2).results(60), expected)
    np.testing.assert_equal([o.output for o in small.client.stream(inputs, MAX2)], expected)


def test_a_mode_window_larger_than_memory_is_not_allocated(small):
    job = small.client.submit(VOLUME, Pooling("mode", output_size=(1, 1, 1)))
    assert job.wait(60) == StatusCode.NOT_ALLOCATED


def test_out_of_memory_retries_in_smaller_tiles(client):
    x = plain(0, (600, 600))
    x[0, :2] = OUT_OF_MEMORY_ABOVE, 100_000
    outcome = client.submit(x, MAX2).outcome(60)
    assert (outcome.status, outcome.attempts) == (StatusCode.OK, 1)
    np.testing.assert_array_equal(outcome.output, max2(x))


def test_one_failed_tile_fails_the_job_and_leaves_no_output(small, folder):
    np.save(folder / "x.npy", marked_planes(BUG, 0, 5))
    before = set(small.redis.keys("poolq:outputs:*"))
    job = small.client.submit(folder / "x.npy", Pooling("max", (2, 2)), out=folder / "y.npy")
    with pytest.raises(poolq.Unexpected, match=r"x\.npy.*marked as a bug"):
        job.result(60)
    assert not (folder / "y.npy").exists()
    wait_until(lambda: not small.redis.keys("poolq:request:*"))
    assert set(small.redis.keys("poolq:outputs:*")) <= before


def test_cancelling_a_job_cancels_its_tiles(small, folder):
    x = plain(0, (24, 200, 200))
    x[2:, 0, :2] = SLEEP, 0.4
    np.save(folder / "x.npy", x)
    before, _ = room(small), tiles_run(small)
    job = small.client.submit(folder / "x.npy", Pooling("max", (2, 2)), out=folder / "y.npy")
    wait_until(lambda: job.status() == StatusCode.RESULT_NOT_READY)
    assert job.cancel()
    assert job.wait(60) == StatusCode.INFER_CANCELLED
    assert_room_is_free(small, before)
    assert len(tiles_run(small)) < 12
    assert not (folder / "y.npy").exists()


def test_a_pack_of_slow_tiles_is_handed_back_and_shared_with_a_worker_that_joins(fleet, tmp_path):
    x = plain(0, (48, 200, 200))
    x[:, 0, :2] = SLEEP, 0.4
    np.save(tmp_path / "x.npy", x)
    flags = (*SMALL, "--allow", tmp_path)
    first = fleet.start(*flags, env=FAULTY)
    job = fleet.client.submit(tmp_path / "x.npy", Pooling("max", (2, 2)), out=tmp_path / "y.npy")
    wait_until(lambda: len(fleet.redis.keys("poolq:request:*")) > 2)
    second = fleet.start(*flags, env=FAULTY)
    assert_max2([np.load(job.result(90))], [x])
    ran = tiles_run(fleet)
    # The first pack alone has three quarters of the tiles.
    assert min(ran.count(each.name.encode()) for each in (first, second)) > len(ran) / 4


def test_a_worker_that_joins_later_cuts_a_job_for_itself(fleet):
    job = fleet.client.submit(VOLUME, HALVE)
    fleet.start(*SMALL)
    np.testing.assert_array_equal(job.result(60), poolq.pool(VOLUME, HALVE))


@pytest.mark.parametrize("precision", ["exact", "preferred_fp16"])
def test_a_small_worker_never_holds_a_large_array_that_was_queued_whole(fleet, precision):
    x = np.random.default_rng(0).integers(0, 99, (96, 512, 1024)).astype(np.float32)
    pooling, config = Pooling("max", (9, 9, 9), stride=8), poolq.ModelConfig(precision=precision)
    job = fleet.client.submit(x, pooling, config)
    worker = fleet.start("--memory", "16MB", "--nireq", 1, env={"POOLQ_COMPILE": "never"})
    np.testing.assert_array_equal(job.result(90), poolq.pool(x, pooling))
    status = Path(f"/proc/{worker.children()[0].pid}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) * 1024 < x.nbytes * 0.75


def test_a_file_larger_than_redis_streams_in_bounded_memory(make_fleet, tmp_path):
    fleet = make_fleet("--maxmemory", "12mb")
    fleet.start("--nireq", 1)
    x = np.random.default_rng(0).integers(0, 255, (6000, 8000), np.uint8)
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(500, 500), compressors=None)
    tracemalloc.start()
    out = fleet.client.submit(tmp_path / "x.zarr", MAX2, out=tmp_path / "y.npy").result(60)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(np.load(out), max2(x))
    assert peak < x.nbytes / 4


@pytest.mark.parametrize("by_path", [True, False])
def test_after_a_kill_in_mid_volume_the_same_command_does_the_rest(make_fleet, tmp_path, by_path):
    x = marked_planes(SLEEP, 60, 15)
    np.save(tmp_path / "x.npy", x)
    flags = (*SMALL, *(("--allow", tmp_path) if by_path else ()))
    command = ["submit", "x.npy", "-o", "y.zarr", "--mode=max", "--kernel=2,2", "--redis"]
    with Fleet() as doomed:
        doomed.start(*flags, env=FAULTY)
        producer = subprocess.Popen([*POOLQ, *command, doomed.url], cwd=tmp_path)
        wait_until(lambda: len(list(tmp_path.glob(".poolq/*/*/done-0/*"))) >= 5)
        os.kill(producer.pid, signal.SIGKILL)
        producer.wait()
        doomed.workers[0].signal_all(signal.SIGTERM)
    assert not (tmp_path / "y.zarr").exists()
    done = len(list(tmp_path.glob(".poolq/*/*/done-0/*")))

    fleet = make_fleet()
    fleet.start(*flags)
    assert cli(*command, fleet.url, cwd=tmp_path).returncode == 0
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "y.zarr")[...], max2(x))
    resumed = len(tiles_run(fleet))
    fleet.client.submit(tmp_path / "x.npy", Pooling("max", (2, 2)), out=tmp_path / "z.zarr").wait(
        60
    )
    assert resumed + done == len(tiles_run(fleet))


def test_workers_finish_a_volume_with_no_producer_and_through_a_kill(fleet, tmp_path):
    x = marked_planes(SLEEP, 60, 9)
    np.save(tmp_path / "x.npy", x)
    flags = (*SMALL, "--allow", tmp_path, "--lease", 1)
    doomed = fleet.start(*flags, env=FAULTY)
    with poolq.connect(fleet.url) as client:
        client.submit(tmp_path / "x.npy", Pooling("max", (2, 2)), out=tmp_path / "y.npy")
    wait_until(lambda: len(list(tmp_path.glob(".poolq/*/*/done-0/*"))) == 9)
    doomed.kill()
    fleet.start(*flags)
    wait_until((tmp_path / "y.npy").exists)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), max2(x))


def test_two_runs_of_one_job_leave_one_good_output(small, folder):
    np.save(folder / "x.npy", VOLUME[:12])
    for out in (folder / f"{n}.zarr" for n in range(3)):
        jobs = [small.client.submit(folder / "x.npy", HALVE, out=out) for _ in range(2)]
        later, earlier = (job.wait(60) for job in reversed(jobs))
        # A producer takes its earlier tiles over, which cancels those that are unfinished.
        assert later == StatusCode.OK
        assert earlier in (StatusCode.OK, StatusCode.INFER_CANCELLED)
        np.testing.assert_array_equal(formats.load(out), poolq.pool(VOLUME[:12], HALVE))


def test_a_streamed_output_that_cannot_be_written_is_not_ok(small, tmp_path):
    before, out = room(small), tmp_path / "out" / "y.npy"
    job = small.client.submit(marked_planes(SLEEP, 0.3, 23), Pooling("max", (2, 2)), out=out)
    shutil.rmtree(out.parent)
    assert job.wait(60) == StatusCode.NOT_FOUND
    assert_room_is_free(small, before)


def test_a_cold_worker_runs_a_large_file_on_its_kernel_from_the_first_tile(fleet, tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (512, 1024, 1024))
    fleet.start("--nireq", 1, "--allow", tmp_path, env={"POOLQ_COMPILE": "auto"})
    mean = Pooling("average", (2, 2, 2))
    outcome = fleet.client.submit(tmp_path / "x.npy", mean, out=tmp_path / "y.npy").outcome(120)
    assert outcome.profile["pool"].exec_type == "numba.shuffle"
