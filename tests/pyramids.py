"""Makes OME-Zarr datasets with zarr alone, and pyramids in this process."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import zarr

import poolq
from poolq import direct_files
from poolq_shared.jobs.arguments import common_arguments, with_input
from poolq_shared.storage.locations import locate

OMERO = {"channels": [
    {"label": name, "color": colour, "window": {"min": 0, "max": 999, "start": 5, "end": 700}}
    for name, colour in (("DAPI", "0000FF"), ("GFP µ", "00FF00"))
]}  # fmt: skip
IMAGE_LABEL = {
    "colors": [{"label-value": 7, "rgba": [255, 0, 0, 128]}],
    "source": {"image": "../../"},
}


def noise(shape, dtype="u2", seed=0):
    return (np.random.default_rng(seed).random(shape) * 250).astype(dtype)


def build(
    x,
    out=None,
    pooling=None,
    *,
    levels=0,
    key=None,
    memory=2**30,
    device="CPU",
    overwrite=False,
    **options,
):
    """As `poolq run --direct` on a host with this much memory. Returns the outcome."""
    like = common_arguments(pooling, key, levels, overwrite, poolq.VolumeOptions(**options))
    arguments = with_input(like._replace(out=out and locate(out)), x)
    with mock.patch.object(direct_files, "request_memory", return_value=memory):
        (outcome,) = direct_files.run_direct(
            [arguments], poolq.ModelConfig(device=device), lambda job: None
        )
    poolq.job.value_of(outcome)
    return outcome


def pooled(x, kernels, mode="average"):
    levels = [x]
    for kernel in kernels:
        levels.append(poolq.pool(levels[-1], poolq.Pooling(mode, kernel, ceil_mode=True)))
    return levels


def ome_of(group):
    attributes = dict(zarr.open_group(group, mode="r").attrs)
    return attributes.get("ome", attributes)


def arrays_of(group, image=0):
    paths = [each["path"] for each in ome_of(group)["multiscales"][image]["datasets"]]
    return [zarr.open_array(Path(group, path), mode="r") for path in paths]


def assert_arrays(found, expected):
    assert [each.shape for each in found] == [each.shape for each in expected]
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(one[...]), other, strict=True)


def assert_opens(group, expected):
    """A validator passes the image, and two readers give these levels. Returns ngff-zarr's."""
    import ngff_zarr
    import tensorstore

    assert_valid(group, "Image")
    images = ngff_zarr.from_ngff_zarr(str(group)).images
    assert_arrays([image.data for image in images], expected)
    driver = "zarr3" if Path(group, "zarr.json").exists() else "zarr"
    paths = [each["path"] for each in ome_of(group)["multiscales"][0]["datasets"]]
    stores = ({"driver": driver, "kvstore": f"file://{group}/{path}"} for path in paths)
    assert_arrays([tensorstore.open(each).result().read().result() for each in stores], expected)
    return images


def assert_valid(group, kind):
    from ome_zarr_models import v04, v05

    models = v05 if Path(group, "zarr.json").exists() else v04
    getattr(models, kind).from_zarr(zarr.open_group(group, mode="r"))


def make_group(path, version, ome=None, **others):
    ome = json.loads(json.dumps(ome or {}))
    if version == "0.4":
        for part in [
            *ome.get("multiscales", ()),
            *(ome[k] for k in ("plate", "well", "image-label") if k in ome),
        ]:
            part["version"] = version
    elif ome:
        ome = {"ome": {"version": version, **ome}}
    zarr.create_group(path, zarr_format=2 if version == "0.4" else 3, attributes=ome | others)


def entry(axes, paths, scale, **rest):
    kinds = {"t": {"type": "time"}, "c": {"type": "channel"}}
    return {
        "axes": [{"name": a} | kinds.get(a, {"type": "space", "unit": "micrometer"}) for a in axes],
        "datasets": [
            {
                "path": path,
                "coordinateTransformations": [
                    {"type": "scale", "scale": [s * 2**n for s in scale]}
                ],
            }
            for n, path in enumerate(paths)
        ],
        **rest,
    }


def make_array(path, x, version, axes, **options):
    if version == "0.4":
        options = {
            "zarr_format": 2,
            "chunk_key_encoding": {"name": "v2", "separator": "/"},
        } | options
    else:
        options["dimension_names"] = list(axes)
    zarr.create_array(path, data=x, **{"chunks": (1, 8, 16, 16)[-x.ndim :]} | options)


def make_image(path, x, version, labels=None, paths=("0",), **options):
    """An image of axes c, z, y, x, with voxels of 2 x 0.5 x 0.5. Its further levels are wrong."""
    place = [
        {"type": "scale", "scale": [1.0] * 4},
        {"type": "translation", "translation": [0, 5, 60, -7]},
    ]
    own = entry(
        "czyx",
        paths,
        [1.0, 2.0, 0.5, 0.5],
        name="liver",
        coordinateTransformations=place,
        stain="H&E",
    )
    make_group(path, version, {"multiscales": [own], "omero": OMERO}, lab={"notebook": 12})
    for number, name in enumerate(paths):
        make_array(path / name, x[..., :: 2**number, :: 2**number], version, "czyx", **options)
    if labels is not None:
        make_group(path / "labels", version, {"labels": ["cells"]})
        fields = {
            "multiscales": [entry("zyx", ["0"], [2.0, 0.5, 0.5], name="cells")],
            "image-label": IMAGE_LABEL,
        }
        make_group(path / "labels/cells", version, fields)
        make_array(path / "labels/cells/0", labels, version, "zyx")


def make_plate(path, version):
    """Returns each field's values, by its path. The first has labels."""
    wells = [{"path": f"{row}/1", "rowIndex": n, "columnIndex": 0} for n, row in enumerate("AB")]
    plate = {
        "version": version,
        "name": "screen",
        "rows": [{"name": "A"}, {"name": "B"}],
        "columns": [{"name": "1"}],
        "wells": wells,
    }
    make_group(path, version, {"plate": plate})
    fields = {}
    for row in "AB":
        make_group(path / row, version)
        make_group(path / row / "1", version, {"well": {"images": [{"path": "0"}, {"path": "1"}]}})
        for field in "01":
            fields[name := f"{row}/1/{field}"] = noise(
                (2, 9, 40, 50 + 9 * len(fields)), seed=len(fields)
            )
            make_image(path / name, fields[name], version, LABELS if len(fields) == 1 else None)
    return fields


LABELS = noise((9, 40, 50), "u4", 9) // 90 * 7
# Those that `auto` gives for `make_image`.
KERNELS = [(1, 2, 2), (1, 2, 2), (2, 2, 2)]


def files_of(folder):
    """Each file's bytes and its time of change."""
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): (p.read_bytes(), p.stat().st_ctime_ns) for p in found}
