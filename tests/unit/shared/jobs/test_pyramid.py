"""The levels, chunks and codecs that a volume's options give."""

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import poolq
from poolq_shared.pooling.pooling import Pooling
from tests.pyramids import (
    arrays_of,
    assert_arrays,
    assert_opens,
    build,
    entry,
    make_array,
    make_group,
    noise,
    ome_of,
    pooled,
)

X = noise((10, 70, 90))
HALVES = [(2, 2, 2)] * 2


@pytest.mark.parametrize(
    ("shape", "voxel", "kernels"),
    [
        ((20, 70, 90), (2, 0.25, 0.25), [(1, 2, 2)] * 3 + [(2, 2, 2)]),
        ((20, 70, 90), (0.9, 0.5, 0.5), [(2, 2, 2)] * 3),
        ((20, 30, 30), (0.3 * 2, 0.1 * 3, 0.1 * 3), [(1, 2, 2), (2, 2, 2)]),
        ((1, 70, 20), (0.01, 1, 1), [(1, 2, 2)] * 3),
        ((60, 2, 9), (4, 1, 4), [(1, 2, 1), (2, 1, 2), (2, 1, 2)]),
        ((16, 16, 16), (1, 1, 1), []),
    ],
)
def test_auto_halves_the_fine_axes_until_a_level_fits_a_chunk(tmp_path, shape, voxel, kernels):
    x, out = noise(shape), tmp_path / "y.ome.zarr"
    build(x, out, levels="auto", voxel_size=voxel, unit="µm", chunks=(16, 16, 16))
    last = assert_opens(out, pooled(x, kernels))[-1]
    factor = np.prod([(1, 1, 1), *kernels], axis=0)
    assert [last.scale[axis] for axis in "zyx"] == pytest.approx(factor * voxel)
    assert [last.translation[axis] for axis in "zyx"] == pytest.approx((factor - 1) / 2 * voxel)
    assert last.axes_units == dict.fromkeys("zyx", "micrometer")


def test_auto_compares_units_and_never_pools_time_or_channels(tmp_path):
    x, own = noise((4, 6, 8, 20, 20)), entry("tczyx", ["0"], [0.001, 1, 1, 500, 500])
    for axis in own["axes"][3:]:
        axis["unit"] = "nanometer"
    make_group(tmp_path / "x.zarr", "0.5", {"multiscales": [own]})
    make_array(tmp_path / "x.zarr/0", x, "0.5", "tczyx", chunks=(1, 1, 8, 8, 8))
    build(tmp_path / "x.zarr", tmp_path / "y.zarr", Pooling("max", "auto"), levels=2)
    assert_opens(tmp_path / "y.zarr", pooled(x, [(1, 2, 2), (2, 2, 2)], "max"))
    assert ome_of(tmp_path / "y.zarr")["multiscales"][0]["type"] == "max"


def test_factors_give_each_level_its_kernel(tmp_path):
    factors = [(1, 2, 2), (1, 3, 2), (4, 2, 2)]
    build(X, tmp_path / "y.ome.zarr", factors=factors)
    last = assert_opens(tmp_path / "y.ome.zarr", pooled(X, factors))[-1]
    assert ([*last.scale.values()], [*last.translation.values()]) == ([4, 12, 8], [1.5, 5.5, 3.5])


def test_auto_without_levels_is_the_first_levels_kernel(tmp_path):
    build(X, tmp_path / "y.npy", Pooling("average", "auto"), voxel_size=(5, 1, 1))
    assert_arrays([np.load(tmp_path / "y.npy")], pooled(X, [(1, 2, 2)])[1:])


