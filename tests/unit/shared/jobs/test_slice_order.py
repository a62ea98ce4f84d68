"""`as_volume`, on slices as microscopes and people name them."""

import itertools

import numpy as np
import pytest
import tifffile
from PIL import Image

import poolq
from tests.pyramids import assert_opens, build, noise, ome_of, pooled

X = noise((12, 30, 40))


def save(folder, names, planes=X):
    for name, plane in zip(names, planes, strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".png"):
            Image.fromarray(plane).save(folder / name)
        else:
            tifffile.imwrite(folder / name, plane, compression="zlib")


@pytest.mark.parametrize(
    "name",
    [
        lambda z: f"z{z}.tif",
        lambda z: f"Brain 7 (ch2)_{z + 1:04}.TIF",
        lambda z: f"{'Zz'[z % 2]}{z}.{('tif', 'tiff')[z % 2]}",
        lambda z: f"40200_{990 + 20 * z}.png",
        lambda z: f"plane{z}_{(z * 7919) % 1000}ms.tif",
        lambda z: f"{'abcdefghijkl'[z]}.tif",
        lambda z: f"z{z * 2.5:06.1f}.tif",
        lambda z: f"z_{z / 4}um.tif",
        lambda z: f"z{z - 3}.tif",
        lambda z: f"z{z - 3:+}.tif",
        lambda z: f"z{z * 0.325:.2f}.tif",
        lambda z: f"s1.{z}.tif",
        lambda z: f"image-{z}.tif",
    ],
)
def test_a_folder_of_slices_is_one_volume_in_natural_order(tmp_path, name):
    save(tmp_path, map(name, range(12)))
    for other in ("notes.txt", "Thumbs.db", "._z3.tif"):
        (tmp_path / other).write_text("no slice")
    settings = {"as_volume": True, "levels": 1, "memory": 2**16}
    build(tmp_path, tmp_path / "y.ome.zarr", **settings)
    assert_opens(tmp_path / "y.ome.zarr", pooled(X, [(2, 2, 2)]))
    assert "up to date" in build(tmp_path, tmp_path / "y.ome.zarr", **settings).message


def test_a_list_is_sorted_and_any_pooling_takes_it(tmp_path):
    save(tmp_path, names := [f"z{z}/image.tif" for z in range(12)])
    projection = poolq.Pooling("max", (12, 1, 1))
    build(
        [tmp_path / name for name in sorted(names)], tmp_path / "y.npy", projection, as_volume=True
    )
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), X.max(0, keepdims=True))


def test_a_pattern_names_more_axes(tmp_path):
    x = noise((2, 2, 11, 20, 30))
    places = itertools.product((1, 2), ("DAPI", "GFP"), range(11))
    save(tmp_path, [f"{c} [a]/z{z}_t{t:03}.tif" for t, c, z in places], x.reshape(-1, 20, 30))
    pattern, out = tmp_path / "{c} [a]/z{z}_t{t}.tif", tmp_path / "y.ome.zarr"
    build(pattern, out, as_volume=True, levels=1)
    assert list(assert_opens(out, pooled(x, [(2, 2, 2)]))[0].dims) == list("tczyx")
    (tmp_path / "GFP [a]/z4_t002.tif").unlink()
    with pytest.raises(poolq.NotFound, match=r"GFP \[a\]/z4_t2.tif"):
        build(pattern, out, as_volume=True, levels=1)


def test_colours_and_pixel_sizes_carry_over(tmp_path):
    x = noise((3, 30, 40, 3), "u1")
    for z, plane in enumerate(x):
        tifffile.imwrite(
            tmp_path / f"{z}.ome.tif", plane, metadata={"PhysicalSizeX": 0.2, "PhysicalSizeY": 0.2}
        )
    build(tmp_path / "*.tif", tmp_path / "y.ome.zarr", as_volume=True, factors=[(1, 2, 2)])
    last = assert_opens(tmp_path / "y.ome.zarr", pooled(x.transpose(3, 0, 1, 2), [(1, 2, 2)]))[1]
    assert (last.scale["x"], last.axes_units["x"]) == (0.4, "micrometer")


def test_a_changed_or_added_slice_is_redone(tmp_path):
    x, out = X.copy(), tmp_path / "y.ome.zarr"
    for count in (11, 12, 12):
        x[3] += 1
        save(tmp_path / "in", [f"{z}.tif" for z in range(count)], x)
        build(tmp_path / "in", out, as_volume=True, levels=1)
        assert_opens(out, pooled(x[:count], [(2, 2, 2)]))


