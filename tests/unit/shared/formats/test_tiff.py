"""TIFF: regions, axes, voxel sizes and palettes."""

import logging
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from poolq_shared import errors, formats
from poolq_shared.arrays.boxes import cut, slices, whole
from poolq_shared.formats.metadata import AxisScale, Metadata
from poolq_shared.storage.files import version_of
from tests.files import metadata_of, noise


@pytest.mark.parametrize(
    ("array", "options", "chunks"),
    [
        (noise(40, 50, 3), {"tile": (16, 32), "compression": "jpeg"}, (16, 32, 3)),
        (noise(40, 50, 3), {"rowsperstrip": 16, "compression": "packbits"}, (16, 50, 3)),
        (
            noise(2, 3, 40, 50),
            {"photometric": "rgb", "planarconfig": "separate", "tile": (16, 16)},
            (1, 1, 16, 16),
        ),
        (noise(2, 1, 5, 40, 50, 1), {"compression": "zlib"}, (1, 1, 1, 40, 50, 1)),
        (noise(40, 50) / 7, {"compression": "zlib", "predictor": True}, (40, 50)),
        (noise(2, 40, 50) > 99, {"rowsperstrip": 9}, (1, 9, 50)),
    ],
)
def test_a_region_equals_that_part_of_the_whole(tmp_path, array, options, chunks):
    tifffile.imwrite(tmp_path / "x.tif", array, **options)
    expected = tifffile.imread(tmp_path / "x.tif")
    with formats.open_path(tmp_path / "x.tif") as source:
        assert source.chunks == chunks
        for box in cut(whole(array.shape), [size // 2 + 1 for size in array.shape]):
            assert_array_equal(source.read(box), expected[slices(box)], strict=True)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_stack_that_pillow_saved_is_read(tmp_path, compression):
    stack = noise(3, 20, 30)
    first, *rest = map(Image.fromarray, stack)
    first.save(tmp_path / "x.tif", save_all=True, append_images=rest, compression=compression)
    with formats.open_path(tmp_path / "x.tif") as source:
        assert source.metadata.layout is None
        assert_array_equal(source.read(((1, 3), (2, 9), (4, 30))), stack[1:, 2:9, 4:])


def test_a_region_decodes_no_tile_outside_it(tmp_path):
    array, path = noise(32, 32), tmp_path / "x.tif"
    tifffile.imwrite(path, array, tile=(16, 16), compression="zlib")
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    with formats.open_path(path) as source:
        assert_array_equal(source.read(((0, 32), (0, 16))), array[:, :16])
        with pytest.raises(errors.NetworkNotRead, match=r"x\.tif"):
            source.read(whole(array.shape))


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif"])
@pytest.mark.parametrize(
    ("layout", "shape", "read_as"),
    [
        ("DHW", (3, 8, 3), "ZYX"),
        ("CHW", (3, 8, 9), "CYX"),
        ("HWC", (8, 9, 3), "YXC"),
        ("HWC", (8, 9, 5), "YXC"),
        ("THWC", (2, 8, 9, 4), "TYXC"),
        ("NCHW", (2, 3, 8, 9), "NCYX"),
        ("HWD", (8, 9, 3), "YXZ"),
        ("WC", (8, 9), "XC"),
        ("?HW", (3, 8, 3), None),
    ],
)
def test_a_written_tiff_names_its_axes(tmp_path, suffix, layout, shape, read_as):
    array, path = noise(*shape), tmp_path / f"y{suffix}"
    if suffix == ".ome.tif" and layout in ("NCHW", "HWD", "WC", "?HW"):
        with pytest.raises(errors.Unsupported, match=r"plain \.tif"):
            formats.check_output(path, shape, [array.dtype], Metadata(layout))
        return
    formats.check_output(path, shape, [array.dtype], Metadata(layout))
    formats.write_as(path, path, [array], Metadata(layout))
    assert_array_equal(formats.load(path), array, strict=True)
    assert metadata_of(path).layout == read_as


def test_voxel_sizes_pass_from_imagej_to_ome(tmp_path):
    array, metadata = noise(5, 8, 9), {"axes": "ZYX", "spacing": 2.5, "unit": "um"}
    tifffile.imwrite(tmp_path / "x.tif", array, imagej=True, resolution=(4, 2), metadata=metadata)
    sizes = {"z": 2.5, "y": 0.5, "x": 0.25}
    expected = Metadata(
        "ZYX", tuple(AxisScale(n, "space", "micrometer", s) for n, s in sizes.items())
    )
    assert metadata_of(tmp_path / "x.tif") == expected
    formats.write_as(tmp_path / "draft", Path("y.ome.tif"), [array], expected)
    assert metadata_of(tmp_path / "draft") == expected


def test_a_palette_gives_colours_or_labels_and_is_written_back(tmp_path):
    labels, colours, path = noise(8, 9), noise(256, 3), tmp_path / "x.tif"
    image = Image.fromarray(labels)
    image.putpalette(colours.tobytes())
    image.save(path)
    assert_array_equal(formats.load(path), colours[labels], strict=True)
    assert metadata_of(path).layout == "YXC"
    with formats.open_path(path, labels=True) as source:
        assert_array_equal(source.read(whole(source.shape)), labels, strict=True)
    formats.write_as(tmp_path / "y", path, [labels], source.metadata)
    assert_array_equal(np.asarray(Image.open(tmp_path / "y").convert("RGB")), colours[labels])


def test_a_palette_of_16_bit_colours_is_not_narrowed(tmp_path):
    colormap = np.arange(768, dtype="u2").reshape(3, 256) * 77
    tifffile.imwrite(tmp_path / "x.tif", noise(8, 9), colormap=colormap)
    assert_array_equal(formats.load(tmp_path / "x.tif"), colormap.T[noise(8, 9)], strict=True)


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"tile": (16, 16)}])
def test_a_header_that_claims_terabytes_is_refused(tmp_path, options):
    tifffile.imwrite(tmp_path / "x.tif", noise(16, 16), metadata=None, **options)
    with tifffile.TiffFile(tmp_path / "x.tif", mode="r+b") as tiff:
        for name in {"ImageWidth", "ImageLength", "RowsPerStrip"}:
            if name in tiff.pages[0].tags:
                tiff.pages[0].tags[name].overwrite(2**21)
    with pytest.raises(errors.NetworkNotRead, match="damaged"):
        formats.open_path(tmp_path / "x.tif").__enter__()


