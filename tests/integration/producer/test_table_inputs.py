"""Columns of Parquet and manifests, as people save them, become the right rows of a table."""

import json
import uuid
from datetime import date
from decimal import Decimal
from pathlib import Path
from zipfile import ZipFile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import poolq
from tests.tables import table_at

MEAN = poolq.Pooling("average", output_size=1, layout="NWC")
TOKENS = [[[1.0], [2.0], [3.0], [4.0]], [[10.0], [20.0], [30.0]]]
MEANS = "--key h --mode average --output-size 1 --concat -o t.parquet"
STACK = "--layout WC --mode average --output-size 1 --stack -o t.parquet"


def save(name="in.parquet", **columns):
    pq.write_table(pa.table(columns), name)


def tensors(values):
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(values, np.float32))


def rows():
    table, vectors = table_at("t.parquet")
    return dict(zip(table["id"], vectors.tolist(), strict=True))


@pytest.mark.parametrize(
    ("columns", "flags", "expected"),
    [
        ({"h": [[2.0, 2.0], [1.0, 2.0, 3.0, 4.0]]}, "--layout NW", {"a": [2], "b": [2.5]}),
        ({"m": [[0, 1, 1, 1], [1, 1, 0]]}, "--mask-key m", {"a": [3], "b": [15]}),
        ({"m": [[0, 1, 1, 1, 1], [0, 0, 1, 1, 1]]}, "--mask-key m", {"a": [2.5], "b": [20]}),
        ({"m": [[1, 1, 0, 0], [0, 1, 1, 1]]}, "--mask-key m", {"a": [1.5], "b": [20]}),
        ({"s": [[0, 2], [1, 3]]}, "--regions-key s", {"a": [1.5], "b": [25]}),
        ({"s": [[[0, 2], [2, 4]], []]}, "--regions-key s", {"a#0": [1.5], "a#1": [3.5]}),
        (
            {"s": [[[0, 2]], [[0, 1], [1, 3]]], "id": [["x"], ["y", "z"]]},
            "--regions-key s",
            {"x": [1.5], "y": [10], "z": [25]},
        ),
        ({"h": tensors([[[1, 2], [3, 4], [5, 9]], [[0, 0]] * 3])}, "", {"a": [3, 5], "b": [0, 0]}),
        ({"id": [Decimal(7), Decimal(2**60)]}, "", {7: [2.5], 2**60: [20]}),
        ({"h": [[[Decimal("0.5")], [Decimal("1.5")]]] * 2}, "", {"a": [1], "b": [1]}),
        (
            {"id": [date(2024, 1, 2), date(2024, 3, 4)]},
            "",
            {"2024-01-02": [2.5], "2024-03-04": [20]},
        ),
        ({}, "--output-size 2", {"a": [1.5, 3.5], "b": [15, 25]}),
        (
            {"id": pa.array([uuid.UUID(int=n).bytes for n in (1, 2**127)], pa.uuid())},
            "",
            {str(uuid.UUID(int=1)): [2.5], str(uuid.UUID(int=2**127)): [20]},
        ),
    ],
)
def test_each_row_is_pooled_by_itself(run, columns, flags, expected):
    save(**{"h": TOKENS, "id": ["a", "b"], **columns})
    words = MEANS.replace("--output-size 1", "") if "--output-size" in flags else MEANS
    assert run(f"in.parquet {words} --id-key id {flags}") == 0
    assert rows() == expected


