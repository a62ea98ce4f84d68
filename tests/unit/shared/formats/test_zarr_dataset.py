"""A whole OME-Zarr dataset gets its pyramids in one job, and keeps all else that it holds."""

import pytest
import zarr

import poolq
from tests.pyramids import (
    IMAGE_LABEL,
    KERNELS,
    LABELS,
    OMERO,
    arrays_of,
    assert_arrays,
    assert_opens,
    assert_valid,
    build,
    entry,
    make_array,
    make_group,
    make_image,
    make_plate,
    noise,
    ome_of,
    pooled,
)

X = noise((2, 9, 40, 50))
versions = pytest.mark.parametrize("version", ["0.4", "0.5"])


def without_version(fields):
    return {name: value for name, value in fields.items() if name != "version"}


@versions
@pytest.mark.parametrize("written", ["0.4", "0.5"])
def test_an_image_keeps_its_description_and_its_labels_shrink_by_mode(tmp_path, version, written):
    make_image(
        x := tmp_path / "x.zarr", X, version, LABELS, paths=("s0", "s1"), attributes={"gain": 2}
    )
    make_group(x / "tables", version, tables=["rois"])
    make_array(x / "tables/rois", X[0, 0], version, "yx")
    (x / "read me.txt").touch()
    build(x, out := tmp_path / "y.ome.zarr", levels=3, ome_version=written, memory=2**16)

    last = assert_opens(out, pooled(X, KERNELS))[-1]
    assert [last.translation[axis] for axis in "zyx"] == [5 + 1, 60 + 1.75, -7 + 1.75]
    (own,) = ome_of(out)["multiscales"]
    assert (own["name"], own["stain"], own["type"]) == ("liver", "H&E", "average")
    assert without_version(ome_of(out)["omero"]) == OMERO
    assert zarr.open_group(out).attrs["lab"] == {"notebook": 12}
    assert arrays_of(out)[0].attrs["gain"] == 2

    assert ome_of(out / "labels")["labels"] == ["cells"]
    assert_valid(cells := out / "labels/cells", "ImageLabel")
    assert_opens(cells, pooled(LABELS, KERNELS, "mode"))
    assert without_version(ome_of(cells)["image-label"]) == IMAGE_LABEL
    assert ome_of(cells)["multiscales"][0]["type"] == "mode"

    assert_arrays([zarr.open_array(out / "tables/rois")], [X[0, 0]])
    assert {path.name for path in out.iterdir() if "z" not in path.name} == {
        *"0123",
        "labels",
        "tables",
        "read me.txt",
    }


@versions
def test_a_plate_keeps_its_layout(tmp_path, version):
    fields = make_plate(tmp_path / "x.zarr", version)
    build(tmp_path / "x.zarr", out := tmp_path / "y.zarr", levels=3)
    assert_valid(out, "HCS")
    assert ome_of(out)["plate"] == ome_of(tmp_path / "x.zarr")["plate"] | {"version": "0.5"}
    for path, x in fields.items():
        assert_opens(out / path, pooled(x, KERNELS))
    assert_opens(out / "A/1/0/labels/cells", pooled(LABELS, KERNELS, "mode"))

    build(tmp_path / "x.zarr", tmp_path / "well.zarr", levels=1, key="B/1")
    assert_opens(tmp_path / "well.zarr/1", pooled(fields["B/1/1"], KERNELS[:1]))


@versions
def test_a_bioformats2raw_collection_keeps_its_xml(tmp_path, version):
    make_group(x := tmp_path / "x.zarr", version, {"bioformats2raw.layout": 3})
    make_group(x / "OME", version, {"series": ["0", "1"]})
    (x / "OME/METADATA.ome.xml").write_text("<OME/>")
    for number in range(2):
        make_image(x / str(number), X + number, version)
    build(x, out := tmp_path / "y.zarr", levels=2)
    assert (ome_of(out)["bioformats2raw.layout"], ome_of(out / "OME")["series"]) == (3, ["0", "1"])
    assert (out / "OME/METADATA.ome.xml").read_text() == "<OME/>"
    for number in range(2):
        assert_opens(out / str(number), pooled(X + number, KERNELS[:2]))


