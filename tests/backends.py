"""`poolq.pool`, held to one back end."""

import numpy as np
import pytest

import poolq
from poolq_shared.arrays.inputs import Inputs
from poolq_shared.pooling.plan import plan_for
from poolq_worker.engine.arrays import pool_arrays
from poolq_worker.engine.cpu import CpuBackend
from poolq_worker.engine.numpy import NumpyBackend


def _on_host(backend):
    def pool(x, pooling, mask=None, indices=None):
        inputs = Inputs(x, mask, indices)
        arrays = pool_arrays(np, backend, plan_for(pooling, *inputs), inputs).arrays
        return arrays if len(arrays) > 1 else arrays[0]

    return pool


def _on_gpu(x, pooling, mask=None, indices=None):
    return poolq.pool(x, pooling, device="GPU", mask=mask, indices=indices)


every_backend = pytest.mark.parametrize(
    "pool",
    [
        pytest.param(_on_host(NumpyBackend()), id="numpy"),
        pytest.param(_on_host(CpuBackend("always")), id="numba"),
        pytest.param(_on_gpu, id="cuda", marks=pytest.mark.gpu),
    ],
)
