"""`in_place` gives a dataset levels, and never leaves one that does not open."""

import itertools
import os
import shutil
import warnings

import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import poolq
from tests.pyramids import (
    KERNELS,
    LABELS,
    arrays_of,
    assert_arrays,
    assert_opens,
    assert_valid,
    build,
    files_of,
    make_array,
    make_image,
    make_plate,
    noise,
    ome_of,
    pooled,
)

X = noise((2, 9, 40, 50))
versions = pytest.mark.parametrize("version", ["0.4", "0.5"])


def consolidate(path):
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(path)


@pytest.mark.parametrize(
    ("version", "encoding"),
    [
        ("0.5", {}),
        (
            "0.5",
            {"shards": (1, 8, 32, 32), "compressors": codecs.GzipCodec(level=1), "fill_value": 7},
        ),
        ("0.5", {"shards": (1, 8, 32, 32), "filters": [codecs.TransposeCodec(order=(3, 2, 1, 0))]}),
        (
            "0.5",
            {
                "serializer": codecs.BytesCodec(endian="big"),
                "compressors": [codecs.ZstdCodec(), codecs.Crc32cCodec()],
            },
        ),
        ("0.4", {"compressors": numcodecs.Blosc("zstd", 3, -1)}),
        (
            "0.4",
            {
                "compressors": numcodecs.BZ2(),
                "order": "F",
                "chunk_key_encoding": {"name": "v2", "separator": "."},
            },
        ),
    ],
)
def test_levels_are_added_in_the_datasets_own_encoding(tmp_path, version, encoding):
    make_image(x := tmp_path / "x.zarr", X, version, LABELS, **encoding)
    before, described = files_of(x / "0"), ome_of(x)
    assert build(x, in_place=True, memory=2**16).output == x
    assert files_of(x / "0") == before
    assert_valid(x, "Image")
    assert_arrays(arrays_of(x), pooled(X, KERNELS))
    assert_opens(x / "labels/cells", pooled(LABELS, KERNELS, "mode"))
    first, *_, last = (each.metadata.to_dict() | {"shape": None} for each in arrays_of(x))
    assert first == last

    (own,), (old,) = ome_of(x)["multiscales"], described["multiscales"]
    assert own | {"datasets": own["datasets"][:1]} == old | {
        "type": "average",
        "metadata": own["metadata"],
    }
    scale, translation = own["datasets"][-1]["coordinateTransformations"]
    assert (scale["scale"], translation["translation"]) == ([1, 4, 4, 4], [0, 1, 1.75, 1.75])
    assert ome_of(x)["omero"] == described["omero"]
    assert "up to date" in build(x, in_place=True).message


@versions
def test_old_levels_are_rebuilt_and_consolidated_metadata_follows(tmp_path, version):
    make_image(x := tmp_path / "x.zarr", X, version, paths=("s0", "s1", "s2"))
    consolidate(x)
    for levels in (3, 1):
        build(x, in_place=True, levels=levels)
        group = zarr.open_group(x, use_consolidated=True)
        assert (
            sorted(group.keys())
            == sorted(p.name for p in x.glob("s*"))
            == [f"s{n}" for n in range(levels + 1)]
        )
        assert_arrays([group[name] for name in sorted(group.keys())], pooled(X, KERNELS[:levels]))
        assert_opens(x, pooled(X, KERNELS[:levels]))
    shutil.rmtree(x / "s1")
    zarr.open_array(x / "s0")[0] = 3
    build(x, in_place=True, levels=1)
    assert_opens(x, pooled(zarr.open_array(x / "s0")[...], KERNELS[:1]))


@versions
def test_labels_that_are_newer_than_the_consolidated_metadata_do_not_spoil_it(tmp_path, version):
    make_image(x := tmp_path / "x.zarr", X, version, LABELS)
    (x / "labels").rename(tmp_path / "labels")
    consolidate(x)
    (tmp_path / "labels").rename(x / "labels")
    build(x, in_place=True, levels=1)
    assert_arrays([zarr.open_group(x, use_consolidated=True)["1"]], pooled(X, KERNELS[:1])[1:])
    assert_opens(x / "labels/cells", pooled(LABELS, KERNELS[:1], "mode"))


