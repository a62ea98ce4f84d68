"""Runs where PyTorch is installed. It is not a test dependency."""

import numpy as np
import pytest

import poolq
from poolq_shared.pooling.pooling import Pooling
from tests.backends import every_backend

torch = pytest.importorskip("torch")
F = torch.nn.functional

STEM = {"stride": 2, "pad": 1, "ceil_mode": True}
TWINS = [
    (Pooling("max", 3, **STEM), lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True)),
    (Pooling("max", 2, stride=1, dilation=3), lambda x: F.max_pool2d(x, 2, 1, 0, 3)),
    (Pooling("min", 2), lambda x: -F.max_pool2d(-x, 2)),
    (Pooling("average", 3, **STEM), lambda x: F.avg_pool2d(x, 3, 2, 1, True, False)),
    (Pooling("average_inclusive", 3, **STEM), lambda x: F.avg_pool2d(x, 3, 2, 1, True)),
    (Pooling("sum", 3, stride=1), lambda x: F.avg_pool2d(x, 3, 1, divisor_override=1)),
    (Pooling("average", output_size=(5, 17)), lambda x: F.adaptive_avg_pool2d(x, (5, 17))),
    (Pooling("max", output_size=(5, 3)), lambda x: F.adaptive_max_pool2d(x, (5, 3))),
    (Pooling("max", (2, 3, 2), stride=1), lambda x: F.max_pool3d(x, (2, 3, 2), 1)),
]


@every_backend
@pytest.mark.parametrize(("pooling", "twin"), TWINS, ids=[repr(pair[0]) for pair in TWINS])
def test_backward_matches_autograd(pool, pooling, twin):
    x = torch.randn(2, 3, 12, 14, dtype=torch.float64, generator=torch.manual_seed(0))
    y = twin(x.requires_grad_())
    dy = torch.randn_like(y)
    y.backward(dy)
    indices = None
    if pooling.mode in ("max", "min"):
        _, indices = pool(x.detach().numpy(), Pooling(**vars(pooling) | {"save_index": True}))
    np.testing.assert_allclose(pool(x.detach().numpy(), pooling), y.detach(), atol=1e-12)
    dx = pool(dy.numpy(), pooling.backward(x.shape), None, indices)
    np.testing.assert_allclose(dx, x.grad, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_that_tracks_gradients_is_an_input(dtype):
    x = torch.randn(1, 2, 4, 4, dtype=dtype, requires_grad=True)
    y = poolq.pool(x, Pooling("max", 2))
    np.testing.assert_array_equal(y.astype(np.float32), F.max_pool2d(x, 2).detach().float())
