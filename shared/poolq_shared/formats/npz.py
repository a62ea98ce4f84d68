"""NumPy's `.npz` archives. poolq writes `output`, and `indices` if they are saved."""

from collections.abc import Sequence
from typing import Any, BinaryIO
from zipfile import ZipFile

import numpy as np

from poolq_shared.dtypes import Array, DType
from poolq_shared.formats import npy
from poolq_shared.formats.interface import Source, choose_key


def open_source(file: BinaryIO, key: str | None) -> Source:
    archive = ZipFile(file)
    members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
    member = members[choose_key(key, members)]
    return npy.open_member(archive.open(member), member.file_size)


def check(suffix: str, shape: tuple[int, ...], dtypes: Sequence[DType], layout: str | None) -> None:
    npy.check(suffix, shape, dtypes[:1], layout)


def write(file: BinaryIO, suffix: str, arrays: Sequence[Array]) -> None:
    named: dict[str, Any] = dict(zip(("output", "indices"), arrays, strict=False))
    np.savez(file, **named)
