"""One suite for files and for buckets: every format, and the same guarantees."""

import csv
import io
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import zarr
from PIL import Image
from safetensors import numpy as safetensors

import poolq
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.status import StatusCode
from tests.marks import MAX2, SLEEP, assert_max2, from_npy, npy, plain
from tests.processes import cli, wait_until
from tests.s3 import download, upload

VOLUME = np.random.default_rng(0).integers(0, 2**16, (20, 300, 260), np.uint16)
PLANES = Pooling("max", (2, 2))
FLAGS = ("--mode=max", "--kernel=2,2")


def save_h5(path, x, **options):
    with h5py.File(path, "w") as root:
        root.create_dataset("output", data=x, **options)


def load_h5(path):
    with h5py.File(path) as root:
        return root["output"][...]


SAVE = {
    "c.npy": np.save,
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "stored.npz": np.savez,
    "deflated.npz": np.savez_compressed,
    "x.safetensors": lambda path, x: safetensors.save_file({"x": x}, path),
    "plain.h5": save_h5,
    "chunked.h5": lambda path, x: save_h5(path, x, chunks=(2, 64, 64), compression="gzip"),
    "plain.tif": tifffile.imwrite,
    "tiled.tif": lambda path, x: tifffile.imwrite(path, x, tile=(64, 64), compression="zlib"),
    "v3.zarr": lambda path, x: zarr.create_array(path, data=x, chunks=(2, 128, 128)),
    "v2.zarr": lambda path, x: zarr.create_array(
        path, data=x, chunks=(4, 128, 300), zarr_format=2, order="F"
    ),
    "shards.zarr": lambda path, x: zarr.create_array(
        path, data=x, chunks=(1, 128, 128), shards=(20, 384, 384)
    ),
}
LOAD = {
    ".npy": np.load,
    ".npz": lambda path: np.load(path)["output"],
    ".safetensors": lambda path: safetensors.load_file(path)["output"],
    ".h5": load_h5,
    ".tif": tifffile.imread,
    ".zarr": lambda path: zarr.open_array(path)[...],
}


def load(store, name):
    path = download(store, name)
    return LOAD[path.suffix](path)


def slow_volume():
    x = plain(0, (40, 200, 200))
    x[:, 0, :2] = SLEEP, 0.03
    return x


def marks(store):
    return [name for name in store.names(".poolq/") if "/done-" in name]


def ran(batch):
    return [each.index for each in batch.outcomes(timeout=60) if each.attempts and not each.status]


@pytest.mark.parametrize("name", SAVE)
def test_workers_read_each_format_in_tiles(lab, store, tmp_path, name):
    SAVE[name](tmp_path / name, VOLUME)
    outcome = lab.client.submit(
        upload(store, tmp_path / name), PLANES, out=store / "y.npy"
    ).outcome(60)
    assert (str(outcome.output), outcome.profile["load"].exec_type) == (store / "y.npy", "file")
    assert_max2([load(store, "y.npy")], [VOLUME])


@pytest.mark.parametrize("suffix", LOAD)
@pytest.mark.parametrize("planes", [1, 20])
@pytest.mark.parametrize("by", ["worker", "producer"])
def test_each_format_is_written_whole_and_in_tiles(lab, store, suffix, planes, by):
    store.put("x.npy", npy(x := VOLUME[:planes]))
    source = store / "x.npy" if by == "worker" else x
    lab.client.submit(source, PLANES, out=store / f"y{suffix}").result(60)
    assert_max2([load(store, f"y{suffix}")], [x])
    assert not [name for name in store.names(".poolq/") if ".work" in name]


@pytest.mark.parametrize("suffix", [".npy", ".zarr"])
def test_a_window_larger_than_memory_is_merged(lab, store, suffix):
    store.put("x.npy", npy(VOLUME))
    lab.client.submit(
        store / "x.npy", Pooling("sum", output_size=(1, 1, 1)), out=store / f"y{suffix}"
    ).result(60)
    assert load(store, f"y{suffix}").item() == VOLUME.sum(dtype=np.uint64)


