"""Describes the file that a job writes, with a digest of all that its content depends on."""

import hashlib
import os
import secrets
from functools import lru_cache

import numpy as np

from poolq_shared.config.model_config import ModelConfig
from poolq_shared.formats.metadata import Meaning
from poolq_shared.jobs.arguments import Order
from poolq_shared.jobs.prepare import Checked
from poolq_shared.outputs import records as outputs
from poolq_shared.pooling.pooling import pooling_to_dict
from poolq_shared.wire.messages import Row, Target, encode

UP_TO_DATE = "the output was up to date"

# No system opens a longer path, and cutting one keeps a full pack within MAX_REQUEST_BYTES.
_LONGEST_PATH = 4200
_NO_MEANING = Meaning()


def stored_path(path: os.PathLike[str] | str) -> bytes:
    return os.fsencode(path)[:_LONGEST_PATH]


def bare_target(order: Order) -> Target | None:
    """As much as a retry needs."""
    return Target(stored_path(order.out), order.overwrite, row=order.row) if order.out else None


def target_of(
    job: Checked, config: ModelConfig, row: Row | None = None, *, by_worker: bool = False
) -> Target | None:
    if job.order.out is None:
        return None
    path, meaning = stored_path(job.order.out), _NO_MEANING if row else job.meaning
    return Target(path, job.order.overwrite, by_worker, _recipe(job, config), meaning, row)


def is_done(target: Target) -> bool:
    """Whether the output is up to date. If so, this clears what a kill may have left behind."""
    if done := os.path.lexists(target.path) and outputs.is_current(target):
        outputs.remove(outputs.private(target.file, "work"))
    return done


def _recipe(job: Checked, config: ModelConfig) -> str:
    """Stored in records. If a release changes it, outputs are made again, but stay poolq's own."""
    order = job.order
    if job.file is None:  # Nothing tells whether an array is the one from last time.
        return secrets.token_hex(16)
    source = os.fsencode(job.file.real), job.file.stamp, job.file.touched_ns, order.key
    settings = _described(job.pooling), order.levels, config.precision
    digest = hashlib.blake2b(encode((source, settings)), digest_size=16)
    for array in (job.mask, job.indices):
        if array is not None:
            digest.update(encode(array.shape))
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


_described = lru_cache(maxsize=256)(pooling_to_dict)
