"""The digest by which a rerun tells that an output is up to date.

It covers all that the output depends on, and its record keeps it. If a release changes it, outputs
are made again, but stay poolq's own.
"""

import hashlib
import os
import secrets
from functools import lru_cache

import numpy as np

from poolq_shared import formats
from poolq_shared.arrays.dtypes import Array
from poolq_shared.config.array_keys import NO_KEYS
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.volume_options import NO_OPTIONS
from poolq_shared.formats.metadata import NO_METADATA, Kind
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.jobs.input_files import File
from poolq_shared.jobs.meaning import lost_in_output
from poolq_shared.jobs.prepared import PreparedJob
from poolq_shared.outputs.target import RECIPE_BYTES, recipe_by_name
from poolq_shared.pooling.pooling import pooling_to_dict
from poolq_shared.storage.interface import UNLISTED, UNVERSIONED
from poolq_shared.storage.locations import Url
from poolq_shared.wire.messages import encode

_described = lru_cache(maxsize=256)(pooling_to_dict)


def settings_digest(arguments: Arguments, config: ModelConfig) -> bytes:
    """The part that the jobs of a batch share."""
    poolings = [_described(each) for each in arguments.poolings]
    concat = arguments.row is not None and arguments.row.concat
    settings = (
        poolings,
        bool(arguments.siblings),
        arguments.keys,
        concat,
        arguments.levels,
        config.precision,
    )
    return hashlib.blake2b(encode((settings, repr(arguments.options))), digest_size=16).digest()


def recipes_of(job: PreparedJob) -> list[str]:
    """The one to write, and then another that its output may have."""
    file, arguments = job.file, job.arguments
    if file is None or file.version.inode in (UNVERSIONED, UNLISTED):
        return [secrets.token_hex(RECIPE_BYTES)]  # Nothing tells whether it is as last time.
    is_url, digest = isinstance(file.place, Url), settings_digest(arguments, job.config)
    if job.dataset:  # In place, no file's version has its scales.
        digest += encode([each.source.metadata for each in job.pyramids])
    if arguments.has_arrays:
        digest += _with_arrays(hashlib.blake2b(), job.mask, job.indices, job.table).digest()
    name = os.fsencode(str(file.place) if is_url else file.real)
    own = recipe_by_name(digest, name, file.version, arguments.key)
    if (
        is_url
        or job.siblings
        or job.dataset
        or arguments.keys != NO_KEYS
        or arguments.options != NO_OPTIONS
        or (job.row and job.row.concat)
    ):
        return [own]
    released = _released_recipe(job, file)
    return [released, own] if job.tile_memory else [own, released]  # Its tiles may be there too.


def _released_recipe(job: PreparedJob, file: File) -> str:
    """As release 0.1.0 made it, if that read the file in the same way."""
    source = os.fsencode(file.real), file.version.stamp, file.version.touched_ns, job.arguments.key
    settings = _described(job.pooling), job.arguments.levels, job.config.precision
    digest = hashlib.blake2b(encode((source, settings)), digest_size=16)
    if _is_read_anew(job):
        digest.update(b"metadata")
    return _with_arrays(digest, job.mask, job.indices).hexdigest()


def _with_arrays(digest: hashlib.blake2b, *arrays: Array | None) -> hashlib.blake2b:
    for array in arrays:
        if array is not None:
            digest.update(encode(array.shape))
            digest.update(np.ascontiguousarray(array).data)
    return digest


def _is_read_anew(job: PreparedJob) -> bool:
    """Whether release 0.1.0, which read only the numbers, made its output otherwise."""
    source, out = job.source.metadata, job.arguments.own_file
    if source == NO_METADATA or source.is_converted or out is None:
        return source.is_converted
    is_usual = source.colours == "rgb" and source.colour_axis == len(job.source.shape) - 1
    is_coloured = source.colours and not (is_usual and not formats.is_zarr(out))
    kinds = source.kinds - {Kind.PALETTE} - set(lost_in_output(job))
    return bool(kinds or is_coloured)
