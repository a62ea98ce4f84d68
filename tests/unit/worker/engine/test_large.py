import numpy as np

from poolq_shared.pooling.pooling import Pooling
from tests.backends import every_backend


@every_backend
def test_more_than_two_to_the_31_elements(pool):
    x = np.zeros((2**15 + 8, 2**16), np.uint8)  # Untouched pages take no memory.
    x[-1, -1], x[2**15, 5], x[0, 0] = 7, 8, 9
    y = pool(x, Pooling("max", (8, 2**13)))
    assert (y[-1, -1], y[-1, 0], y[0, 0], y.sum()) == (7, 8, 9, 24)
