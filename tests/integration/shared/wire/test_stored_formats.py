"""What an earlier release left in Redis or beside its outputs still opens whole."""

import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest

import poolq
from poolq_shared.arrays.boxes import slices
from poolq_shared.outputs import records
from poolq_shared.outputs.disk_assembly import DiskAssembly
from poolq_shared.outputs.row_list import Listed, RowList
from poolq_shared.outputs.stack import Stack
from poolq_shared.outputs.target import Row, Target
from poolq_shared.status import StatusCode
from poolq_shared.wire.messages import FORMAT, decode_report, decode_request
from tests import folder_sample, pyramid_sample, table_sample
from tests import ledger_sample as sample
from tests.marks import MAX2, assert_max2, plain
from tests.oracle import assert_matches
from tests.processes import Fleet, cli, wait_until
from tests.pyramids import assert_opens, files_of, pooled


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_finished_failed_running_held_and_queued_jobs_all_carry_on(version):
    with Fleet() as fleet:
        batch_id, job_id, tiled_id = sample.restore(fleet, version)
        fleet.start("--nireq", 1, "--lease", 1)
        batch = fleet.client.batch(batch_id)
        outcomes = list(batch.outcomes(timeout=60))
        assert [outcome.status.name for outcome in outcomes] == [
            *("OK", "UNEXPECTED", "PARAMETER_MISMATCH", "OK", "OK", "OK", "OK", "INFER_CANCELLED")
        ]
        assert (outcomes[0].worker, outcomes[3].attempts) == ("CPU-000000@sample", 2)
        assert outcomes[0].profile["pool"].exec_type == "numpy"
        for outcome, x in zip(outcomes, sample.INPUTS, strict=True):
            if outcome.status == StatusCode.OK:
                assert_matches((outcome.output, outcome.indices), x, sample.POOLING)
        assert_matches(batch.retry_failed()[0].result(60), sample.INPUTS[1], sample.POOLING)
        expected = poolq.pool(plain(9), sample.MASKED, mask=sample.MASK)
        np.testing.assert_allclose(fleet.client.job(job_id).result(60), expected, rtol=2e-3)
        expected = poolq.pool(sample.LARGE, sample.MASKED)
        np.testing.assert_allclose(fleet.client.job(tiled_id).result(60), expected, rtol=1e-5)


def test_the_followers_of_format_2_become_jobs():
    _, job = decode_request(
        b"\x84\xa6format\x02\xa7pooling\x80\xa6config\x80\xa4jobs\x91\x83\xa5index\x07\xa6target"
        b"\x82\xa4path\xc4\x06/e.npy\xa3row\x82\xa8position\x07\xa2id\xc4\x05a.npy\xa9followers"
        b"\x92\xc4\x08settings\x91\x94\xc4\x05b.npy\xc4\t/in/b.npy\xc4\x0b/real/b.npy"
        b"\x94\x05\x06\x07\x08"
    ).jobs
    assert (job.index, job.source, job.version) == (8, b"/in/b.npy", (5, 6, 7, 8))
    assert job.target == Target(
        b"/e.npy", recipe="0ac20ddb30420f23ce685b1917d70c", row=Row(8, b"b.npy")
    )


def test_the_saved_rows_of_format_2_get_their_stacks_target():
    report = decode_report(
        b"\x93\x92\x92\x07\x00\x93\x08\xfb\xa4gone\x90"
        b"\x92\x82\xa4path\xc4\x06/e.npy\xa3row\x82\xa8position\x07\xa2id\xc4\x05a.npy"
        b"\x91\x93\x07\xc4\x05a.npy\xa2c7"
    )
    assert [each.target for each in report.results] == [
        Target(b"/e.npy", row=Row(7, b"a.npy")),
        None,
    ]
    assert report.listed == [Listed(7, b"a.npy", "c7")]


def test_a_batch_of_a_newer_format_is_not_implemented(fleet):
    fleet.redis.raw.hset("poolq:batch:0123456789abcdef", mapping={"format": FORMAT + 1, "size": 1})
    with pytest.raises(poolq.Unsupported, match="upgrade"):
        fleet.client.batch("0123456789abcdef").results()
    fleet.redis.raw.flushall()


