"""Markers, sizes and descriptions, in files that each convention's own library writes and reads."""

import itertools
import json
from pathlib import Path
from xml.etree import ElementTree

import h5py
import hdf5plugin
import numpy as np
import ome_zarr_models
import pytest
import rasterio
import tifffile
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine

from poolq_shared import errors, formats
from poolq_shared.arrays.units import LENGTHS, TIMES, UNITS
from tests.files import metadata_of, noise, pooled, run
from tests.processes import cli

pytestmark = [
    pytest.mark.usefixtures("here"),
    pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning"),
]

HEIGHTS = np.array([[10, -9999, -9999, -9999], [30, -9999, -9999, -9999]], "i2")


def save_raster(x, path="x.tif", **options):
    bands = x.reshape(-1, *x.shape[-2:])
    count, height, width = bands.shape
    raster = rasterio.open(path, "w", "GTiff", width, height, count, dtype=x.dtype, **options)
    raster.write(bands)
    return raster


def in_hdf5(x, **attributes):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=x).attrs.update(attributes)
    return "x.h5"


def in_zarr(x, **attributes):
    zarr.create_array("x.zarr", data=x, attributes=attributes)
    return "x.zarr"


def from_xarray(array, kind, **encoding):
    dataset, encodings = array.to_dataset(name="v").assign_attrs(title="A trial"), {"v": encoding}
    if kind == "netcdf":
        dataset.to_netcdf("x.nc", engine="h5netcdf", encoding=encodings)
        return "x.nc"
    dataset.to_zarr("x.zarr", zarr_format=kind, consolidated=False, encoding=encodings)
    return "x.zarr"


def ome_image(x, axes, scale, **more):
    kinds = {"t": "time", "c": "channel"}
    image = {
        "axes": [{"name": name, "type": kinds.get(name, "space")} for name in axes],
        "datasets": [
            {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": scale}]}
        ],
    }
    fields = {"version": "0.5", "multiscales": [image], **more}
    group = zarr.create_group("x.ome.zarr", attributes={"ome": fields, "lab": {"room": 4}})
    group.create_array("0", data=x, dimension_names=list(axes))
    return "x.ome.zarr"


def ome_of(path):
    return json.loads(Path(path, "zarr.json").read_text())["attributes"]["ome"]


def xml_of(path, name):
    with tifffile.TiffFile(path) as tiff:
        return [
            each.attrib
            for each in ElementTree.fromstring(tiff.ome_metadata).iterfind(f".//{{*}}{name}")
        ]


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_a_rasters_own_nodata_is_left_out_and_carried(dtype):
    save_raster(HEIGHTS.astype(dtype), nodata=-9999).close()
    with rasterio.open(run("x.tif", "y.tif")) as out:
        assert (out.read(1).tolist(), out.nodata) == ([[20, -9999]], -9999)


@pytest.mark.parametrize("marker", [np.nan, float(np.finfo("f4").min), -3.4e38])
def test_a_float_marker_is_matched_as_the_file_holds_it(marker):
    save_raster(np.where(HEIGHTS < 0, marker, HEIGHTS).astype("f4"), nodata=marker).close()
    assert_array_equal(pooled("x.tif"), np.float32([[20, marker]]))


def test_a_flag_wins_over_the_files_marker_and_is_carried():
    save_raster(HEIGHTS, nodata=-9999).close()
    with rasterio.open(run("x.tif", "y.tif", "--nodata=30", mode="min")) as out:
        assert (out.read(1).tolist(), out.nodata) == ([[-9999, -9999]], 30)


@pytest.mark.parametrize(
    ("dtype", "expected"), [("f4", [[20, np.nan]]), ("u1", [[[20, 128], [0, 0]]])]
)
def test_a_rasters_mask_page_leaves_pixels_out(dtype, expected):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), save_raster(HEIGHTS.astype(dtype)) as raster:
        raster.write_mask(HEIGHTS > 0)
    assert_array_equal(pooled("x.tif"), expected)


