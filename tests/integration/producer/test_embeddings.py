"""Stored features become tables: through workers that read paths, through Redis, and direct."""

import csv
import gc
import io
import os
import signal
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import poolq
from poolq import Pooling, StatusCode
from poolq.collect import collector
from poolq.collect.finished_jobs import FinishedJobs
from poolq_shared import formats
from tests.tables import command, table_at

MEAN = Pooling("average", output_size=1, layout="NWC")
OF_TOKENS = replace(MEAN, layout="WC")
TOKEN_FLAGS = "--key hidden --mask-key attention_mask --layout NWC --mode average --output-size 1"
RANDOM = np.random.default_rng(0)


def shard(path, rows=3, length=9, first=0, dtype=np.float32):
    """Saves token vectors with NaN for padding, and gives their means."""
    x = RANDOM.standard_normal((rows, length, 6)).astype(dtype)
    mask = np.arange(length) < RANDOM.integers(1, length + 1, (rows, 1))
    mask[::2] = mask[::2, ::-1]
    x[~mask] = np.nan
    arrays = {"hidden": x, "attention_mask": mask.astype(np.int64), "ids": np.arange(rows) + first}
    safetensors.numpy.save_file(arrays, path)
    return np.nanmean(x.astype(np.float64), 1)


def in_duckdb(query):
    import duckdb  # This module's GPU tests can do without.

    return duckdb.sql(query).fetchall()


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_shards_become_a_table_in_input_order(run, capsys):
    means = [
        shard(f"{n:02}.safetensors", 1 + n % 4, 5 + n % 3, 10 * n, np.float16) for n in range(30)
    ]
    safetensors.numpy.save_file({"other": np.ones(3)}, "20.safetensors")
    words = f"*.safetensors {TOKEN_FLAGS} --normalize l2 --concat --id-key ids"
    assert run(f"{words} -o t.parquet --report r.csv") == 1
    table, vectors = table_at("t.parquet")
    good = [n for n in range(30) if n != 20]
    np.testing.assert_allclose(vectors, unit(np.concatenate([means[n] for n in good])), atol=1e-6)
    assert table["id"] == [10 * n + row for n in good for row in range(1 + n % 4)]
    assert table["source"] == [f"{id // 10:02}.safetensors" for id in table["id"]]
    assert pq.read_schema("t.parquet").field("embedding").type == pa.list_(pa.float32(), 6)
    assert "no array called 'hidden'; the file holds other" in capsys.readouterr().err
    with open("r.csv", encoding="utf-8-sig") as report:
        assert [row["status"] for row in csv.DictReader(report)].index("NOT_FOUND") == 20

    means[20] = shard("20.safetensors", 2, first=0)
    assert run("--manifest r.csv --concat -o t.parquet") == 0
    np.testing.assert_allclose(table_at("t.parquet")[1], unit(np.concatenate(means)), atol=1e-6)
    said = capsys.readouterr()
    assert "(29 up to date)" in said.out
    assert "Repeated ids: 1." in said.err


def test_several_poolings_are_joined_and_an_odd_first_file_fails_alone(run, capsys, monkeypatch):
    monkeypatch.delenv("POOLQ_REDIS_URL")
    arrays = [RANDOM.random((4 + n, 7 if n in (0, 25) else 5), np.float32) for n in range(30)]
    for n, x in enumerate(arrays):
        with h5py.File(f"{n:02}.h5", "w") as file:
            file["features"], file["coords"] = x, np.zeros((len(x), 2))
    words = "*.h5 --key features --layout WC --mode average,max,gem --p 2 --output-size 1 --stack"
    assert command(f"plan {words}") == 1
    assert "Rows: 28, each float32 of shape (15,)" in capsys.readouterr().out
    assert run(f"{words} -o t.parquet") == 1
    table, vectors = table_at("t.parquet")
    assert table["id"] == [f"{n:02}.h5" for n in range(30) if n not in (0, 25)]
    expected = [
        [*x.mean(0), *x.max(0), *np.sqrt((x**2).mean(0))] for x in arrays if x.shape[1] == 5
    ]
    np.testing.assert_allclose(vectors, expected, 1e-5)
    assert capsys.readouterr().err.count("shape (21,), but the stack's are float32 and (15,)") == 2