@pytest.mark.parametrize("version", folder_sample.VERSIONS)
def test_outputs_stay_poolqs_and_unfinished_ones_carry_on(version, tmp_path):
    folder_sample.restore(version, tmp_path)
    assert records.is_current(folder_sample.target(tmp_path / "done.npy", "a"))

    assembly = DiskAssembly.find(folder_sample.target(tmp_path / "tiled.npy", "b"))
    (last,) = assembly.pending()
    assembly.put(last, [folder_sample.VALUES[slices(last.box)]])
    assembly.publish()
    np.testing.assert_array_equal(np.load(tmp_path / "tiled.npy"), folder_sample.VALUES)

    rows = [folder_sample.row(tmp_path, position) for position in range(3)]
    Stack.of(rows[0]).finish(rows[0], RowList(map(Listed.of, rows)), 3)
    np.testing.assert_array_equal(np.load(tmp_path / "stack.npy"), folder_sample.VALUES)


def test_a_worker_leaves_a_newer_format_to_another(fleet):
    newer, usual = (fleet.client.submit(plain(seed), MAX2) for seed in range(2))
    raw, store = fleet.redis.raw, f"poolq:inputs:{newer.id.replace('-', ':')}"
    known = raw.hget(store, "request")
    raw.hset(store, "request", msgspec.msgpack.encode({"format": FORMAT + 1, "novel": True}))
    worker = fleet.start("--nireq", 1)
    assert_max2([usual.result(60)], [plain(1)])
    wait_until(lambda: int(raw.hget("poolq:state", "deliveries")) > 15)
    assert worker.log.count("needs upgrading") in (1, 2)
    raw.hset(store, "request", known)  # As a worker of that release would read it.
    assert_max2([newer.result(60)], [plain(0)])
    assert newer.outcome().attempts == 1


@pytest.mark.parametrize("version", pyramid_sample.VERSIONS)
def test_queued_pyramids_finish_in_the_format_that_they_came_in(version):
    path = pyramid_sample.path_of(version)
    with Fleet() as fleet, pyramid_sample.restored(path, fleet) as (folder, saved):
        ids = saved["by_path"], saved["streamed"]
        done = files_of(next(folder.glob(".poolq/*.work/*/done-0/1")).parents[1] / "draft/0/c/0/0")
        fleet.start("--nireq", 1, "--lease", 1, "--memory", "128KiB", "--allow", folder)
        for id, x, levels in zip(
            ids, (pyramid_sample.X, pyramid_sample.SMALL), (3, 2), strict=True
        ):
            assert_opens(fleet.client.job(id).result(60), pooled(x, [(2, 2, 2)] * levels))
        assert files_of(folder / "x.ome.zarr/0/c/0/0")["0"] == done["0"]
        # Their producers, and workers that are not upgraded yet, refuse any later one.
        batches = [key for key in fleet.redis.keys("poolq:batch:*") if key.count(":") == 2]
        assert {int(fleet.redis.raw.hget(key, "format")) for key in batches} == {version}


@pytest.mark.parametrize("version", pyramid_sample.VERSIONS)
def test_the_same_command_finishes_a_half_written_pyramid(version):
    with pyramid_sample.restored(pyramid_sample.path_of(version)) as (folder, _):
        (work,) = folder.glob(".poolq/*.work/*/done-0/1")
        work = work.parents[1].rename(work.parents[2] / pyramid_sample.recipe(folder))
        done = files_of(work / "draft/0/c/0/0")
        flags = ("--mode=average", "--kernel=2,2,2", "--levels=3")
        assert cli("run", "x.npy", "-o", "x.ome.zarr", *flags, cwd=folder).returncode == 0
        assert_opens(folder / "x.ome.zarr", pooled(pyramid_sample.X, [(2, 2, 2)] * 3))
        assert files_of(folder / "x.ome.zarr/0/c/0/0")["0"] == done["0"]


@pytest.mark.parametrize("version", table_sample.VERSIONS)
def test_a_half_made_table_is_finished(version):
    path = table_sample.path_of(version)
    with Fleet() as fleet, pyramid_sample.restored(path, fleet) as (folder, saved):
        fleet.start("--nireq", 1, "--lease", 1, "--allow", folder)
        assert fleet.client.batch(saved["batch"]).wait(60) == StatusCode.OK
        table = pq.read_table(folder / "t.parquet").to_pydict()
    kept = np.where(table_sample.MASK[..., None], table_sample.X, np.nan).reshape(40, 3, 4)
    assert table["id"] == list(range(40))
    wanted = np.hstack([np.nanmean(kept, 1), np.nanmax(kept, 1)])
    np.testing.assert_array_equal(table["embedding"], wanted)