def test_a_palettes_nodata_is_clear():
    with save_raster(np.array([[1, 0], [1, 0]], "u1"), nodata=0) as raster:
        raster.write_colormap(1, {0: (9, 9, 9, 255), 1: (200, 0, 40, 255)})
    assert pooled("x.tif").tolist() == [[[200, 0, 40, 128]]]


@pytest.mark.parametrize("save", [in_hdf5, in_zarr])
@pytest.mark.parametrize(
    "attributes",
    [
        {"_FillValue": -9999},
        {"missing_value": -9999},
        {"missing_value": [-1, -9999]},
        {"_FillValue": -1, "missing_value": -9999},
        {"nodata": "-9999"},
        {"valid_range": [0, 100]},
        {"valid_min": 0, "_FillValue": -5},
    ],
)
def test_each_of_cfs_markers_is_left_out(save, attributes):
    ((mean, empty),) = pooled(source := save(HEIGHTS, **attributes))
    assert (mean, metadata_of(run(source, "y.h5")).nodata) == (20, empty)


@pytest.mark.parametrize("fill", [0, 10])
def test_a_plain_fill_value_is_no_marker(fill):
    x = np.array([[fill, 30]] * 2, "u1")
    zarr.create_array("x.zarr", data=x, fill_value=fill)
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=x, fillvalue=fill)
    assert pooled("x.zarr").item() == pooled("x.h5").item() == 15 + fill // 2


def test_a_marker_becomes_a_pngs_clear_colour():
    source = in_hdf5(np.where(HEIGHTS < 0, 255, HEIGHTS).astype("u1"), _FillValue=255)
    image = Image.open(run(source, "y.png")).convert("LA")
    assert np.asarray(image).tolist() == [[[20, 255], [255, 0]]]


@pytest.mark.parametrize("kind", ["netcdf", 2, 3])
@pytest.mark.parametrize("packing", [{}, {"dtype": "i2", "scale_factor": 0.5, "add_offset": 5.0}])
def test_an_xarray_dataset_is_pooled_as_xarray_coarsens_it(kind, packing):
    values = np.arange(48.0).reshape(2, 4, 6) * 6
    values[0, :2, :3] = np.nan
    coordinates = {
        "lat": np.float32(50 - 0.1 * np.arange(4)),
        "lon": ("lon", np.arange(6) + 0.5, {"units": "degrees_east"}),
    }
    attributes = {"units": "K", "actual_range": [0, 282]}
    array = xarray.DataArray(values, coordinates, ("time", "lat", "lon"), attrs=attributes)
    source = from_xarray(array, kind, _FillValue=-9999, **packing)
    with xarray.open_dataset(run(source, "y.h5"), engine="h5netcdf", phony_dims="sort") as out:
        expected = array.coarsen(lat=2, lon=2).mean()
        for name in ("lat", "lon"):
            assert_allclose(out[name], expected[name], rtol=1e-6)
        assert_allclose(out["output"], expected)
        assert (out.attrs["title"], out["output"].units, out.lon.units) == (
            "A trial",
            "K",
            "degrees_east",
        )
        assert "actual_range" not in out["output"].attrs


def test_names_of_axes_do_not_overrule_a_kernel_of_another_length():
    source = from_xarray(xarray.DataArray(np.ones((2, 4, 6)), dims=("time", "y", "x")), "netcdf")
    assert pooled(source, kernel="2,2,2").shape == (1, 2, 3)


def test_uneven_coordinates_are_said_to_be_lost(capsys):
    array = xarray.DataArray(np.ones((4, 4)), {"y": [0, 1, 5, 20]}, ("y", "x"))
    run(from_xarray(array, "netcdf"), "y.h5")
    assert "cannot hold its uneven coordinates of y" in capsys.readouterr().err