@pytest.mark.parametrize(
    ("names", "last", "complaint"),
    [
        ("z0 z1 z3", X[0], r"number 2 is missing between \S+z1.tif and \S+z3.tif"),
        ("z0 z2", X[0], "number 1 is missing"),
        ("z10 z20 z40", X[0], "number 30 is missing"),
        ("z0.00 z0.33 z0.65 z1.30", X[0], r"missing between \S+z0.65.tif and \S+z1.30.tif"),
        ("z0 z1 z2", X[0, 1:], r"z2.tif is uint16 of shape \(29, 40\), but \S+z0.tif"),
        ("z0 z1 z2", X[0].astype("u1"), "z2.tif is uint8"),
        ("z0 z1 z01", X[0], "z01.tif.* the same place"),
        ("z0 z1 overview", X[0], "overview.tif is not named like"),
        ("c0_z0 c0_z1 c1_z0 c1_z1", X[0], "by a pattern"),
    ],
)
def test_an_odd_or_missing_slice_is_named(tmp_path, names, last, complaint):
    names = [f"in/{name}.tif" for name in names.split()]
    save(tmp_path, names, [*X[: len(names) - 1], last])
    with pytest.raises(poolq.PoolqError, match=complaint):
        build(tmp_path / "in", tmp_path / "y.ome.zarr", as_volume=True, levels=1)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_positions_with_fractions_go_in_a_pattern_and_show_their_gap(tmp_path):
    save(tmp_path, [f"z{z / 4}.tif" for z in range(12)])
    build(tmp_path / "z{z}.tif", tmp_path / "y.zarr", as_volume=True, levels=1)
    assert_opens(tmp_path / "y.zarr", pooled(X, [(2, 2, 2)]))
    (tmp_path / "z1.25.tif").unlink()
    with pytest.raises(poolq.NotFound, match=r"number 1\.25 is missing"):
        build(tmp_path / "z*.tif", tmp_path / "z.zarr", as_volume=True, levels=1)


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("z{z}.tif", lambda z: f"z{z - 5}.tif"),
        ("z_{z}um.tif", lambda z: f"z_{(z - 5) * 2.5:+}um.tif"),
        ("z{z}.tif", lambda z: f"z{z - 20}.tif"),
        ("z-{z}.tif", lambda z: f"z-{z}.tif"),
        ("scan1*{z}.tif", lambda z: f"scan1{z:03}.tif"),
        ("*{z}.tif", lambda z: f"image-{z}.tif"),
    ],
)
def test_a_pattern_takes_every_slice_with_or_without_a_sign(tmp_path, pattern, name):
    save(tmp_path, map(name, range(12)))
    build(tmp_path / pattern, tmp_path / "y.zarr", as_volume=True, levels=1)
    assert_opens(tmp_path / "y.zarr", pooled(X, [(2, 2, 2)]))


def test_a_hyphen_before_a_channel_is_no_minus(tmp_path):
    save(tmp_path, [f"img-{c}_z{z}.tif" for c in (405, 488) for z in range(6)])
    build(tmp_path / "img{c}_z{z}.tif", tmp_path / "y.zarr", as_volume=True, levels=1)
    assert_opens(tmp_path / "y.zarr", pooled(X.reshape(2, 6, 30, 40), [(2, 2, 2)]))


def save_ome(folder, fields_of):
    for z in range(4):
        fields = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5} | fields_of(z)
        tifffile.imwrite(folder / f"z{z}.ome.tif", X[z], metadata=fields)


@pytest.mark.parametrize("first", [0, 100])
def test_the_positions_of_slices_give_their_distance_and_its_unit(tmp_path, first):
    save_ome(tmp_path, lambda z: {"Plane": {"PositionZ": [first + 2 * z], "PositionZUnit": ["µm"]}})
    build(tmp_path, tmp_path / "y.zarr", as_volume=True, levels=1)
    finest, _ = assert_opens(tmp_path / "y.zarr", pooled(X[:4], [(1, 2, 2)]))
    found = finest.scale["z"], finest.translation["z"], finest.axes_units["z"]
    assert found == (2, first, "micrometer")


