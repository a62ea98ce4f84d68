"""HDF5 files, through h5py. poolq writes `output`, and `indices` if they are saved."""

from collections.abc import Sequence
from typing import BinaryIO

import h5py

from poolq_shared.dtypes import Array, DType
from poolq_shared.errors import Unsupported
from poolq_shared.formats import npy
from poolq_shared.formats.interface import Source, choose_key


def open_source(file: BinaryIO, key: str | None) -> Source:
    root = h5py.File(file, "r")
    names: list[str] = []
    # This follows no link, so no other file is opened.
    root.visititems(
        lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None
    )
    dataset = root[choose_key(key and key.lstrip("/"), names)]
    if dataset.external or dataset.is_virtual:
        raise Unsupported(f"{dataset.name} lies in other files; pool those, or copy it into one")
    return Source(dataset.shape or (), dataset.dtype, None, lambda: dataset[...])


def check(suffix: str, shape: tuple[int, ...], dtypes: Sequence[DType], layout: str | None) -> None:
    npy.check(suffix, shape, dtypes[:1], layout)


def write(file: BinaryIO, suffix: str, arrays: Sequence[Array]) -> None:
    with h5py.File(file, "w") as root:
        for name, array in zip(("output", "indices"), arrays, strict=False):
            root.create_dataset(name, data=array, track_times=False)