@pytest.mark.parametrize("point", ["Area", "Point"])
@pytest.mark.parametrize(
    "grid",
    [
        Affine(30, 0, 5e5, 0, -20, 4e6),
        Affine(30, 0, 5e5, 0, 20, 4e6),
        Affine(30, 0, 5e5, 0, -20, 4e6) @ Affine.rotation(25),
    ],
)
@pytest.mark.parametrize("between", ["x.tif", "between.zarr"])
def test_a_geotiff_covers_the_same_ground(grid, point, between):
    with save_raster(noise(2, 8, 12), transform=grid, crs="EPSG:32633") as raster:
        raster.update_tags(AREA_OR_POINT=point, sensor="<A & B>")
        raster.descriptions, raster.scales = ("red", "near infrared"), (0.5, 0.5)
    source = between if between == "x.tif" else run("x.tif", between, kernel="1")
    with rasterio.open(run(source, "y.tif", kernel="2,4")) as out:
        assert_allclose(out.transform, grid @ Affine.scale(4, 2), atol=1e-6)
        assert (out.crs.to_epsg(), out.tags()["sensor"]) == (32633, "<A & B>")
        assert (out.descriptions, out.scales) == (("red", "near infrared"), (0.5, 0.5))


def test_control_points_stay_on_their_ground():
    points = [GroundControlPoint(4, 8, 11.5, 47.25), GroundControlPoint(0, 2, 11.0, 47.5)]
    save_raster(noise(8, 12), gcps=points, crs="EPSG:4326").close()
    with rasterio.open(run("x.tif", "y.tif")) as out:
        assert [(p.row, p.col, p.x, p.y) for p in out.gcps[0]] == [
            (2, 4, 11.5, 47.25),
            (0, 1, 11, 47.5),
        ]