@pytest.mark.parametrize("version", ["0.4", "0.5", "sharded"])
@pytest.mark.parametrize(
    ("codec", "stated"),
    [
        ("zstd:7", "zstd level=7"),
        ("blosc-zstd", "blosc zstd clevel=5"),
        ("BLOSC-LZ4:1", "blosc lz4 clevel=1"),
        ("gzip:2", "gzip level=2"),
        ("none", ""),
    ],
)
def test_each_codec_and_version_opens_elsewhere(tmp_path, version, codec, stated):
    x, out = X.copy(), tmp_path / "y.ome.zarr"
    x[:, :32, :64] = 0
    how = {"shards": (8, 32, 64)} if version == "sharded" else {"ome_version": version}
    build(x, out, levels=2, codec=codec, chunks=(4, 16, 32), memory=2**17, **how)
    assert_opens(out, pooled(x, HALVES))
    for array in arrays_of(out):
        assert (array.chunks, array.shards) == ((4, 16, 32), how.get("shards"))
        assert array.metadata.zarr_format == (2 if version == "0.4" else 3)
        assert len(array.compressors) == bool(stated)
        assert all(word in repr(array.compressors).lower() for word in stated.split())
    chunks = out / "0" / ("" if version == "0.4" else "c")
    assert [(chunks / key).exists() for key in ("0/0/0", "0/2/0")] == [False, True]


def test_fewer_numbers_mean_the_last_axes_as_they_are_stored(tmp_path):
    picture = noise((70, 90, 3), "u1")
    build(
        picture,
        tmp_path / "y.ome.zarr",
        Pooling("max", "auto", layout="YXC"),
        levels=1,
        chunks=(16, 32),
        shards=(3, 32, 32),
    )
    assert_opens(tmp_path / "y.ome.zarr", pooled(picture.transpose(2, 0, 1), [(2, 2)], "max"))
    assert {(a.chunks, a.shards) for a in arrays_of(tmp_path / "y.ome.zarr")} == {
        ((1, 16, 32), (3, 32, 32))
    }


@pytest.mark.parametrize("memory", [2**16, 2**30])
def test_outputs_that_are_no_pyramid_take_the_encoding_too(tmp_path, memory):
    halve, (_, expected) = Pooling("average", (2, 2, 2)), pooled(X, HALVES[:1])
    build(
        X,
        tmp_path / "y.zarr",
        halve,
        memory=memory,
        chunks=(2, 8, 8),
        shards=(4, 16, 32),
        codec="gzip",
    )
    build(X, tmp_path / "y.ome.zarr", halve, memory=memory, ome_version=0.4)
    build(X, tmp_path / "y.h5", halve, memory=memory, codec="gzip:3")
    build(X, tmp_path / "y.tif", halve, memory=memory, codec="zstd")
    assert_opens(tmp_path / "y.ome.zarr", [expected])
    array = zarr.open_array(tmp_path / "y.zarr")
    with h5py.File(tmp_path / "y.h5") as root, tifffile.TiffFile(tmp_path / "y.tif") as tiff:
        assert_arrays([array, root["output"], tiff.asarray()], [expected] * 3)
        assert (root["output"].compression, root["output"].compression_opts) == ("gzip", 3)
        assert tiff.pages.first.compression.name == "ZSTD"
    assert (array.chunks, array.shards) == ((2, 8, 8), (4, 16, 32))
    assert (tmp_path / "y.ome.zarr/.zgroup").exists()


def test_other_options_redo_an_output(tmp_path):
    np.save(x := tmp_path / "x.npy", X)
    messages = [
        build(x, tmp_path / "y.zarr", levels=1, codec=c).message for c in ("zstd", "zstd:3", "gzip")
    ]
    assert messages == ["", "the output was up to date", ""]


@pytest.mark.parametrize(
    ("layout", "shape"), [("CZYX", (2, 3, 1100, 700)), ("YXC", (700, 1100, 3))]
)
def test_an_ome_tiff_pyramid_is_tiled_and_shrinks_only_its_planes(tmp_path, layout, shape):
    x, sizes = noise(shape, "u1"), (0.5,) * (len(layout) - 1)
    build(
        x,
        tmp_path / "y.ome.tif",
        Pooling("average", "auto", layout=layout),
        levels="auto",
        voxel_size=sizes,
        unit="um",
        codec="gzip",
        memory=2**21,
    )
    halve, expected = Pooling("average", 2, ceil_mode=True, layout=layout.replace("Z", "N")), [x]
    for _ in range(2):
        expected.append(poolq.pool(expected[-1], halve))
    with tifffile.TiffFile(tmp_path / "y.ome.tif") as tiff:
        (series,) = tiff.series
        assert_arrays([level.asarray() for level in series.levels], expected)
        assert (series.kind, series.keyframe.tile, len(series.keyframe.subifds)) == (
            "ome",
            (512, 512),
            2,
        )
        assert 'PhysicalSizeX="0.5"' in tiff.ome_metadata