@pytest.mark.parametrize("suffix", [".npy", ".zarr"])
def test_only_what_is_missing_or_changed_is_redone(lab, store, tmp_path, suffix):
    def put(number, seed):
        shutil.rmtree(path := tmp_path / f"{number}{suffix}", ignore_errors=True)
        SAVE["c.npy" if suffix == ".npy" else "v3.zarr"](path, plain(seed, (2, 8, 8)))
        return upload(store, path)

    inputs = [put(number, number) for number in range(18 if suffix == ".npy" else 3)]
    assert ran(lab.client.map(inputs, PLANES, out=store / "out")) == list(range(len(inputs)))
    store.remove_all(f"out/0{suffix}")
    put(2, 99)
    assert ran(lab.client.map(inputs, PLANES, out=store / "out")) == [0, 2]
    assert_max2([load(store, f"out/2{suffix}")], [plain(99, (2, 8, 8))])
    assert len(ran(lab.client.map(inputs, Pooling("min", (2, 2)), out=store / "out"))) == len(
        inputs
    )


@pytest.mark.parametrize("name", ["y.npy", "y.zarr/c/0/0"])
def test_what_poolq_did_not_write_needs_overwrite(lab, store, name):
    store.put("x.npy", npy(plain()))
    out = name.partition("/")[0]
    lab.client.submit(store / "x.npy", MAX2, out=store / out).result(60)
    store.put(name, b"precious")
    with pytest.raises(poolq.GeneralError, match="--overwrite"):
        lab.client.submit(store / "x.npy", MAX2, out=store / out)
    assert store.get(name) == b"precious"
    lab.client.submit(store / "x.npy", MAX2, out=store / out, overwrite=True).result(60)
    assert_max2([load(store, out)], [plain()])


def test_a_folder_of_other_files_is_never_replaced(lab, store):
    store.put("y.zarr/photo.jpg", b"precious")
    with pytest.raises(poolq.GeneralError, match="folder of other files"):
        lab.client.submit(plain(), MAX2, out=store / "y.zarr", overwrite=True)


@pytest.mark.parametrize("suffix", [".npy", ".zarr"])
@pytest.mark.parametrize("then", ["resumed", "other settings", "parts removed"])
def test_an_interrupted_output_looks_unfinished_and_the_next_run_is_right(lab, store, suffix, then):
    store.put("x.npy", npy(x := slow_volume()))
    job = lab.client.submit(store / "x.npy", PLANES, out=store / f"y{suffix}")
    wait_until(lambda: len(marks(store)) >= 2)
    assert job.cancel()
    wait_until(lambda: not lab.redis.raw.zcard("poolq:leases"))
    assert not {"y.npy", "y.zarr/zarr.json"} & set(store.names())
    pooling = Pooling("min", (4, 4)) if then == "other settings" else PLANES
    if then == "parts removed":
        store.remove_all("y.zarr")
    lab.client.submit(store / "x.npy", pooling, out=store / f"y{suffix}").result(60)
    np.testing.assert_array_equal(load(store, f"y{suffix}"), poolq.pool(x, pooling))
    assert not [name for name in store.names(".poolq/") if ".work" in name]


def test_an_input_that_changes_in_mid_job_fails_it(lab, store):
    store.put("x.npy", npy(x := slow_volume()))
    job = lab.client.submit(store / "x.npy", PLANES, out=store / "y.zarr")
    wait_until(lambda: marks(store))
    store.put("x.npy", npy(x[::-1] + 1))
    assert job.wait(60) in (StatusCode.NOT_FOUND, StatusCode.NETWORK_NOT_READ)
    assert "y.zarr/zarr.json" not in store.names()


@pytest.mark.parametrize("suffix", [".npy", ".zarr"])
@pytest.mark.parametrize("second", [PLANES, Pooling("min", (2, 2))], ids=["same", "other"])
def test_two_producers_with_one_output_do_not_corrupt_it(lab, store, suffix, second):
    store.put("x.npy", npy(x := slow_volume()))
    first = lab.client.submit(store / "x.npy", PLANES, out=store / f"y{suffix}")
    wait_until(lambda: marks(store))
    done = cli(
        "run",
        "--direct",
        store / "x.npy",
        "-o",
        store / f"y{suffix}",
        f"--mode={second.mode}",
        "--kernel=2,2",
    )
    results = [poolq.pool(x, PLANES)] * (first.wait(60) == StatusCode.OK)
    results += [poolq.pool(x, second)] * (done.returncode == 0)
    assert len(results) >= 1 + (second == PLANES), (done.stderr, first.outcome())
    assert any(np.array_equal(load(store, f"y{suffix}"), each) for each in results)