@pytest.mark.parametrize(
    ("columns", "flags", "words"),
    [
        ({"m": [[1] * 4, [1]]}, "--mask-key m", "row 1 has a mask of length 1 for 3 tokens"),
        ({"m": [[4], [3]]}, "--mask-key m", "row 0 has a mask of length 1 for 4 tokens"),
        ({"h": [TOKENS[0]] * 2, "m": [4, 3]}, "--mask-key m", "(2,)"),
        ({"h": [TOKENS[0][:2]] * 2, "m": [2, 1]}, "--mask-key m", "a list of lengths"),
        ({"h": [[2.0, 2.0], [1.0] * 4]}, "--layout WC", "from 2 to 4 elements"),
        ({"h": [[each] for each in TOKENS]}, "", "drop any batch axis"),
        ({"h": pa.array([[], []], pa.list_(pa.list_(pa.float32())))}, "", "has a vector"),
        ({"id": ["a", None]}, "--id-key id", "the column 'id' has blanks"),
        ({"s": [[0, 4], [0, 4]]}, "--regions-key s", "region [0, 4] leaves row 1, of 3"),
        (
            {"s": [[[0, 1], [1, 2]], [[0, 1]]], "id": [["a"], ["b", "c"]]},
            "--regions-key s --id-key id",
            "one for each of its regions",
        ),
    ],
)
def test_rows_that_would_be_misread_are_refused(run, capsys, columns, flags, words):
    save(**{"h": TOKENS, **columns})
    assert run(f"in.parquet {MEANS} {flags}") == 1
    assert words in capsys.readouterr().err


def test_a_missing_tensor_shifts_no_id(run):
    whole = tensors([[[1], [3]], [[5], [7]]])
    with pa.ipc.new_file(
        "in.arrow", (table := pa.table({"h": whole.take([None, 1, 0])})).schema
    ) as file:
        file.write(table)
    assert run(f"in.arrow {MEANS}") == 0
    np.testing.assert_array_equal(table_at("t.parquet")[1], [[np.nan], [6], [2]])


def test_ids_may_be_the_categories_that_polars_saves(run):
    ids = pa.DictionaryArray.from_arrays([1, 0], pa.array(["b", "a"], pa.string_view()))
    with pa.ipc.new_file("in.arrow", (table := pa.table({"h": TOKENS, "id": ids})).schema) as file:
        file.write(table)
    assert run(f"in.arrow {MEANS} --id-key id") == 0
    assert rows() == {"a": [2.5], "b": [20]}


def test_ids_may_be_an_index_that_pandas_saves_as_a_range(run):
    pandas = pytest.importorskip("pandas")
    pandas.DataFrame({"h": TOKENS}, pandas.RangeIndex(10, 14, 2, name="id")).to_parquet(
        "in.parquet"
    )
    assert run(f"in.parquet {MEANS} --id-key id") == 0
    assert rows() == {10: [2.5], 12: [20]}


def test_a_saved_dataset_gives_each_row_once_after_it_was_mapped(run):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"h": TOKENS, "id": ["a", "b"]}).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"n": 1})
    assert len(list(Path("saved").glob("*.arrow"))) == 2
    assert run(f"saved {MEANS} --id-key id") == 0
    assert list(table_at("t.parquet")[0]["id"]) == ["a", "b"]


def test_a_stack_of_batches_with_ids_is_told_of_concat(run, capsys):
    save(h=TOKENS, id=["a", "b"])
    assert run(f"in.parquet {MEANS.replace('concat', 'stack')} --id-key id") == 1
    assert "(--concat)" in capsys.readouterr().err


@pytest.mark.parametrize("count", [2, 20])
def test_shards_with_no_rows_add_none(run, count):
    for n in range(count):
        whole = pa.table({"h": TOKENS, "id": [2 * n, 2 * n + 1]})
        pq.write_table(whole if n % 3 else whole[:0], f"{n:02}.in.parquet")
    assert run(f"*.in.parquet {MEANS} --id-key id") == 0
    assert rows() == {2 * n + at: [(2.5, 20)[at]] for n in range(count) if n % 3 for at in (0, 1)}


@pytest.mark.parametrize("flags", ["--kernel 3", "--kernel 3 --mask-key m"])
def test_a_shard_with_no_rows_takes_any_window(run, flags):
    masks = pa.array([[1] * 4, [1, 1, 1, 0]], pa.list_(pa.int8(), 4))
    whole = pa.table({"h": TOKENS, "m": masks, "id": ["a", "b"]})
    pq.write_table(whole[:0], "0.in.parquet")
    pq.write_table(whole, "1.in.parquet")
    assert run(f"*.in.parquet {MEANS.replace('--output-size 1', flags)} --id-key id") == 0
    assert rows() == {"a": [2], "b": [20]}


