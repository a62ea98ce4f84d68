"""Inputs that misbehave in a worker started with `env=FAULTY`."""

import io
import os
from pathlib import Path

import numpy as np

import poolq

SLEEP, HOLD_GIL, SEGFAULT, OUT_OF_MEMORY, BUG, MEET_ANOTHER, BREAK_CUDA = range(-9001, -9008, -1)
OUT_OF_MEMORY_ABOVE = -9008
SMALL = ("--memory", "1MB", "--nireq", 1)  # The flags of a worker for which most jobs are large.
MAX2 = poolq.Pooling("max", 2)

_path = [str(Path(__file__).parent / "faults"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
FAULTY = {"PYTHONPATH": os.pathsep.join(filter(None, _path))}


def plain(seed=0, shape=(8, 8)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def marked(code, seconds=0, seed=0):
    x = plain(seed)
    x[0, :2] = code, seconds
    return x


def max2(x):
    """What MAX2 gives, without poolq."""
    *rest, height, width = x.shape
    return x.reshape(*rest, height // 2, 2, width // 2, 2).max(axis=(-3, -1))


def assert_max2(outputs, inputs):
    for output, x in zip(outputs, inputs, strict=True):
        assert output.dtype == x.dtype
        assert np.array_equal(output, max2(x))


def most_at_once(outcomes):
    """The largest number of these outcomes' requests that ran at the same time."""
    spans = {(o.request_id, o.started, o.finished) for o in outcomes}
    return max(sum(start <= moment < end for _, start, end in spans) for _, moment, _ in spans)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def from_npy(data):
    return np.load(io.BytesIO(data))