@pytest.mark.parametrize("length", [40, 60_000])
def test_regions_and_spatial_pyramids_work_at_any_size(run, length):
    x = RANDOM.random((length, 16), np.float32)
    ends = np.array([0, 8, 8, length - 4, length])
    np.savez("packed.npz", x=x, ends=ends, names=["a", "é", "c", "d"])
    flags = "--key x --layout WC --mode max,std --output-size 1/2"
    assert run(f"packed.npz {flags} --offsets-key ends --id-key names --concat -o m.npy") == 0

    def row(part):
        cuts = [part], np.split(part, 2)
        return np.concatenate(
            [f(each, 0) for f in (np.max, np.std) for cut in cuts for each in cut]
        )

    expected = [row(p.astype(float)) if len(p) else [np.nan] * 96 for p in np.split(x, ends[1:-1])]
    np.testing.assert_allclose(np.load("m.npy"), expected, 1e-5)
    assert Path("m.ids.txt").read_text() == "a\né\nc\nd\n"
    assert run(f"packed.npz {flags} -o out/") == 0
    with np.load("out/packed.npz") as found:
        assert list(found) == ["max_0", "max_1", "std_2", "std_3"]
        np.testing.assert_array_equal(found["max_1"], x.reshape(2, -1, 16).max(1))


def test_a_key_pattern_gives_a_row_for_each_array(run, capsys):
    videos = {f"v{n:02}": RANDOM.random((3 + n, 4)) for n in range(20)}
    with h5py.File("videos.h5", "w") as file:
        for name, x in videos.items():
            file[f"{name}/x"], file[f"{name}/m"] = (
                x,
                np.arange(len(x)) >= (99 if name == "v19" else 1),
            )
    words = "videos.h5 --key */x --mask-key */m --layout WC --mode first --output-size 1"
    assert run(f"{words} --stack -o t.parquet") == 0
    table, vectors = table_at("t.parquet")
    assert (table["id"], set(table["source"])) == ([f"{name}/x" for name in videos], {"videos.h5"})
    np.testing.assert_array_equal(vectors[:-1], [x[1] for x in videos.values()][:-1])
    assert "leaves nothing: 1." in capsys.readouterr().err


@pytest.mark.parametrize("name", ["in.parquet", "in.feather", "in.arrow"])
def test_columns_of_token_vectors_are_inputs(run, name):
    texts = [RANDOM.random((length, 3), np.float32) for length in (4, 1, 6, 2, 5)]
    table = pa.table({"tokens": [list(x) for x in texts], "name": list("abcde")})
    if name == "in.parquet":
        pq.write_table(table, name, row_group_size=2)
    else:
        with (pa.ipc.new_stream if name == "in.arrow" else pa.ipc.new_file)(
            name, table.schema
        ) as writer:
            writer.write_table(table, 3)
    words = f"{name} --key tokens --mode last,mean --output-size 1"
    assert run(f"{words} --concat --id-key name -o t.parquet") == 0
    found, vectors = table_at("t.parquet")
    assert found["id"] == list("abcde")
    np.testing.assert_allclose(vectors, [[*x[-1], *x.mean(0)] for x in texts], 1e-6)