@versions
def test_a_plate_is_one_job(tmp_path, version):
    fields = make_plate(x := tmp_path / "x.zarr", version)
    consolidate(x)
    build(x, in_place=True, levels=2)
    assert_valid(x, "HCS")
    for path, values in fields.items():
        assert_opens(x / path, levels := pooled(values, KERNELS[:2]))
        assert_arrays([zarr.open_group(x, use_consolidated=True)[f"{path}/2"]], levels[2:])


def test_a_voxel_size_corrects_the_dataset(tmp_path):
    make_image(x := tmp_path / "x.zarr", X, "0.5")
    for message in ("", "the output was up to date"):
        assert build(x, in_place=True, levels=1, voxel_size=(3, 2, 2), unit="nm").message == message
    assert [*assert_opens(x, pooled(X, [(2, 2, 2)]))[1].scale.values()] == [1, 6, 4, 4]


class Killed(BaseException):
    pass


@versions
def test_a_kill_at_any_moment_leaves_a_dataset_that_opens(tmp_path, monkeypatch, version):
    small = X[:1, :4, :20, :20]
    make_image(tmp_path / "sample", small, version, paths=("0", "1", "2", "3"))
    consolidate(tmp_path / "sample")
    old, new = [small[..., :: 2**n, :: 2**n] for n in range(4)], pooled(small, KERNELS[:2])
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for moment in itertools.count():
        x = shutil.copytree(tmp_path / "sample", tmp_path / str(moment) / "x.zarr")
        before, steps = files_of(x / "0"), itertools.count()

        def dying(call, moment=moment, steps=steps):
            def step(*arguments, **named):
                if next(steps) >= moment:  # Nor does any clean-up happen.
                    raise Killed
                return call(*arguments, **named)

            return step

        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                build(x, in_place=True, levels=2)
                break
            except Killed:
                pass
        group = zarr.open_group(x, use_consolidated=True)
        listed = group.attrs.get("ome", group.attrs)["multiscales"][0]["datasets"]
        for found in (arrays_of(x), [group[each["path"]] for each in listed]):
            assert_arrays(found, {1: old[:1], 3: new, 4: old}[len(found)])
        build(x, in_place=True, levels=2)
        assert_arrays(arrays_of(x), new)
        assert files_of(x / "0") == before
        assert not (x / "3").exists()
    assert moment > 20


def test_what_is_no_level_is_not_replaced(tmp_path):
    make_image(x := tmp_path / "x.zarr", X, "0.5")
    make_array(x / "1", X[0], "0.5", "zyx")
    with pytest.raises(poolq.GeneralError, match=r"x.zarr/1 exists.*--overwrite"):
        build(x, in_place=True, levels=1)
    assert_arrays([zarr.open_array(x / "1")], [X[0]])
    build(x, in_place=True, levels=1, overwrite=True)
    assert_opens(x, pooled(X, KERNELS[:1]))


def test_what_cannot_be_done_in_place_is_refused(tmp_path):
    make_image(x := tmp_path / "x.zarr", X, "0.5")
    np.save(tmp_path / "x.npy", X)
    before = files_of(tmp_path)
    for settings, complaint in [
        ({"x": tmp_path / "x.npy"}, "needs an OME-Zarr"),
        ({"x": x / "0"}, "needs an OME-Zarr"),
        ({"x": X}, "path or URL"),
        ({"x": x, "out": tmp_path / "y.zarr"}, "no output"),
        ({"x": x, "codec": "zstd"}, "leave out codec"),
        ({"x": x, "pooling": poolq.Pooling("sum", "auto")}, "changes the type"),
    ]:
        with pytest.raises(poolq.PoolqError, match=complaint):
            build(in_place=True, **settings)
    assert files_of(tmp_path) == before


@versions
def test_an_image_of_a_consolidated_plate_is_named_by_its_key(tmp_path, version):
    fields = make_plate(plate := tmp_path / "p.zarr", version)
    build(plate / "B/1/0", in_place=True)
    consolidate(plate)
    with pytest.raises(poolq.ParameterMismatch, match=r"with key \(--key\) B/1/1"):
        build(plate / "B/1/1", in_place=True)
    build(plate, key="B/1/1", in_place=True, levels=1)
    level = zarr.open_group(plate, mode="r", use_consolidated=True)["B/1/1/1"]
    assert_arrays([level], pooled(fields["B/1/1"], KERNELS[:1])[1:])