@pytest.mark.parametrize("depth", [2, 4])
def test_an_imagej_stack_keeps_its_voxel_size_and_origin(depth):
    size = {
        "axes": "ZYX",
        "spacing": 3.0,
        "unit": "um",
        "xorigin": 10.5,
        "Info": "Exposure: 5 \xb5s",
    }
    tifffile.imwrite(
        "x.tif", np.ones((depth, 8, 8), "u2"), imagej=True, resolution=(2, 2), metadata=size
    )
    with tifffile.TiffFile(run("x.tif", "y.tif", kernel="2,2,2")) as out:
        assert out.pages.first.resolution == (1, 1)
        fields = out.imagej_metadata
    assert [fields[n] for n in ("spacing", "unit", "xorigin", "Info")] == [6, "um", 5, size["Info"]]
    assert formats.load("y.tif").shape == (depth // 2, 4, 4)


def test_an_imagej_composite_keeps_its_channels():
    tables = [np.outer(colour, np.arange(256)).astype("u1") for colour in ((0, 0, 1), (1, 0, 1))]
    fields = {
        "axes": "ZCYX",
        "LUTs": tables,
        "Ranges": (5, 90, 0, 700),
        "Labels": ["DAPI", "Cy5"] * 4,
    }
    tifffile.imwrite("x.tif", noise(4, 2, 8, 8, dtype="u2"), imagej=True, metadata=fields)
    with tifffile.TiffFile(run("x.tif", "y.tif")) as out:
        found = out.imagej_metadata
    assert (found["Ranges"], found["Labels"], found["mode"]) == (
        (5, 90, 0, 700),
        ["DAPI", "Cy5"] * 2,
        "composite",
    )
    assert_array_equal(found["LUTs"], tables)
    channels = ome_of(run("x.tif", "y.ome.zarr"))["omero"]["channels"]
    assert [(c["label"], c["color"], c["window"]["end"]) for c in channels] == [
        ("DAPI", "0000FF", 90),
        ("Cy5", "FF00FF", 700),
    ]
    assert [(c["Name"], c["Color"]) for c in xml_of(run("x.tif", "y.ome.tif"), "Channel")] == [
        ("DAPI", "65535"),
        ("Cy5", "-16711681"),
    ]


def test_a_fiji_recalibration_wins_over_poolqs_note():
    fields = {"axes": "ZYX", "spacing": 3.0, "unit": "um"}
    tifffile.imwrite("x.tif", np.ones((4, 8, 8), "u2"), imagej=True, metadata=fields)
    text = tifffile.tiffcomment(run("x.tif", "y.tif"))
    tifffile.tiffcomment("y.tif", text.replace("spacing=6.0", "spacing=7.0"))
    assert metadata_of("y.tif").scales[0].scale == 7


@pytest.mark.parametrize("unit", sorted(UNITS))
def test_every_unit_of_ome_survives(unit):
    symbol = UNITS[unit][0]
    field, axes = ("PhysicalSizeZ", "ZYX") if unit in LENGTHS else ("TimeIncrement", "TYX")
    fields = {"axes": axes, field: 1.5, f"{field}Unit": symbol}
    tifffile.imwrite("x.ome.tif", np.ones((2, 2, 2), "u1"), metadata=fields)
    (pixels,) = xml_of(run("x.ome.tif", "y.ome.tif", kernel="1"), "Pixels")
    assert (float(pixels[field]), pixels[f"{field}Unit"]) == (1.5, symbol)
    (image,) = ome_of(run("x.ome.tif", "y.ome.zarr", kernel="1"))["multiscales"]
    size = image["datasets"][0]["coordinateTransformations"][0]["scale"][0]
    assert size * UNITS[image["axes"][0]["unit"]][1] == pytest.approx(1.5 * UNITS[unit][1], abs=0)


def test_the_units_are_those_of_omes_schema():
    assert {symbol for symbol, _ in TIMES.values()} >= {"\xb5s", "das", "min", "h", "d", "ys"}
    assert {symbol for symbol, _ in LENGTHS.values()} >= {
        "pm",
        "\xc5",
        "thou",
        "li",
        "ua",
        "ly",
        "pt",
    }


def test_a_planes_position_is_read_and_moves_with_the_pooling():
    planes = {
        "PositionX": [2] * 4,
        "PositionXUnit": ["mm"] * 4,
        "PositionZ": [10, 13, 16, 19],
        "PositionZUnit": ["\xb5m"] * 4,
    }
    fields = {
        "axes": "ZYX",
        "Name": "Well <A1>",
        "PhysicalSizeX": 0.5,
        "PhysicalSizeY": 0.5,
        "Plane": planes,
    }
    tifffile.imwrite(
        "x.ome.tif", np.ones((4, 8, 8), "u2"), photometric="minisblack", metadata=fields
    )
    (image,) = ome_of(run("x.ome.tif", "y.ome.zarr"))["multiscales"]
    scale, shift = image["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], image["name"]) == ([6, 1, 1], "Well <A1>")
    assert shift["translation"] == pytest.approx([11.5, 0.25, 2000.25])
    assert [float(p["PositionZ"]) for p in xml_of(run("x.ome.tif", "y.ome.tif"), "Plane")] == [
        11.5,
        17.5,
    ]


def test_a_scans_corner_stays_where_it_was():
    tags = [(286, 5, 1, (3, 2), True), (287, 5, 1, (1, 4), True)]
    tifffile.imwrite(
        "x.tif",
        noise(8, 8),
        resolution=(300, 300),
        extratags=tags,
        description="Page 7",
        metadata=None,
    )
    with Image.open(run("x.tif", "y.tif")) as out:
        assert [float(out.tag_v2[tag]) for tag in (286, 287)] == [1.5, 0.25]
    assert tifffile.tiffcomment("y.tif") == "Page 7"


def test_an_axis_of_one_keeps_its_scale():
    source = ome_image(np.ones((1, 64, 64), "u1"), "zyx", [3.0, 1.0, 1.0])
    last = ome_of(run(source, "y.ome.zarr", "--levels=4", kernel="2,2,2"))["multiscales"][0][
        "datasets"
    ][-1]
    assert [list(each.values())[1] for each in last["coordinateTransformations"]] == [
        [3, 16, 16],
        [0, 7.5, 7.5],
    ]


@pytest.mark.parametrize("flags", [(), ("--levels=2",)])
def test_channel_names_and_colours_survive(flags):
    window = {"min": 0, "max": 255, "start": 5, "end": 90}
    omero = {"channels": [{"label": "DAPI", "color": "0000FF", "window": window}]}
    source = ome_image(np.ones((1, 16, 16), "u1"), "cyx", [1.0, 0.5, 0.5], omero=omero)
    assert ome_of(run(source, "y.ome.zarr", *flags))["omero"] == omero
    assert zarr.open_group("y.ome.zarr").attrs["lab"] == {"room": 4}


def test_what_pooling_makes_false_is_corrected_or_dropped():
    stated = {
        "element_size_um": [2.0, 0.5, 0.5],
        "flag_values": [1, 2],
        "valid_max": 255,
        "note": "kept",
    }
    source = in_hdf5(noise(4, 4, 4), **stated)
    for mode, names in (
        ("max", stated),
        ("average", {*stated} - {"flag_values"}),
        ("sum", {"element_size_um", "note"}),
    ):
        with h5py.File(run(source, "y.h5", mode=mode, kernel="1,2,4")) as out:
            assert {*stated} & {*out["output"].attrs} == {*names}
            assert out["output"].attrs["element_size_um"].tolist() == [2, 1, 2]


def test_attributes_too_large_for_a_request_are_said_to_be_lost(capsys):
    out = run(in_zarr(noise(4, 4), log="x" * 2**20), "y.zarr")
    assert "log" not in zarr.open_array(out).attrs
    assert "attributes of over 512 KiB" in capsys.readouterr().err


@pytest.mark.parametrize("pixel", [(), (3,)])
@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"metadata": None}])
def test_a_stack_saved_page_by_page_is_one_volume(pixel, options):
    for z in range(4):
        tifffile.imwrite("x.tif", np.full((8, 8, *pixel), 10 * z, "u1"), append=True, **options)
    assert pooled("x.tif", kernel="2,2,2").reshape(2, -1).tolist() == [
        [n] * 16 * max((1, *pixel)) for n in (5, 25)
    ]
    assert pooled("x.tif", kernel="2,2").shape == (4, 4, 4, *pixel)