def test_a_table_has_its_manifests_columns_and_opens_elsewhere(here, monkeypatch):
    for name in "ab":
        np.save(name, np.full((2, 3), ord(name), np.float32))
    Path("m.csv").write_text(
        "input,id,label,code,source,dtype\na.npy,x,3,007,web,f\nb.npy,y,,12,lab,g\n"
    )
    words = "run --direct -d CPU --manifest m.csv --mode max --layout WC --output-size 1"
    assert command(f"{words} --stack -o t.parquet") == 0
    rows = [
        ("x", (97,) * 3, "a.npy", 3, "007", "web", "f"),
        ("y", (98,) * 3, "b.npy", None, "12", "lab", "g"),
    ]
    rows = [(id, list(vector), str(here / source), *rest) for id, vector, source, *rest in rows]
    assert in_duckdb("select * from 't.parquet'") == rows
    names = ["id", "embedding", "source", "label", "code", "manifest_source", "dtype"]
    assert list(pytest.importorskip("pandas").read_parquet("t.parquet")) == names
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    opened = pytest.importorskip("datasets").Dataset.from_parquet("t.parquet", cache_dir="cache")
    assert [tuple(row.values()) for row in opened] == rows


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"attention_mask": np.ones((3, 8))}, ("(3, 8)", "(3, 9, 6)")),
        ({"attention_mask": np.full((3, 9), -1)}, ("(3, 9)", "(3, 9, 6)", "-1")),
        ({"ids": np.arange(4)}, ("(4,)", "(3, 9, 6)")),
        ({"ids": np.ones(3)}, ("(3,)", "(3, 9, 6)", "float64")),
    ],
)
def test_a_misfit_fails_its_file_alone(small, folder, arrays, words):
    paths = [folder / f"{n}.safetensors" for n in range(20)]
    means = [shard(path, first=3 * n) for n, path in enumerate(paths)]
    for path in paths[0], paths[18]:
        safetensors.numpy.save_file(safetensors.numpy.load_file(path) | arrays, path)
    keys = {"key": "hidden", "mask_key": "attention_mask", "id_key": "ids"}
    batch = small.client.map(paths, MEAN, out=folder / "t.parquet", concat=True, **keys)
    failed = {each.index: each.message for each in batch.outcomes() if each.status}
    assert list(failed) == [0, 18]
    assert all(word in message for word in words for message in failed.values())
    for n in failed:
        means[n] = shard(paths[n], 2, first=3 * n)
    assert batch.retry_failed().wait() == StatusCode.OK
    table, vectors = table_at(folder / "t.parquet")
    assert table["id"] == [id for id in range(60) if id not in (2, 56)]
    np.testing.assert_allclose(vectors, np.concatenate(means), atol=1e-6)


def test_python_gets_lists_and_matrices_back(client):
    arrays = [RANDOM.random((n, 4)) for n in (3, 5, 3)]
    masks = [np.arange(len(x)) > 0 for x in arrays]
    poolings = [OF_TOKENS, replace(OF_TOKENS, mode="last")]
    batch = client.map(arrays, poolings, masks=masks, stack=True)
    np.testing.assert_allclose(
        client.batch(batch.id).results(), [[*x[1:].mean(0), *x[-1]] for x in arrays]
    )
    rows = client.map(arrays, OF_TOKENS, offsets=[0, 1, 3], concat=True).results()
    np.testing.assert_allclose(rows, [row for x in arrays for row in (x[0], x[1:3].mean(0))])
    mean, last = client.submit(arrays[1], poolings, regions=[[1, 4]]).result()
    np.testing.assert_allclose([mean, last], [[[arrays[1][1:4].mean(0)]], [[arrays[1][3]]]])
    with pytest.raises(poolq.ParameterMismatch, match="for each input"):
        client.map(arrays, OF_TOKENS, masks=masks[:2])


def test_a_large_array_gives_its_list_through_tiles(small):
    x = RANDOM.random((2, 30_000, 16), np.float32)
    poolings = [replace(MEAN, mode=mode, skip_first=2) for mode in ("weighted_mean", "first")]
    mask = (np.arange(30_000) > [[5], [20_000]])[..., None]
    found = small.client.submit(x, poolings, mask=mask).result()
    np.testing.assert_allclose(found, poolq.pool(x, poolings, mask=mask), 1e-5)


def test_a_file_with_one_array_has_no_mask(small, folder):
    np.save(folder / "x.npy", np.ones((3, 4)))
    with pytest.raises(poolq.NotFound, match="no array called 'mask'"):
        small.client.submit(folder / "x.npy", OF_TOKENS, mask_key="mask")


