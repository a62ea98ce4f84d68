"""HDF5 files, through h5py."""

import functools
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from posixpath import dirname
from typing import Any, BinaryIO

import h5py
import numpy as np

from poolq_shared.arrays.boxes import Box, Shape, cells, count, slices
from poolq_shared.arrays.dtypes import Array, DType
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.errors import Unsupported
from poolq_shared.formats import hdf5_attributes, raw
from poolq_shared.formats.interface import (
    ReadOptions,
    Source,
    array_names,
    choose_key,
    fitted,
    in_parts,
    refuse_bfloat16,
    require_fit,
)
from poolq_shared.formats.metadata import Kind, Metadata
from poolq_shared.storage.remote import prefetch

_MAX_SOFT_LINKS = 16  # HDF5's own limit, which ends a loop.


def open_source(file: BinaryIO, options: ReadOptions) -> Source:
    root = h5py.File(file, "r")
    options.on_close(root.close)
    dataset = _follow(root, options.key) if options.key else None
    if not isinstance(dataset, h5py.Dataset):
        dataset = root[choose_key(options.key, _every_name(root) if options.key else _names(root))]
    return hdf5_attributes.described(_as_stored(file, dataset), dataset)


def _as_stored(file: BinaryIO, dataset: Any) -> Source:
    if dataset.external or dataset.is_virtual:
        raise _elsewhere(dataset.name)
    shape, dtype = dataset.shape, dataset.dtype
    if shape is None:
        raise Unsupported(f"{dataset.name} is an empty dataset, with no shape")
    offset = _plain_offset(dataset)
    if offset is not None:
        return Source(shape, dtype, functools.partial(raw.read_box, file, offset, shape, dtype))

    @functools.cache
    def stored() -> dict[tuple[int, ...], tuple[int, int]]:
        """Where each chunk lies, by its first element."""
        found: dict[tuple[int, ...], tuple[int, int]] = {}
        dataset.id.chunk_iter(
            lambda each: found.update(
                {each.chunk_offset: (each.byte_offset, each.byte_offset + each.size)}
            )
        )
        return found

    def read(box: Box) -> Array:
        if dataset.chunks is not None:
            corners = (tuple(start for start, _ in cell) for _, cell in cells(box, dataset.chunks))
            prefetch(file, (stored()[corner] for corner in corners if corner in stored()))
        return np.asarray(dataset[slices(box)], dtype)

    if dataset.chunks is None:
        return Source(shape, dtype, read)
    _load_filters(dataset)
    chunks, size = fitted(dataset.chunks, shape), math.prod(dataset.chunks) * dtype.itemsize
    require_fit(dataset.id.get_storage_size(), size, count(shape, chunks) or 1)
    return Source(
        shape,
        dtype,
        functools.partial(in_parts, read, dtype, chunks),
        chunks=chunks,
        chunk_bytes=size,
    )


def check(suffix: str, shape: Shape, dtypes: Sequence[DType], metadata: Metadata) -> None:
    refuse_bfloat16(suffix, dtypes[0])


def keeps(dtype: DType, shape: Shape, metadata: Metadata) -> Collection[Kind]:
    return set(Kind)


def write(
    path: Path, suffix: str, arrays: Sequence[Array], metadata: Metadata, options: VolumeOptions
) -> None:
    codec, level = options.compression or ("none", 0)
    filters = {} if codec == "none" else {"compression": codec, "compression_opts": level}
    # Through a file of Python's, HDF5 takes no lock, which many network file systems refuse.
    with path.open("w+b") as file, h5py.File(file, "w") as root:
        for name, array in zip(array_names(metadata), arrays, strict=False):
            dataset = root.create_dataset(
                name, array.shape, array.dtype, track_times=False, **(filters if array.size else {})
            )
            for box in raw.slabs(array.shape, array.itemsize, dataset.chunks):
                dataset[slices(box)] = array[slices(box)]
        hdf5_attributes.describe(root, root[array_names(metadata)[0]], metadata)


def _follow(root: Any, key: str) -> Any:
    """What a key names, or None. It goes link by link, since HDF5 would follow one to any file."""
    item, names, soft_links = root, key.split("/"), 0
    while names:
        name = names.pop(0)
        if name in ("", "."):
            continue
        link = item.get(name, getlink=True) if isinstance(item, h5py.Group) else None
        if isinstance(link, h5py.ExternalLink):
            raise _elsewhere(key)
        if isinstance(link, h5py.HardLink):
            item = item[name]
        elif link is None or (soft_links := soft_links + 1) > _MAX_SOFT_LINKS:
            return None
        else:
            item = root if link.path.startswith("/") else item
            names[:0] = link.path.split("/")
    return item


def _datasets(group: Any) -> dict[str, Any]:
    """Each under one name. This follows no link, so no other file is opened."""
    found: dict[str, Any] = {}
    group.visititems(
        lambda name, item: found.update({name: item}) if isinstance(item, h5py.Dataset) else None
    )
    return found


def _every_name(root: Any) -> list[str]:
    """With those that links give. One that leads to another file is refused when it is opened."""
    links, names = list[str](), list[str]()
    root.visit_links(links.append)
    entered = set(map(dirname, links))
    for link in links:
        try:
            item = _follow(root, link)
        except Unsupported:
            names.append(link)
            continue
        if isinstance(item, h5py.Dataset):
            names.append(link)
        elif isinstance(item, h5py.Group) and link not in entered:
            names += (f"{link}/{name}" for name in _datasets(item))
    return names


def _names(root: Any) -> list[str]:
    """The coordinates and scalars beside one array are left out."""
    if len(found := _datasets(root)) < 2:
        return list(found)
    bounds = [item.attrs.get("bounds") for item in found.values() if item.is_scale]
    arrays = [
        name
        for name, item in found.items()
        if item.shape and not item.is_scale and name not in bounds and name.encode() not in bounds
    ]
    return arrays if len(arrays) == 1 else list(found)


def _load_filters(dataset: Any) -> None:
    settings = dataset.id.get_create_plist()
    for code, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            import hdf5plugin  # noqa: F401  Importing it registers Blosc, zstd, LZ4 and others.
        if not h5py.h5z.filter_avail(code):
            raise Unsupported(
                f"{dataset.name} is compressed with the HDF5 filter {code} "
                f"({name.decode(errors='replace'):.40}), which is not installed; set "
                "HDF5_PLUGIN_PATH to its folder, or save it with gzip"
            )


def _plain_offset(dataset: Any) -> int | None:
    """Where the dataset starts, if it lies in the file just as NumPy would hold it."""
    is_plain = (
        dataset.dtype.kind in "iuf"
        and dataset.id.get_storage_size() == dataset.nbytes
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    )
    return dataset.id.get_offset() if is_plain else None


def _elsewhere(name: str) -> Unsupported:
    return Unsupported(f"{name} lies in other files; pool those, or copy it into one")