def test_a_whole_slide_image_is_read_by_its_tiles(tmp_path, monkeypatch):
    x = noise((1500, 1300, 3), "u1")
    with tifffile.TiffWriter(tmp_path / "slide.svs") as writer:
        page = {"photometric": "rgb", "compression": "zlib", "metadata": None}
        writer.write(
            x, tile=(240, 240), description="Aperio Image Library\n1300x1500|MPP = 0.25", **page
        )
        writer.write(x[::20, ::20], description="Aperio Image Library\nthumbnail", **page)
        writer.write(
            x[:50, :50], description="Aperio Image Library\nlabel 50x50", subfiletype=1, **page
        )
    sizes, empty = [], np.empty
    monkeypatch.setattr(
        np, "empty", lambda *a, **k: sizes.append((y := empty(*a, **k)).nbytes) or y
    )
    build(tmp_path / "slide.svs", tmp_path / "y.ome.zarr", levels=2, memory=2**22)
    assert max(sizes) < x.nbytes / 4
    assert_opens(tmp_path / "y.ome.zarr", pooled(x.transpose(2, 0, 1), [(2, 2)] * 2))


@pytest.mark.parametrize(
    ("name", "settings", "complaint"),
    [
        ("y.zarr", {"chunks": (3, 3), "shards": (8, 8)}, "do not hold whole chunks"),
        ("y.zarr", {"chunks": (1, 1, 1, 1)}, "chunks has 4 numbers"),
        ("y.zarr", {"chunks": (1024,) * 3}, "use shards"),
        ("y.zarr", {"chunks": 0}, "chunks must be"),
        ("y.zarr", {"shards": (8, 8), "ome_version": "0.4"}, "0.4 has no shards"),
        ("y.zarr", {"ome_version": "0.6"}, "ome_version"),
        ("y.zarr", {"codec": "lzma"}, "codec must be"),
        ("y.zarr", {"codec": "gzip:12"}, "from 0 to 9"),
        ("y.zarr", {"voxel_size": (1, 0, 1)}, "voxel_size must be"),
        (
            "y.zarr",
            {"voxel_size": (1, 1), "pooling": Pooling("max", 2, layout="ZYX")},
            "3 spatial axes",
        ),
        ("y.zarr", {"unit": "pixels"}, "unit of length"),
        ("y.zarr", {"factors": [2, 2, 2]}, "levels is 1, but factors has 3"),
        ("y.zarr", {"factors": [2], "pooling": Pooling("max", 2)}, "leave the kernel at auto"),
        ("y.zarr", {"x": noise((70, 90, 3))}, "set layout"),
        ("y.zarr", {"x": noise((2, 5, 70, 90))}, "set layout"),
        (
            "y.zarr",
            {"levels": 0, "pooling": Pooling("max", (2, 2)), "ome_version": "0.4"},
            ".ome.zarr",
        ),
        ("y.ome.tif", {"factors": [(2, 2, 2)]}, "only in y and x"),
        ("y.ome.tif", {"codec": "blosc-lz4"}, "zstd, gzip, none"),
        ("y.ome.tif", {"chunks": (8, 8)}, "goes with a Zarr output"),
        (
            "y.npy",
            {"levels": 0, "pooling": Pooling("max", (2, 2)), "codec": "zstd"},
            "leave it out",
        ),
    ],
)
def test_what_cannot_be_done_is_refused_by_its_cause(tmp_path, name, settings, complaint):
    with pytest.raises(poolq.PoolqError, match=complaint):
        build(**{"x": X, "out": tmp_path / name, "levels": 1} | settings)
    assert list(tmp_path.iterdir()) == []