@pytest.mark.parametrize("in_place", [False, True])
def test_each_of_a_groups_multiscales_gets_its_levels(tmp_path, in_place):
    entries = [
        entry("zyx", ["0"], [1, 1, 1], name="volume"),
        entry("yx", ["top/view"], [1, 1], name="projection"),
    ]
    make_group(x := tmp_path / "x.zarr", "0.5", {"multiscales": entries})
    make_group(x / "top", "0.5")
    make_array(x / "0", X[0], "0.5", "zyx")
    make_array(x / "top/view", X[1, 0], "0.5", "yx")
    out = build(x, None if in_place else tmp_path / "y.zarr", levels=2, in_place=in_place).output
    assert_opens(out, pooled(X[0], [(2, 2, 2)] * 2))
    assert_arrays(arrays_of(out, 1), pooled(X[1, 0], [(2, 2)] * 2))
    assert [each["name"] for each in ome_of(out)["multiscales"]] == ["volume", "projection"]


def test_labels_keep_their_values_alone_and_follow_a_given_voxel_size(tmp_path):
    make_image(x := tmp_path / "x.zarr", X, "0.5", LABELS)
    build(x / "labels/cells", tmp_path / "cells.zarr", levels=1)
    assert_opens(tmp_path / "cells.zarr", pooled(LABELS, KERNELS[:1], "mode"))
    build(x, tmp_path / "y.zarr", levels=1, voxel_size=(300, 200, 200), unit="nm")
    image = assert_opens(tmp_path / "y.zarr", pooled(X, [(2, 2, 2)]))[0]
    cells = assert_opens(tmp_path / "y.zarr/labels/cells", pooled(LABELS, [(2, 2, 2)], "mode"))[0]
    assert (cells.scale, cells.axes_units["x"]) == ({"z": 300, "y": 200, "x": 200}, "nanometer")
    assert image.translation["y"] == pytest.approx(60_000)


@pytest.mark.parametrize("levels", [0, 1])
def test_an_unknown_version_is_refused_by_name(tmp_path, levels):
    make_image(tmp_path / "x.zarr", X, "0.6.dev2")
    with pytest.raises(poolq.Unsupported, match=r"OME-Zarr 0\.6\.dev2"):
        build(tmp_path / "x.zarr", tmp_path / "y.zarr", poolq.Pooling("max", 2), levels=levels)


def test_a_damaged_field_is_named(tmp_path):
    make_plate(tmp_path / "x.zarr", "0.5")
    (tmp_path / "x.zarr/B/1/0/0/zarr.json").unlink()
    with pytest.raises(poolq.NetworkNotRead, match="B/1/0/0 is missing"):
        build(tmp_path / "x.zarr", tmp_path / "y.zarr", levels=1)


@pytest.mark.parametrize(("path", "key"), [("", "labels/cells/0"), ("labels/cells/0", None)])
def test_a_level_of_labels_is_never_averaged(tmp_path, path, key):
    make_image(tmp_path / "x.zarr", noise((2, 9, 40, 50)), "0.5", LABELS)
    build(tmp_path / "x.zarr" / path, tmp_path / "y.zarr", key=key, factors=[(1, 2, 2)])
    assert_opens(tmp_path / "y.zarr", pooled(LABELS, [(1, 2, 2)], "mode"))


def test_labels_are_known_by_their_place_alone(tmp_path):
    make_image(tmp_path / "x.zarr", noise((2, 9, 40, 50)), "0.5", LABELS)
    group = zarr.open_group(labels := tmp_path / "x.zarr/labels/cells")
    group.attrs["ome"] = {k: v for k, v in group.attrs["ome"].items() if k != "image-label"}
    build(labels, tmp_path / "y.zarr", factors=[(1, 2, 2)])
    assert_opens(tmp_path / "y.zarr", pooled(LABELS, [(1, 2, 2)], "mode"))
