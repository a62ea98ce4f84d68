"""Runs the command in this process, on files in the working folder."""

import numpy as np

from poolq import cli
from poolq_shared import formats


def run(source, out, *flags, mode="average", kernel="2"):
    sizes = ("--kernel", kernel) if kernel else ()
    words = ["run", "--direct", source, "-o", out, "--mode", mode, *sizes, "-d", "CPU", *flags]
    assert cli.poolq.main(list(map(str, words)), standalone_mode=False) == 0
    return out


def pooled(source, *flags, **settings):
    return np.load(run(source, "pooled.npy", *flags, **settings))


def metadata_of(path, **options):
    with formats.open_path(path, **options) as source:
        return source.metadata


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