@pytest.mark.parametrize("how", ["submit", "direct"])
def test_patterns_folders_manifests_masks_reports_and_stacks(lab, store, how):
    command = ("submit", "--redis", lab.url) if how == "submit" else ("run", "--direct")
    names = ["in/a b.npy", "in/größe.npy", "in/deep/c[1].npy"]
    for seed, name in enumerate(names):
        store.put(name, npy(plain(seed)))
    Image.fromarray(picture := VOLUME[0].astype("u1")).save(png := io.BytesIO(), "PNG")
    store.put("in/d.png", png.getvalue())
    store.put("in/notes.txt", b"no array")
    store.put("mask.npy", npy(mask := plain(9) > -1))
    store.put("lists/jobs.csv", "input,output\n../in/größe.npy,m.npy\nmissing.npy,n.npy\n".encode())

    assert cli(*command, store / "in/", "-o", store / "out", *FLAGS).stdout == "3 of 3 jobs OK\n"
    assert store.names("out/")[-3:] == ["out/a b.npy", "out/d.png", "out/größe.npy"]
    assert_max2([np.asarray(Image.open(io.BytesIO(store.get("out/d.png"))))], [picture])

    done = cli(*command, store / "in/**/*.npy", "--stack", "-o", store / "all.npy", *FLAGS)
    assert done.returncode == 0, done.stderr
    assert store.get("all.ids.txt").decode().splitlines() == [store / names[n] for n in (0, 2, 1)]
    assert_max2(from_npy(store.get("all.npy")), map(plain, (0, 2, 1)))

    files = ("--manifest", store / "lists/jobs.csv", "--mask", store / "mask.npy")
    for _ in range(2):
        assert cli(*command, *files, "--report", store / "report.csv", *FLAGS).returncode == 1
    rows = csv.DictReader(store.get("report.csv").decode("utf-8-sig").splitlines())
    assert [row["status"] for row in rows] == ["OK", "NOT_FOUND"]
    np.testing.assert_array_equal(
        from_npy(store.get("lists/m.npy")), poolq.pool(plain(1), MAX2, mask=mask)
    )


def test_an_odd_file_fails_alone_in_a_stack_and_a_retry_adds_it(lab, store):
    for number in range(20):
        store.put(f"{number}.npy", npy(plain(number, (8, 10 if number == 5 else 8))))
    store.put("7.npy", b"junk")
    store.remove("9.npy")
    batch = lab.client.map(
        [store / f"{n}.npy" for n in range(20)], MAX2, out=store / "all.npy", stack=True
    )
    failed = {each.index: each.status.name for each in batch.outcomes(timeout=60) if each.status}
    assert failed == {5: "PARAMETER_MISMATCH", 7: "NETWORK_NOT_READ", 9: "NOT_FOUND"}
    for number in failed:
        store.put(f"{number}.npy", npy(plain(number)))
    assert batch.retry_failed().wait(60) == StatusCode.OK
    assert_max2(from_npy(store.get("all.npy")), map(plain, range(20)))


def stacked(store, inputs):
    flags = ("--direct", "--mode=max", "--output-size=1,1", "--stack", "-o", store / "all.npy")
    done = cli("run", store / inputs, *flags)
    assert not done.returncode, done.stderr
    return load(store, "all.npy").ravel().tolist()


@pytest.mark.parametrize("inputs", ["s[1]", "s[1]/*", "s[1]/*/v1.zarr", "s[1]/deep/v[1].zarr"])
def test_a_name_with_brackets_that_exists_is_no_pattern(store, tmp_path, inputs):
    is_deep = inputs.endswith(".zarr")
    wanted = inputs.replace("*", "deep") if is_deep else "s[1]/x.npy"
    for value, name in enumerate([wanted, wanted.replace("[1]", "1")]):
        path = tmp_path / f"{value}{'.zarr' if is_deep else '.npy'}"
        SAVE["v2.zarr" if is_deep else "c.npy"](path, np.full((1, 2, 2), value + 1))
        upload(store, path, name)
    assert stacked(store, inputs) == [1]


def test_a_folder_that_spark_has_named_as_a_table_gives_its_parts(store):
    store.put("t.parquet/_SUCCESS", b"")
    for value in range(2):
        pq.write_table(pa.table({"x": [[value] * 2] * 2}), part := io.BytesIO())
        store.put(f"t.parquet/part-{value}.snappy.parquet", part.getvalue())
    assert stacked(store, "t.parquet") == [0, 1]


def test_rows_come_folder_by_folder_whatever_their_names(store):
    for value, name in enumerate(["p1", "p1-b", "p1.2", "p1\u202fAM", "p1\u3000"]):
        store.put(f"in/{name}/x.npy", npy(np.full((2, 2), value)))
    assert stacked(store, "in/*/x.npy") == [0, 1, 2, 3, 4]
    assert stacked(store, "in/p[1]/x.npy") == [0]
    assert stacked(store, "in/**/*.npy") == [0, 1, 2, 3, 4]