def test_workers_open_the_files_and_tile_one_that_turns_out_huge(small, monkeypatch):
    (folder := small.data / "unopened").mkdir()
    arrays = [np.full((8, 8) if n < 40 else (3000, 2000), n, np.uint16) for n in range(41)]
    paths = [folder / f"{n}.npz" for n in range(41)]
    for path, x in zip(paths, arrays, strict=True):
        np.savez_compressed(path, x)
    opened = mock.Mock(wraps=formats.open_path)
    monkeypatch.setattr(formats, "open_path", opened)
    monkeypatch.setattr(collector, "_SHELVED_FROM", 1)
    for message in ("", "the output was up to date"):
        outcomes = list(small.client.map(paths, Pooling("max", 2), out=folder / "out").outcomes())
        assert [(each.output.name, each.message) for each in outcomes] == [
            (p.name, message) for p in paths
        ]
    assert opened.call_count == 2 * 16
    for outcome, x in zip(outcomes, arrays, strict=True):
        np.testing.assert_array_equal(np.load(outcome.output)["output"], x[::2, ::2])


def test_an_odd_npy_among_many_alike_is_read_right_or_fails_alone(fleet, tmp_path):
    (folder := tmp_path / "allowed").mkdir()
    arrays, paths = RANDOM.random((99, 4, 4), np.float32), [folder / f"{n}.npy" for n in range(99)]
    for path, x in zip(paths, arrays, strict=True):
        np.save(path, x)
    np.save(paths[60], np.asfortranarray(arrays[60]))
    np.save(paths[61], arrays[61].astype(">f4"))
    paths[62].write_bytes(paths[62].read_bytes().replace(b"(4, 4)", b"(5, 4)"))
    paths[63].write_bytes(paths[63].read_bytes().replace(b"shape", b"spade"))
    worker = fleet.start("--nireq", 1, "--lease", 60, "--allow", folder)
    worker.signal_all(signal.SIGSTOP)
    batch = fleet.client.map(paths, OF_TOKENS, stack=True)
    np.save(paths[64], arrays[0])
    paths[65].symlink_to(paths[65].rename(tmp_path / "outside.npy"))
    worker.signal_all(signal.SIGCONT)

    outcomes = list(batch.outcomes(timeout=60))
    assert {each.index: each.status.name for each in outcomes if each.status} == {
        62: "NETWORK_NOT_READ",
        63: "NETWORK_NOT_READ",
        64: "NOT_FOUND",
        65: "OUT_OF_BOUNDS",
    }
    for each in filter(lambda each: not each.status, outcomes):
        np.testing.assert_allclose(each.output, arrays[each.index].mean(0), 1e-6)


def test_rows_that_follow_each_other_are_named_resumed_and_retried_as_any(small, monkeypatch):
    (folder := small.data / "followers").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(collector, "_SHELVED_FROM", 1)
    arrays, names = RANDOM.random((700, 2, 4), np.float32), [f"{n}.npy" for n in range(700)]
    for name, x in zip(names, arrays, strict=True):
        np.save(name, x)
    Path(names[40]).symlink_to(Path(names[40]).rename("target.npy"))
    Path(names[41]).rename("away.npy")
    names[43], arrays[43] = names[42], arrays[42]
    inputs = [*names[:44], folder / names[44], f"file://{folder}/{names[45]}", *names[46:]]
    ids = [*names[:44], *(str(folder / name) for name in names[44:46]), *names[46:]]

    batch = small.client.map(inputs, OF_TOKENS, out="e.npy", stack=True)
    assert [each.index for each in batch.outcomes(timeout=60) if each.status] == [41]
    Path("away.npy").rename(names[41])
    assert batch.retry_failed().wait(60) == StatusCode.OK
    np.testing.assert_allclose(np.load("e.npy"), arrays.mean(1), 1e-6)
    assert Path("e.ids.txt").read_text().splitlines() == ids
    again = small.client.map(iter(inputs), OF_TOKENS, out="e.npy", stack=True)
    assert {each.message for each in again.outcomes(timeout=60)} == {"the output was up to date"}


@pytest.fixture
def rows_by_path(small, tmp_path):
    """Files that the workers may read, and their means."""
    (folder := small.data / tmp_path.name).mkdir()
    arrays, paths = RANDOM.random((99, 2, 4), np.float32), [folder / f"{n}.npy" for n in range(99)]
    for path, x in zip(paths, arrays, strict=True):
        np.save(path, x)
    return paths, arrays.mean(1)


