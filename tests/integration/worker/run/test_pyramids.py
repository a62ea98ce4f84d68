"""`levels`, read back by a library that is not ours."""

import numpy as np
import pytest
import zarr
from PIL import Image

import poolq
from poolq_shared.pooling.pooling import Pooling
from tests.processes import ROOT, cli

VOLUME = np.random.default_rng(0).integers(0, 2**16, (2, 21, 150, 131), np.uint16)


def assert_levels(path, source, pooling, count):
    import ngff_zarr  # This module's GPU tests can do without.

    images = ngff_zarr.from_ngff_zarr(path).images
    assert len(images) == count + 1
    for image in images:
        np.testing.assert_array_equal(image.data, source, strict=True)
        source = poolq.pool(source, pooling)
    return images


def test_each_level_is_pooled_from_the_one_before(small, folder):
    np.save(folder / "x.npy", level := VOLUME[0])
    pooling = Pooling("average", (2, 2, 2), ceil_mode=True)
    out = small.client.submit(folder / "x.npy", pooling, out=folder / "y.ome.zarr", levels=4)
    for number in range(5):
        found = zarr.open_array(out.result(60) / str(number), mode="r")
        np.testing.assert_array_equal(found[...], level, strict=True)
        level = poolq.pool(level, pooling)


@pytest.mark.parametrize("small", ["CPU"], indirect=True)
def test_levels_keep_axes_and_units(small, folder):
    import ngff_zarr

    image = ngff_zarr.to_ngff_image(
        VOLUME,
        dims=list("czyx"),
        scale={"z": 3.0, "y": 0.5, "x": 0.25},
        translation={"z": 10.0, "y": 0.0, "x": -1.0},
        axes_units=dict.fromkeys("zyx", "micrometer"),
    )
    ngff_zarr.to_ngff_zarr(folder / "x.ome.zarr", ngff_zarr.to_multiscales(image, [], chunks=32))
    pooling = Pooling("average", (1, 2, 2))
    out = small.client.submit(folder / "x.ome.zarr", pooling, out=folder / "y.ome.zarr", levels=4)
    rounding_up = Pooling("average", (1, 2, 2), ceil_mode=True)
    last = assert_levels(out.result(60), VOLUME, rounding_up, 4)[-1]
    assert list(last.dims) == list("czyx")
    assert {axis: last.axes_units[axis] for axis in "zyx"} == dict.fromkeys("zyx", "micrometer")
    assert [last.scale[axis] for axis in "zyx"] == [3.0, 8.0, 4.0]
    # The first element of the last level covers source elements 0 to 15.
    assert [last.translation[axis] for axis in "zyx"] == [10.0, 7.5 * 0.5, -1 + 7.5 * 0.25]


def test_a_small_array_is_one_request_that_needs_no_worker_yet(fleet, tmp_path):
    labels = (VOLUME[0, :9] % 3).astype(np.uint8)
    pooling = Pooling("mode", (2, 2, 2), ceil_mode=True)
    batch = fleet.client.map([labels], pooling, out=tmp_path, levels=3)
    fleet.start("--nireq", 1)
    assert batch.results(60) == [tmp_path / "0.ome.zarr"]
    assert_levels(tmp_path / "0.ome.zarr", labels, pooling, 3)


def test_a_picture_becomes_a_pyramid_with_no_queue(tmp_path):
    retina = ROOT / "examples" / "retina.jpg"
    flags = ("-o", "y.ome.zarr", "--mode=average", "--kernel=2", "--levels=2", "--direct")
    done = cli("run", retina, *flags, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    planes = np.asarray(Image.open(retina)).transpose(2, 0, 1)
    assert_levels(tmp_path / "y.ome.zarr", planes, Pooling("average", (2, 2), ceil_mode=True), 2)


@pytest.mark.parametrize(
    ("pooling", "name", "complaint"),
    [
        (Pooling("max", (2, 2)), None, "needs out"),
        (Pooling("max", (2, 2)), "y.npy", "OME-Zarr or OME-TIFF"),
        (Pooling("max", output_size=(2, 2)), "y.ome.zarr", "output_size"),
        (Pooling("max", (5, 5), stride=2), "y.ome.zarr", "level 2"),
    ],
)
def test_what_cannot_be_a_pyramid_is_refused(client, tmp_path, pooling, name, complaint):
    with pytest.raises(poolq.PoolqError, match=complaint):
        client.submit(np.ones((8, 8)), pooling, out=name and tmp_path / name, levels=3)
    assert list(tmp_path.iterdir()) == []