def test_a_slice_of_another_pixel_size_is_named_unless_the_size_is_given(tmp_path):
    save_ome(tmp_path, lambda z: {"PhysicalSizeX": 1.0 if z == 2 else 0.5 + z / 1e6})
    with pytest.raises(poolq.ParameterMismatch, match=r"z2\.ome\.tif has another pixel size"):
        build(tmp_path, tmp_path / "y.zarr", as_volume=True, levels=1)
    build(tmp_path, tmp_path / "y.zarr", as_volume=True, levels=1, voxel_size=(1, 1, 1))
    assert_opens(tmp_path / "y.zarr", pooled(X[:4], [(2, 2, 2)]))


@pytest.mark.parametrize(("name", "kept"), [("DAPI", True), ("DAPI {z}", False)])
def test_a_volume_has_its_slices_name_only_if_they_share_it(tmp_path, name, kept):
    save_ome(tmp_path, lambda z: {"Channel": {"Name": name.format(z=z)}})
    build(tmp_path, tmp_path / "y.zarr", as_volume=True, levels=1)
    assert ("DAPI" in (tmp_path / "y.zarr/zarr.json").read_text()) == kept


def test_a_file_managers_notes_are_no_edit_of_the_output(tmp_path):
    save(tmp_path / "in", [f"{z}.tif" for z in range(4)])
    build(tmp_path / "in", out := tmp_path / "y.zarr", as_volume=True, levels=1)
    for name in (".DS_Store", "0/._zarr.json", "0/c/Thumbs.db"):
        (out / name).write_text("notes")
    assert "up to date" in build(tmp_path / "in", out, as_volume=True, levels=1).message
    (out / "0/other").write_text("an edit")
    with pytest.raises(poolq.GeneralError, match="not as poolq wrote it"):
        build(tmp_path / "in", out, as_volume=True, levels=1)


def test_words_name_the_channels_and_a_folder_may_have_brackets(tmp_path):
    folder = tmp_path / "run [1]"
    save(folder, [f"{c}_z{z}.tif" for c in ("DAPI", "GFP") for z in range(6)])
    build(folder / "{c}_z{z}.tif", tmp_path / "y.zarr", as_volume=True, levels=1)
    assert [c["label"] for c in ome_of(tmp_path / "y.zarr")["omero"]["channels"]] == ["DAPI", "GFP"]
    build(folder / "GFP*.tif", tmp_path / "z.zarr", as_volume=True, levels=1)
    assert_opens(tmp_path / "z.zarr", pooled(X[6:], [(2, 2, 2)]))


@pytest.mark.parametrize("planes", [6, 1], ids=["a file a channel", "a file a plane"])
def test_an_ome_tiff_in_several_files_keeps_its_sizes_and_channels(tmp_path, planes):
    names = {(c, z): f"s_C{c}_Z{z}.ome.tif" for c in range(2) for z in range(0, 6, planes)}
    blocks = "".join(
        f'<TiffData FirstC="{c}" FirstZ="{z}" PlaneCount="{planes}">'
        f'<UUID FileName="{name}">urn:uuid:{c}-{z}</UUID></TiffData>'
        for (c, z), name in names.items()
    )
    for (c, z), name in names.items():
        described = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{c}-{z}"><Image ID="Image:0"><Pixels DimensionOrder="XYZCT" '
            'Type="uint16" SizeX="40" SizeY="30" SizeZ="6" SizeC="2" SizeT="1" '
            'PhysicalSizeX="0.25" PhysicalSizeY="0.25" PhysicalSizeZ="2">'
            f'<Channel Name="DAPI"/><Channel Name="GFP"/>{blocks}</Pixels></Image></OME>'
        )
        pages = X[6 * c + z :][:planes].squeeze()
        tifffile.imwrite(tmp_path / name, pages, metadata=None, description=described)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / names[0, 0]), X.reshape(2, 6, 30, 40))
    pattern = "s_C{c}_Z0.ome.tif" if planes > 1 else "s_C{c}_Z{z}.ome.tif"
    build(tmp_path / pattern, out := tmp_path / "y.zarr", as_volume=True, levels=1)
    finest, _ = assert_opens(out, pooled(X.reshape(2, 6, 30, 40), [(1, 2, 2)]))
    assert [finest.scale[axis] for axis in "zyx"] == [2, 0.25, 0.25]
    assert [each["label"] for each in ome_of(out)["omero"]["channels"]] == ["DAPI", "GFP"]
    with pytest.warns(UserWarning, match=f"one of the {len(names)} files"):
        build(tmp_path / names[1, 0], tmp_path / "part.zarr", levels=1)
