"""The digest by which a rerun tells that an output is up to date."""

import hashlib
import os
import secrets
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from poolq_shared.arrays.dtypes import Array
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.volume_options import NO_OPTIONS
from poolq_shared.formats.metadata import Metadata
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.jobs.input_files import File
from poolq_shared.pooling.pooling import Pooling, pooling_to_dict
from poolq_shared.storage.interface import UNLISTED, UNVERSIONED
from poolq_shared.storage.locations import Url
from poolq_shared.wire.messages import encode

_described = lru_cache(maxsize=256)(pooling_to_dict)


def recipe_of(
    arguments: Arguments,
    config: ModelConfig,
    file: File | None,
    pooling: Pooling,
    *extras: Array | None,
    dataset: Sequence[Metadata] = (),
    is_corrected: bool = False,
) -> str:
    """A digest of all that the output depends on, which its record keeps.

    If a release changes it, outputs are made again, but stay poolq's own.
    """
    if file is None or file.version.inode in (UNVERSIONED, UNLISTED):
        return secrets.token_hex(16)  # Nothing tells whether it is the one from last time.
    real, version = file.real, file.version
    if isinstance(file.place, Url):  # Its recipe is needed before its header is read.
        real, pooling, is_corrected = str(file.place), arguments.pooling, False
    source = os.fsencode(real), version.stamp, version.touched_ns, arguments.key
    settings = _described(pooling), arguments.levels, config.precision
    digest = hashlib.blake2b(encode((source, settings)), digest_size=16)
    if dataset or arguments.options != NO_OPTIONS:  # In place, no file's version has its scales.
        digest.update(encode((repr(arguments.options), dataset)))
    if is_corrected:
        digest.update(b"metadata")
    for array in extras:
        if array is not None:
            digest.update(encode(array.shape))
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