def test_a_key_still_picks_one_appended_page():
    for z in range(3):
        tifffile.imwrite("x.tif", np.full((2, 2), z, "u1"), append=True)
    assert pooled("x.tif", "--key=2").tolist() == [[2]]


def test_a_thumbnail_and_overviews_are_not_taken_for_images():
    with tifffile.TiffWriter("x.tif") as tiff:
        tiff.write(noise(3, 5, 3), subfiletype=1, metadata=None)
        tiff.write(np.full((8, 8), 7, "u2"), metadata=None)
    with save_raster(np.full((64, 64), 7, "u1"), "tiled.tif", tiled=True) as raster:
        raster.build_overviews([2, 4])
    assert (pooled("x.tif").shape, pooled("tiled.tif").shape) == ((4, 4), (32, 32))


@pytest.mark.parametrize(
    "options",
    [
        hdf5plugin.Blosc(),
        hdf5plugin.Blosc2(),
        hdf5plugin.Zstd(),
        hdf5plugin.LZ4(),
        hdf5plugin.Bitshuffle(),
        {"compression": "lzf", "shuffle": True, "fletcher32": True},
    ],
)
def test_hdf5_opens_with_the_usual_filters(options):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=np.full((64, 64), 7, "u2"), **options)
    # In a process of its own, which has not imported the plugins.
    done = cli("run", "--direct", "x.h5", "-o", "y.npy", "--mode=max", "--kernel=64")
    assert (done.stderr, np.load("y.npy").tolist()) == ("", [[7]])


def test_an_unknown_filter_is_named():
    with h5py.File("x.h5", "w") as file:
        file.create_dataset(
            "x", (4, 4), "u1", compression=32999, allow_unknown_filter=True
        ).id.write_direct_chunk((0, 0), bytes(9))
    with pytest.raises(errors.Unsupported, match="filter 32999"):
        formats.load("x.h5")


@pytest.mark.parametrize("size", [512, 8192, 2**20])
@pytest.mark.parametrize("chunks", [None, (2, 2)])
def test_hdf5_opens_behind_a_user_block_of_any_size(size, chunks):
    with h5py.File("x.h5", "w", userblock_size=size) as file:
        file.create_dataset("x", data=noise(4, 6), chunks=chunks)
    assert_array_equal(formats.load("x.h5"), noise(4, 6))


