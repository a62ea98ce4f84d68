"""Describes the file that a job writes, with a digest of all that its content depends on."""

import hashlib
import os
import secrets

import numpy as np

from poolq.intake import Checked, Order
from poolq_shared import formats, outputs
from poolq_shared.config import ModelConfig
from poolq_shared.meaning import Meaning
from poolq_shared.messages import Row, Target, encode
from poolq_shared.pooling import pooling_to_dict

UP_TO_DATE = "the output was up to date"

# No system opens a longer path, and cutting one keeps a full pack within MAX_REQUEST_BYTES.
_LONGEST_PATH = 4200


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
    path, meaning = stored_path(job.order.out), Meaning() if row else job.meaning
    return Target(path, job.order.overwrite, by_worker, _recipe(job, config), meaning, row)


def is_done(target: Target) -> bool:
    """Whether the output is up to date. If so, this clears what a kill may have left behind."""
    if done := outputs.is_current(target):
        outputs.remove(outputs.private(target.file, "work"))
    return done


def _recipe(job: Checked, config: ModelConfig) -> str:
    """Stored in records. If a release changes it, outputs are made again, but stay poolq's own."""
    order = job.order
    if job.stamp is None:  # Nothing tells whether an array is the one from last time.
        return secrets.token_hex(16)
    with formats.reading(order.x):
        # Unlike the time of change, no copy or `touch` can put this one back.
        changed = os.stat(order.x).st_ctime_ns  # noqa: PTH116
    source = os.fsencode(os.path.realpath(order.x)), job.stamp, changed, order.key
    settings = pooling_to_dict(job.pooling), order.levels, config.precision
    digest = hashlib.blake2b(encode((source, settings)), digest_size=16)
    for array in (job.mask, job.indices):
        if array is not None:
            digest.update(encode(array.shape))
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