def test_two_handles_may_finish_one_stack_at_once(small, rows_by_path):
    paths, means = rows_by_path
    out = paths[0].with_name("e.npy")
    for turn in range(8):
        order = np.roll(range(len(paths)), turn)
        batch = small.client.map([paths[at] for at in order], OF_TOKENS, out=out, stack=True)
        with ThreadPoolExecutor() as threads:
            statuses = threads.map(
                lambda each: each.wait(60), (batch, small.client.batch(batch.id))
            )
        assert list(statuses) == [StatusCode.OK] * 2
        np.testing.assert_allclose(np.load(out), means[order], 1e-6)
        assert out.with_name("e.ids.txt").read_text().split() == [str(paths[at]) for at in order]


def test_a_wait_that_is_interrupted_as_it_takes_in_rows_can_be_repeated(small, rows_by_path):
    paths, means = rows_by_path

    def interrupt(frame, event, _):
        if frame.f_code is FinishedJobs._shelve.__code__:
            if "index" in frame.f_locals and any(frame.f_locals["shelves"]):
                raise KeyboardInterrupt
            return interrupt
        return None

    batch = small.client.map(paths, OF_TOKENS, out=paths[0].with_name("e.npy"), stack=True)
    batch = small.client.batch(batch.id)
    sys.settrace(interrupt)
    with pytest.raises(KeyboardInterrupt):
        batch.wait(60)
    assert batch.wait(60) == StatusCode.OK
    assert sorted(each.index for each in batch.outcomes(ordered=False)) == list(range(len(paths)))
    np.testing.assert_allclose(np.load(paths[0].with_name("e.npy")), means, 1e-6)


def test_a_producer_keeps_no_objects_for_each_file_of_a_stack(small):
    (folder := small.data / "many").mkdir()
    np.save(folder / "x.npy", np.ones((2, 4), np.float32))
    names = [str(folder / f"{n}.npy") for n in range(20_000)]
    for name in names[:5000] + names[5001:]:
        os.link(folder / "x.npy", name)
    small.client.map(names[:99], OF_TOKENS, out=folder / "few.npy", stack=True).wait(60)
    before = sys.getallocatedblocks()
    batch = small.client.map(names, OF_TOKENS, out=folder / "e.npy", stack=True)
    assert batch.wait(60) == StatusCode.NOT_FOUND
    gc.collect()
    assert sys.getallocatedblocks() - before < len(names) / 2
    assert [each.index for each in batch.outcomes() if each.status] == [5000]
    assert np.load(folder / "e.npy").shape == (19_999, 4)


def test_a_table_is_written_and_resumed_in_bounded_memory(here):
    rows = RANDOM.random((2048, 1, 1024), np.float32)
    words = (
        "run --direct -d CPU *.npy --layout NWC --mode max --output-size 1 --concat -o t.parquet"
    )
    for count in (39, 40):
        for n in range(0 if count == 39 else 39, count):
            np.save(f"{n:02}", rows + n)
        tracemalloc.start()
        assert command(words) == 0
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < Path("t.parquet").stat().st_size / 3
    last = in_duckdb("select id, embedding[1] from 't.parquet' offset 81919")
    assert last == [("39.npy#2047", rows[-1, 0, 0] + np.float32(39))]


def test_a_table_is_made_from_a_bucket_into_it(bucket, here):
    means = [shard(f"{n}.safetensors", first=3 * n) for n in range(5)]
    for n in range(5):
        bucket.put(f"in/{n}.safetensors", Path(f"{n}.safetensors").read_bytes())
    words = f"run -d CPU {bucket.root}/in/ {TOKEN_FLAGS}"
    assert command(f"{words} --concat --id-key ids -o {bucket.root}/t.parquet") == 0
    table, vectors = table_at(io.BytesIO(bucket.get("t.parquet")))
    assert table["id"] == list(range(15))
    np.testing.assert_allclose(vectors, np.concatenate(means), atol=1e-6)
