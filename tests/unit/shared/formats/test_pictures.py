"""PNG and JPEG keep their depth, palette, transparency and orientation."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image

from poolq_shared import errors, formats
from poolq_shared.arrays.boxes import whole
from poolq_shared.formats.metadata import Metadata

DEEP = np.random.default_rng(0).integers(0, 2**16, (20, 30, 4), np.uint16)
SHALLOW = DEEP.astype(np.uint8)


def save_png(path, width, depth, colour_type, rows, height=None, **chunks):
    """Writes a PNG from its specification, so that no library's habits are assumed."""
    header = struct.pack(">IIBBxxx", width, height or len(rows), depth, colour_type)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    data = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **chunks, "IDAT": pixels, "IEND": b""}.items():
        named = name.encode() + body
        data += struct.pack(">I", len(body)) + named + struct.pack(">I", zlib.crc32(named))
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    "array",
    [DEEP[..., 0] > 2**15]
    + [each[..., part] for each in (SHALLOW, DEEP) for part in (0, slice(2), slice(3), slice(4))],
)
def test_a_png_reads_back_unchanged(tmp_path, array):
    path, metadata = tmp_path / "y.png", Metadata("HWC"[: array.ndim])
    formats.check_output(path, array.shape, [array.dtype], metadata)
    formats.write_as(path, path, [array], metadata)
    with formats.open_path(path) as source:
        assert (source.dtype, source.metadata.layout, source.chunks) == (
            array.dtype,
            metadata.layout,
            array.shape,
        )
        assert_array_equal(source.read(whole(source.shape)), array, strict=True)


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "clear", "expected"),
    [
        (1, 0, b"\x80", b"\0\1", [[255, 0], [0, 255]]),
        (4, 0, b"\x12", b"\0\2", [[17, 255], [34, 0]]),
        (8, 0, b"\5\6", b"\0\5", [[5, 0], [6, 255]]),
        (16, 0, b"\1\0\1\1", b"\1\1", [[256, 65535], [257, 0]]),
        (8, 2, b"\1\2\3\1\2\4", b"\0\1\0\2\0\3", [[1, 2, 3, 0], [1, 2, 4, 255]]),
        (16, 2, b"\1\0" * 5 + b"\1\2", b"\1\0" * 3, [[256, 256, 256, 0], [256, 256, 258, 65535]]),
    ],
)
def test_a_transparent_colour_becomes_alpha(tmp_path, depth, colour_type, row, clear, expected):
    path = save_png(tmp_path / "x.png", 2, depth, colour_type, [row], tRNS=clear)
    with formats.open_path(path) as source:
        array = source.read(whole(source.shape))
    assert (array.tolist(), array.dtype) == ([expected], source.dtype)


@pytest.mark.parametrize("alphas", [b"", b"\xff\0", b"\x80\x40"])
def test_a_palette_gives_colours_or_labels_and_is_written_back(tmp_path, alphas):
    chunks = {"PLTE": bytes(range(9))} | ({"tRNS": alphas} if alphas else {})
    path = save_png(tmp_path / "x.png", 3, 8, 3, [b"\2\0\1"], **chunks)
    colours = np.asarray(Image.open(path).convert("RGBA" if alphas else "RGB"))
    assert_array_equal(formats.load(path), colours, strict=True)
    with formats.open_path(path, labels=True) as source:
        labels = source.read(whole(source.shape))
    assert labels.tolist() == [[2, 0, 1]]
    formats.write_as(tmp_path / "y", path, [labels], source.metadata)
    assert_array_equal(np.asarray(Image.open(tmp_path / "y")), labels)
    assert_array_equal(formats.load(tmp_path / "y"), colours)
    formats.write_as(tmp_path / "y", path, [labels + 200], source.metadata)
    assert_array_equal(np.asarray(Image.open(tmp_path / "y")), labels + 200)


def test_a_jpeg_is_read_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(SHALLOW[..., :3]).save(tmp_path / "x.jpg", exif=exif)
    stored = np.asarray(Image.open(tmp_path / "x.jpg"))
    assert_array_equal(formats.load(tmp_path / "x.jpg"), np.rot90(stored, -1))


@pytest.mark.parametrize(
    ("name", "array"), [("x.png", SHALLOW), ("x.png", DEEP), ("x.jpg", SHALLOW[..., :3])]
)
def test_size_is_no_fault_but_truncation_is(tmp_path, monkeypatch, name, array):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    path = tmp_path / name
    formats.write_as(path, path, [array], Metadata("HWC"))
    assert formats.load(path).shape == array.shape
    data = path.read_bytes()
    for kept in (20, len(data) * 3 // 4):
        path.write_bytes(data[:kept])
        with pytest.raises(errors.NetworkNotRead, match=name):
            formats.load(path)


def test_a_small_picture_that_claims_to_be_huge_is_refused(tmp_path):
    save_png(tmp_path / "x.png", 2**21, 8, 2, [b"\0"], height=2**21)
    Image.new("RGB", (8, 8)).save(tmp_path / "x.jpg")
    data = (tmp_path / "x.jpg").read_bytes()
    (tmp_path / "x.jpg").write_bytes(data.replace(b"\x08\0\x08\0\x08", b"\x08\xff\0\xff\0", 1))
    for name in ("x.png", "x.jpg"):
        with pytest.raises(errors.NetworkNotRead, match="its header states"):
            formats.open_path(tmp_path / name).__enter__()


def test_an_animation_is_not_taken_for_its_first_frame(tmp_path):
    first, second = (Image.fromarray(SHALLOW[..., n]) for n in range(2))
    first.save(tmp_path / "x.png", save_all=True, append_images=[second])
    with pytest.raises(errors.Unsupported, match="2 frames"):
        formats.load(tmp_path / "x.png")


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "layout"),
    [
        ("y.png", (4, 4), "f4", "HW"),
        ("y.png", (3, 4, 4), "u1", "CHW"),
        ("y.jpg", (4, 4), "u2", "HW"),
        ("y.jpg", (4, 4, 4), "u1", "HWC"),
        ("y.jpg", (4, 70_000), "u1", "HW"),
    ],
)
def test_nothing_is_narrowed_to_fit_a_picture(name, shape, dtype, layout):
    with pytest.raises(errors.Unsupported, match=r"write it to \.npy"):
        formats.check_output(Path(name), shape, [np.dtype(dtype)], Metadata(layout))