@pytest.mark.parametrize("compression", ["lerc", "lerc_zstd"])
def test_lercs_mask_is_read_as_nan(compression):
    save_raster(
        np.where(HEIGHTS < 0, np.nan, HEIGHTS).astype("f4"), nodata=np.nan, compress=compression
    ).close()
    assert_array_equal(pooled("x.tif"), [[20, np.nan]])


def test_the_tiles_that_a_sparse_raster_leaves_out_are_missing():
    least = float(np.finfo("f4").min)
    options = {
        "tiled": True,
        "blockxsize": 16,
        "blockysize": 16,
        "sparse_ok": True,
        "nodata": least,
    }
    with rasterio.open("x.tif", "w", "GTiff", 32, 16, 1, dtype="float32", **options) as raster:
        raster.write(np.full((1, 16, 16), 5, "f4"), window=((0, 16), (0, 16)))
    assert pooled("x.tif", kernel="16,32").item() == 5


def test_a_named_band_of_classes_keeps_its_palette_and_its_tags():
    with save_raster(np.array([[1, 3]] * 2, "u1"), photometric="palette", nodata=9) as raster:
        raster.write_colormap(1, {1: (200, 0, 0), 2: (0, 200, 0), 3: (0, 0, 200)})
        raster.set_band_description(1, "cover")
        raster.update_tags(1, year="2020")
    assert pooled("x.tif").tolist() == [[[100, 0, 100, 255]]]
    with rasterio.open(run("x.tif", "y.tif", mode="mode")) as out:
        assert (out.descriptions, out.tags(1), out.colormap(1)[3][:3]) == (
            ("cover",),
            {"year": "2020"},
            (0, 0, 200),
        )


def test_a_maps_pyramid_is_valid_and_finds_its_way_back():
    grid = Affine(30, 0, 5e5, 0, -20, 4e6)
    save_raster(noise(16, 16), transform=grid, crs="EPSG:32633").close()
    ome_zarr_models.open_ome_zarr(zarr.open_group(run("x.tif", "y.ome.zarr", "--levels=2")))
    with rasterio.open(run("y.ome.zarr", "z.tif", "--key=1")) as out:
        assert_allclose(out.transform, grid @ Affine.scale(4))


@pytest.mark.parametrize("layout", ["ZYXC", "ZCYX", "CZYX"])
def test_an_element_size_follows_the_layout(layout):
    out = run(
        in_hdf5(noise(6, 6, 6, 6), element_size_um=[3, 2, 1]), "y.ome.zarr", f"--layout={layout}"
    )
    assert [own.scale for own in metadata_of(out).scales] == [1, 6, 4, 2]


def test_an_element_size_may_stand_on_the_files_root():
    with h5py.File(in_hdf5(noise(6, 6, 6)), "r+") as file:
        file.attrs["element_size_um"] = [2, 0.5, 0.5]
    out = run("x.h5", "y.ome.zarr", kernel="auto")
    assert [own.scale for own in metadata_of(out).scales] == [2, 1, 1]


@pytest.mark.parametrize(
    ("axes", "shape"), [("tyx", (6, 3, 3)), ("cyx", (6, 3, 3)), ("zyxc", (3, 3, 3, 6))]
)
def test_ilastiks_tags_name_the_axes(axes, shape):
    tags = json.dumps({"axes": [{"key": letter} for letter in axes]})
    x = in_hdf5(noise(*[6] * len(axes)), axistags=tags)
    assert np.load(run(x, "y.npy", kernel="auto")).shape == shape


def test_a_calibrated_stack_may_be_pooled_to_one_column():
    fields = {"axes": "ZCYX", "unit": "um"}
    tifffile.imwrite("x.tif", x := noise(2, 3, 8, 2, dtype="u2"), imagej=True, metadata=fields)
    out = run("x.tif", "y.tif", mode="max", kernel="1,1,2")
    assert_array_equal(tifffile.imread(out), x.max(3, keepdims=True))