@pytest.mark.parametrize("empty", "02")
def test_a_shard_with_no_rows_needs_no_types(run, empty):
    save(f"{empty}.in.parquet", **dict.fromkeys(("h", "m", "id"), pa.nulls(0)))
    save("1.in.parquet", h=TOKENS, m=[[1, 1, 0, 0], [1, 1, 1]], id=["a", "b"])
    assert run(f"*.in.parquet {MEANS} --mask-key m --id-key id --normalize l2") == 0
    assert rows() == {"a": [1], "b": [1]}


@pytest.mark.parametrize("empty", "02")
def test_a_shard_with_no_rows_sets_no_shape(run, empty):
    whole = pa.table({"h": [[1.0, 3.0, 5.0, 7.0]], "id": [["a"]]})
    pq.write_table(whole[:0], f"{empty}.in.parquet")
    pq.write_table(whole, "1.in.parquet")
    flags = MEANS.replace("--output-size 1", "--kernel 2 --layout NW --id-key id")
    assert run(f"*.in.parquet {flags}") == 0
    assert rows() == {"a": [2, 6]}


@pytest.mark.parametrize("inputs", ["maps", "maps/*.npy", "m*/*.npy", "maps/**/*.npy"])
def test_an_earlier_stack_among_the_inputs_is_no_row(run, capsys, inputs):
    Path("maps").mkdir()
    for name in "ab":
        np.save(f"maps/{name}", np.ones((2, 3)))
    assert run(f"maps {STACK.replace('t.parquet', 'maps/means.npy')}") == 0
    assert run(f"{inputs} {STACK}") == 0
    assert "maps/means.npy is left out" in capsys.readouterr().err
    assert list(rows()) == ["maps/a.npy", "maps/b.npy"]
    assert run(f"maps/a.npy maps/means.npy {STACK}") == 0
    assert list(rows()) == ["maps/a.npy", "maps/means.npy"]


def test_stacks_of_files_elsewhere_are_inputs(run):
    Path("maps").mkdir()
    for name in "a", "c", "maps/c":
        np.save(name, np.ones((2, 3)))
    for source, name in ("a.npy c.npy", "a"), ("maps a.npy", "b"):
        assert run(f"{source} {STACK.replace('t.parquet', f'stacks/{name}.npy')}") == 0
    np.save("stacks/c", np.ones((2, 3)))
    assert run(f"stacks {STACK}") == 0
    assert list(rows()) == [f"stacks/{name}.npy" for name in "abc"]


def test_a_table_with_a_new_label_is_not_called_up_to_date(run, capsys):
    np.save("a", np.ones((2, 3)))
    for label in "cat", "dog":
        Path("m.csv").write_text(f"file,label\na.npy,{label}\n")
        assert run(f"--manifest m.csv {STACK}") == 0
    assert table_at("t.parquet")[0]["label"] == ["dog"]
    assert "is up to date" not in capsys.readouterr().out


def test_a_returned_matrix_takes_a_shard_with_no_rows(small, folder):
    paths = [folder / "0.parquet", folder / "1.parquet"]
    for count, path in zip((0, 2), paths, strict=True):
        pq.write_table(pa.table({"h": TOKENS})[:count], path)
    assert small.client.map(paths, MEAN, concat=True).results().tolist() == [[2.5], [20]]


def test_an_additive_mask_of_integers_is_refused(small):
    batch = small.client.map([np.ones((1, 3, 2))], MEAN, masks=[np.array([[0, 0, -10000]])])
    with pytest.raises(poolq.OutOfBounds, match="has -10000"):
        batch.results()


def test_a_failure_keeps_a_fuller_table_whose_ids_repeat(run, capsys):
    for name in "ab":
        np.savez(name, clip0=np.ones((2, 3)), clip1=np.ones((2, 3)))
    assert run(f"a.npz b.npz --key clip* {STACK}") == 0
    Path("b.npz").write_text("junk")
    assert run(f"a.npz b.npz --key clip* {STACK}") == 1
    assert "would lose 2 rows" in capsys.readouterr().err
    assert len(table_at("t.parquet")[1]) == 4


