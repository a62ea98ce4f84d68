import numpy as np

from poolq.direct import pool
from poolq_shared.pooling.pooling import Pooling


def test_an_outputs_memory_is_reused_only_after_its_last_view_is_gone():
    def filled(value):
        return pool(np.full((1024, 1026), value, np.float32), Pooling("max", (1, 2)))

    first = filled(1)
    address, corner = first.ctypes.data, first[-1:, -1:].T
    del first
    second = filled(2)
    assert (corner.item(), second.ctypes.data != address) == (1, True)
    del corner
    assert filled(3).ctypes.data == address
    assert (second == 2).all()
