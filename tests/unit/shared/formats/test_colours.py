"""What a sample means: an image that comes out looks, to Pillow, like the one that went in."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, ImageOps
from PIL.PngImagePlugin import PngInfo

from poolq_shared import formats
from poolq_shared.arrays.boxes import cut, slices, whole
from tests.files import metadata_of, noise, pooled, run

pytestmark = pytest.mark.usefixtures("here")

GREEN = np.outer([0, 1, 0], np.arange(256) * 257).astype("u2")
RGB, RGBA, GREY = noise(6, 8, 3), noise(6, 8, 4) | np.uint8(1), noise(6, 8)


def seen(path):
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert("RGBA")).astype(int)


def with_pillow(mode, **options):
    return lambda path: Image.fromarray(RGB).convert(mode).save(path, **options)


def with_tifffile(array, **options):
    return lambda path: tifffile.imwrite(path, array, **options)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ome.tif"])
@pytest.mark.parametrize(
    "save",
    [
        with_tifffile(GREY, photometric="miniswhite"),
        with_tifffile(GREY, photometric="miniswhite", imagej=True),
        with_tifffile(GREY > 99),
        with_tifffile(GREY > 99, metadata=None),
        with_tifffile(GREY >> 4, bitspersample=4, photometric="minisblack"),
        with_tifffile(GREY, colormap=GREEN, imagej=True),
        with_tifffile(GREY, colormap=GREEN),
        with_tifffile(GREY, colormap=noise(3, 256).astype("u2") * 257),
        with_tifffile(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        with_tifffile(RGBA.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        with_tifffile(RGBA, photometric="rgb", extrasamples=["unassalpha"]),
        with_tifffile(RGBA // np.uint8([2, 2, 2, 1]) | np.uint8([0, 0, 0, 128]), extrasamples=[1]),
        with_tifffile(RGBA, photometric="separated"),
        with_tifffile(np.full((16, 16, 3), (200, 90, 30), "u1"), compression="jpeg"),
        *(with_pillow(mode) for mode in ("CMYK", "LAB", "LA", "P")),
        with_pillow("YCbCr", compression="tiff_lzw"),
        with_pillow("1", compression="group4"),
        *(with_tifffile(RGB, extratags=[(274, "H", 1, n, True)]) for n in range(2, 9)),
    ],
)
def test_a_tiff_looks_the_same_afterwards(save, suffix):
    save("x.tif")
    with tifffile.TiffFile("x.tif") as tiff:
        page = tiff.pages.first
        # Pillow turns a TIFF upright on loading it, and misreads its size in some versions.
        turn = page.tags.valueof(274, 1)
    if turn == 1:
        expected = seen("x.tif")
    else:
        (exif := Image.Exif())[274] = int(turn)
        Image.fromarray(RGB).save("turned.png", exif=exif)
        expected = seen("turned.png")
    assert_allclose(seen(run("x.tif", f"y{suffix}", mode="max", kernel="1")), expected, atol=2)


@pytest.mark.parametrize("name", ["x.tif", "x.png", "x.jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_any_box_of_a_turned_picture_is_upright(name, orientation):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(RGB).save(name, exif=exif, dpi=(100, 200))
    stored = np.asarray(Image.open(name)) if name == "x.jpg" else RGB
    Image.fromarray(stored).save("turned.png", exif=exif)
    with formats.open_path(name) as source:
        for box in cut(whole(source.shape), (4, 5, 2)):
            assert_array_equal(source.read(box), seen("turned.png")[slices(box)])
        sizes = [own.scale for own in source.metadata.scales[:2]]
    assert sizes == pytest.approx([1 / 200, 1 / 100][:: 1 if orientation < 5 else -1], rel=1e-3)


def test_a_scan_where_zero_is_white_stays_light():
    tifffile.imwrite("x.tif", np.full((4, 4), 10, "u1"), photometric="miniswhite")
    assert np.asarray(Image.open(run("x.tif", "y.png"))).tolist() == [[245, 245]] * 2


def test_a_mask_that_tifffile_saved_keeps_what_is_true():
    tifffile.imwrite("x.tif", np.array([[True, False, False, False]] * 2))
    assert pooled("x.tif", mode="max").tolist() == [[True, False]]


def test_planar_rgb_stays_a_colour_picture():
    planes = np.stack([np.full((4, 4), value, "u1") for value in (200, 100, 50)])
    tifffile.imwrite("x.tif", planes, photometric="rgb", planarconfig="separate")
    for out in ("y.tif", "y.png", "y.jpg"):
        assert_allclose(seen(run("x.tif", out))[0, 0], (200, 100, 50, 255), atol=2)
    omero = zarr.open_group(run("x.tif", "y.ome.zarr")).attrs["ome"]["omero"]
    assert [each["color"] for each in omero["channels"]] == ["FF0000", "00FF00", "0000FF"]


@pytest.mark.parametrize("count", [3, 4])
def test_bands_do_not_become_colours_or_alpha(count):
    x = noise(4, 4, count)
    tifffile.imwrite("x.tif", x, photometric="minisblack", planarconfig="contig")
    with tifffile.TiffFile(run("x.tif", "y.tif", mode="min")) as tiff:
        assert (tiff.pages.first.photometric, set(tiff.pages.first.extrasamples)) == (1, {0})
        assert_array_equal(tiff.asarray(), x.reshape(2, 2, 2, 2, count).min((1, 3)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("shape", "dtype"), [((4, 2, 2), "u2"), ((2, 2, 4), "f4")])
def test_an_axis_of_four_that_tifffile_took_for_rgba_is_not_weighted(shape, dtype):
    tifffile.imwrite("x.tif", x := (np.arange(16) * 4).reshape(shape).astype(dtype))
    assert_array_equal(pooled("x.tif").ravel(), x.mean((1, 2) if dtype == "u2" else (0, 1)))


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {}])
def test_a_display_table_does_not_turn_intensities_into_colours(options):
    tifffile.imwrite("x.tif", np.array([[50, 150]] * 2, "u1"), colormap=GREEN, **options)
    assert pooled("x.tif").tolist() == [[100]]
    for out in ("y.png", "y.tif", "y.jpg"):
        assert_allclose(seen(run("x.tif", out))[0, 0], (0, 100, 0, 255), atol=2)


LOGO = np.array([[[255, 255, 255, 255], [0, 0, 0, 0]]] * 2, "u1")


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.png", Image.fromarray(LOGO).save),
        ("x.png", Image.fromarray(LOGO).convert("LA").save),
        ("x.png", Image.fromarray(LOGO).quantize(2).save),
        ("x.png", lambda name: Image.fromarray(LOGO[..., :3]).save(name, transparency=(0, 0, 0))),
        ("x.tif", with_tifffile(LOGO)),
        ("x.tif", with_tifffile(LOGO, extrasamples=["assocalpha"])),
    ],
)
def test_transparent_pixels_lend_no_colour(name, save):
    save(name)
    for out in ("y.png", "y.tif"):
        assert seen(run(name, out)).tolist() == [[[255, 255, 255, 128]]]


def test_a_colour_counts_by_its_opacity_unless_the_flag_says_otherwise():
    pixels = np.array([[[200, 0, 0, 255], [0, 0, 100, 85]]] * 2, "u1")
    Image.fromarray(pixels).save("x.png")
    assert pooled("x.png").tolist() == [[[150, 0, 25, 170]]]
    assert pooled("x.png", "--no-alpha-channel").tolist() == [[[100, 0, 50, 170]]]
    with open("wide.png", "wb") as file:
        file.write(imagecodecs.png_encode(pixels * np.uint16(257)))
    assert (pooled("wide.png") // 257).tolist() == [[[150, 0, 25, 170]]]


def test_every_level_of_a_pyramid_heeds_alpha():
    Image.fromarray(np.tile(LOGO, (32, 32, 1))).save("x.png")
    group = zarr.open_group(run("x.png", "y.ome.zarr", "--levels=4", "--chunks=1,8,8"))
    for level in "1234":
        assert np.unique(group[level][...].reshape(4, -1), axis=1).T.tolist() == [[255] * 3 + [128]]


@pytest.mark.parametrize("source", ["x.png", "x.jpg", "x.tif"])
@pytest.mark.parametrize("out", ["y.png", "y.jpg", "y.tif"])
def test_a_colour_profile_and_dots_per_inch_carry_over(source, out):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(RGB).save(source, icc_profile=profile, dpi=(300, 600))
    info = Image.open(run(source, out)).info
    assert info["icc_profile"] == profile
    assert list(map(float, info["dpi"])) == pytest.approx([150, 300], rel=1e-3)


def test_a_png_keeps_its_gamma_and_its_texts():
    info = PngInfo()
    info.add(b"gAMA", (100_000).to_bytes(4))
    info.add_text("Author", "Zo\xeb \u6797")
    info.add_text("transparency", "no chunk")
    Image.fromarray(GREY).save("x.png", pnginfo=info)
    assert Image.open(run("x.png", "y.png")).info == {"gamma": 1.0, "Author": "Zo\xeb \u6797"}
    assert metadata_of("y.png").gamma == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"colormap": GREEN, "imagej": True}, GREY[..., None] * np.uint8([0, 1, 0])),
        ({"photometric": "miniswhite", "extratags": [(274, "H", 1, 6, True)]}, GREY),
    ],
)
def test_a_released_request_gets_the_numbers_that_it_was_planned_for(options, expected):
    tifffile.imwrite("x.tif", GREY, **options)
    with formats.open_path("x.tif", is_literal=True) as source:
        assert_array_equal(source.read(whole(source.shape)), expected)