def test_planes_that_descend_still_do_and_channels_keep_their_dyes():
    planes = {"PositionZ": [10, 8, 6, 4], "PositionZUnit": ["\xb5m"] * 4}
    fields = {"axes": "ZYX", "PhysicalSizeZ": 2, "Plane": planes, "Channel": {"Fluor": "Cy5"}}
    tifffile.imwrite("x.ome.tif", noise(4, 8, 8), photometric="minisblack", metadata=fields)
    assert [float(p["PositionZ"]) for p in xml_of(run("x.ome.tif", "y.ome.tif"), "Plane")] == [9, 5]
    assert xml_of("y.ome.tif", "Channel")[0]["Fluor"] == "Cy5"


def test_slices_give_their_volume_its_depth_and_its_channels():
    for (c, name), z in itertools.product(enumerate(["DAPI", "GFP"]), range(4)):
        plane = {"PositionZ": [10 + 3 * z], "PositionZUnit": ["\xb5m"]}
        fields = {"PhysicalSizeZ": 3, "Plane": plane, "Channel": {"Name": name}}
        tifffile.imwrite(f"c{c}_z{z}.ome.tif", noise(8, 8), metadata=fields)
    found = metadata_of(run("c{c}_z{z}.ome.tif", "y.ome.zarr", "--as-volume"))
    assert (found.scales[1].scale, found.scales[1].offset) == (6, 11.5)
    assert [each.name for each in found.channels] == ["DAPI", "GFP"]
    out = run("c0_z1.ome.tif", "y.ome.tif")
    assert (xml_of(out, "Pixels")[0]["PhysicalSizeZ"], xml_of(out, "Plane")[0]["PositionZ"]) == (
        "3.0",
        "13.0",
    )


def test_slices_with_different_markers_are_refused():
    for z, marker in enumerate([-9999, -1]):
        save_raster(HEIGHTS, f"z{z}.tif", nodata=marker).close()
    done = cli(
        "run", "--direct", "z*.tif", "--as-volume", "-o", "y.npy", "--mode=max", "--kernel=2"
    )
    assert (done.returncode, "z1.tif has another marker" in done.stdout + done.stderr) == (1, True)


def test_each_page_has_its_own_palette():
    first, second = (Image.new("RGB", (2, 2), name).quantize(2) for name in ("red", "blue"))
    first.save("x.tif", save_all=True, append_images=[second])
    assert pooled("x.tif", kernel="2,2").reshape(2, 3).tolist() == [[255, 0, 0], [0, 0, 255]]


def test_a_palette_with_alpha_gives_its_colours():
    Image.new("RGB", (2, 2), "red").quantize(2).convert("PA").save("x.tif")
    assert pooled("x.tif").tolist() == [[[255, 0, 0, 255]]]


def test_slices_of_depth_one_that_were_appended_are_one_volume():
    for z in range(2):
        tifffile.imwrite("x.tif", np.full((1, 2, 2), 10 * z, "u1"), append=True)
    assert pooled("x.tif", kernel="2,2,2").item() == 5


@pytest.mark.parametrize("kind", ["netcdf", 2])
def test_dates_bands_and_the_projection_survive(kind):
    dates = ("time", [3], {"units": "days since 2020-01-01", "calendar": "noleap"})
    coordinates = {
        "time": dates,
        "band": ["red", "nir"],
        "x": [0.0, 2],
        "crs": ((), 0, {"crs_wkt": "WKT"}),
    }
    array = xarray.DataArray(
        np.ones((1, 2, 2, 2)),
        coordinates,
        ("time", "band", "y", "x"),
        attrs={"grid_mapping": "crs"},
    )
    source = from_xarray(array, kind)
    with xarray.open_dataset(run(source, "y.h5"), engine="h5netcdf", decode_times=False) as out:
        assert (out.time.item(), out.time.attrs, "band" in out.coords) == (3, dates[2], False)
        assert out["output"].crs_wkt == "WKT"
    found = metadata_of(run(source, "y.ome.zarr", "--levels=1"))
    assert [each.name for each in found.channels] == ["red", "nir"]


def test_odd_names_of_attributes_do_no_harm():
    with h5py.File(in_hdf5(noise(4, 4)), "r+") as file:
        file.attrs["ome"], file["x"].attrs[b"\xb5m"] = "mine", 1
    assert "multiscales" in ome_of(run("x.h5", "y.ome.zarr"))