def test_pages_in_another_file_are_not_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("other.tif", noise(8, 9))
    description = (
        '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
        'UUID="a"><Image><Pixels DimensionOrder="XYZCT" Type="uint8" SizeX="9" SizeY="8" '
        'SizeZ="2" SizeC="1" SizeT="1"><TiffData PlaneCount="1"/><TiffData FirstZ="1" '
        'PlaneCount="1"><UUID FileName="other.tif">b</UUID></TiffData></Pixels></Image></OME>'
    )
    tifffile.imwrite("x.tif", noise(8, 9) // 2, description=description, metadata=None)
    assert tifffile.imread("x.tif").shape == (2, 8, 9)
    assert_array_equal(formats.load(tmp_path / "x.tif"), noise(8, 9) // 2)


@pytest.mark.parametrize("kind", [{"metadata": None}, {}, {"imagej": True}, {"ome": True}])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_stack_cut_anywhere_is_refused_or_whole_with_logging_off(
    tmp_path, monkeypatch, kind, compression
):
    monkeypatch.setattr(logging.getLogger("tifffile"), "disabled", True)
    array, path = noise(10, 16, 16), tmp_path / "x.tif"
    tifffile.imwrite(path, array, compression=compression, photometric="minisblack", **kind)
    data = path.read_bytes()
    with tifffile.TiffFile(path) as tiff:
        cuts = [page.offset for page in tiff.pages]
    for length in [*cuts, *range(8, len(data), 97)]:
        path.write_bytes(data[:length])
        with suppress(errors.NetworkNotRead):
            assert_array_equal(formats.load(path), array, strict=True)
    path.write_bytes(data[: cuts[6]])
    with pytest.raises(errors.NetworkNotRead, match="truncated"):
        formats.load(path)


@pytest.mark.parametrize(
    "description", ['{"shape": [10, 16, 16]}', "ImageJ=1.54f\nimages=10\nslices=10\n"]
)
def test_a_stack_whose_writer_stopped_early_is_refused(tmp_path, monkeypatch, description):
    monkeypatch.setattr(logging.getLogger("tifffile"), "disabled", True)
    options = {"description": description, "metadata": None, "compression": "zlib"}
    tifffile.imwrite(tmp_path / "x.tif", noise(6, 16, 16), **options)
    with pytest.raises(errors.NetworkNotRead, match="truncated"):
        formats.load(tmp_path / "x.tif")


def test_a_tag_of_an_unknown_type_is_no_damage(tmp_path):
    tifffile.imwrite(path := tmp_path / "x.tif", noise(8, 9), extratags=[(65000, "H", 1, 7)])
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages[0].tags[65000].offset
    with path.open("r+b") as file:
        file.seek(offset + 2)
        file.write(b"\x63\0")
    assert_array_equal(formats.load(path), noise(8, 9))


@pytest.mark.parametrize(
    ("options", "parses"),
    [
        ({}, 1),
        ({"byteorder": ">", "resolution": (4, 4)}, 1),
        ({"compression": "zlib"}, 3),
        ({"extratags": [(274, "H", 1, 3, False)]}, 3),  # Upside down.
    ],
)
def test_a_slice_that_is_opened_often_reads_as_it_does_once(tmp_path, options, parses):
    path, box = tmp_path / "z0.tif", ((3, 20), (5, 30))
    for shape in ((40, 50), (50, 41)):
        tifffile.imwrite(path, noise(*shape).astype(np.uint16), **options)
        with formats.open_path(path) as source:
            expected, metadata = source.read(box), source.metadata
        with mock.patch.object(tifffile, "TiffFile", wraps=tifffile.TiffFile) as parse:
            for _ in range(3):
                with formats.open_path(path, version=version_of(path), often=True) as source:
                    assert_array_equal(source.read(box), expected, strict=True)
                    assert (source.shape, source.metadata) == (shape, metadata)
        assert parse.call_count == parses