def test_a_row_under_another_name_is_not_lost(run, capsys):
    np.save("a", np.ones((2, 3)))
    assert run(f"a.npy missing.npy {STACK}") == 1
    assert run(f"{Path('a.npy').absolute()} missing.npy {STACK}") == 1
    assert "would lose" not in capsys.readouterr().err
    assert rows() == {str(Path("a.npy").absolute()): [1, 1, 1]}


def test_a_manifests_own_columns_keep_their_kinds_through_a_report(run):
    np.save("a", np.ones((2, 3)))
    Path("m.csv").write_text("file,score,build,status\na.npy,0.25,1.10,dead\na.npy,2,1.2,alive\n")
    for manifest in "m.csv", "r.csv":
        report = "--report r.csv" * (manifest == "m.csv")
        assert run(f"--manifest {manifest} {STACK} {report}") == 0
        table, _ = table_at("t.parquet")
        found = [table[name] for name in ("score", "build", "status")]
        assert found == [[0.25, 2.0], ["1.10", "1.2"], ["dead", "alive"]]


def test_an_empty_object_in_a_manifest_becomes_text(run):
    np.save("a", np.ones((2, 3)))
    Path("m.jsonl").write_text(json.dumps({"input": "a.npy", "meta": {}}))
    assert run(f"--manifest m.jsonl {STACK}") == 0
    assert table_at("t.parquet")[0]["meta"] == ["{}"]


def test_a_pattern_of_keys_may_start_with_a_slash(run):
    with h5py.File("v.h5", "w") as file:
        file["v1/tokens"], file["v1/mask"] = [[1.0], [3.0], [9.0]], [1, 1, 0]
    assert run(f"v.h5 --key /*/tokens --mask-key /*/mask {STACK}") == 0
    assert rows() == {"v1/tokens": [2]}


def test_a_pattern_of_keys_follows_links_and_names_the_array_that_fails(run, capsys):
    with h5py.File("in.h5", "w") as file:
        for n in range(20):
            file[f"all/{n}/x"] = np.full((2, 1), n, "f4")
            file[f"train/{n}"] = (file[f"all/{n}"], h5py.SoftLink(f"/all/{n}"))[n % 2]
        file["train/single/x"] = h5py.SoftLink("/all/7/x")
        file["train/empty/x"] = np.zeros((0, 1), "f4")
        file["train/far/x"] = h5py.ExternalLink("other.h5", "x")
    assert run(f"in.h5 --key train/*/x {STACK}") == 1
    assert rows() == {f"train/{n}/x": [n] for n in range(20)} | {"train/single/x": [7]}
    said = capsys.readouterr().err
    assert "train/empty/x in " in said
    assert "train/far/x lies in other files" in said


def test_one_id_serves_all_the_regions_of_an_array(run):
    np.savez("in.npz", h=TOKENS[0], spans=[[0, 2], [2, 4]], id="clip")
    assert run(f"in.npz {MEANS} --layout WC --regions-key spans --id-key id") == 0
    assert rows() == {"clip#0": [1.5], "clip#1": [3.5]}


def test_a_pattern_passes_over_what_spark_has_not_committed(run):
    for folder, ids in ("in/day=1", "ab"), ("in/_temporary/0/day=1", "cd"):
        Path(folder).mkdir(parents=True)
        save(f"{folder}/part.parquet", h=TOKENS, id=list(ids))
    assert run(f"in/**/*.parquet {MEANS} --id-key id") == 0
    assert rows() == {"a": [2.5], "b": [20]}


def test_a_file_of_torch_save_is_named_as_one(run, capsys):
    with ZipFile("t.pt", "w") as archive:
        archive.writestr("t/data.pkl", "")
    assert run(f"t.pt {STACK}") == 1
    assert "torch.save" in capsys.readouterr().err
