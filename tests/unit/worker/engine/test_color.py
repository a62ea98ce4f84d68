import cv2
import numpy as np
import pytest

from poolq_shared.pooling.pooling import Pooling
from tests.backends import every_backend

pytestmark = every_backend


@pytest.mark.parametrize(
    ("color", "code"), [("NV12", cv2.COLOR_YUV2RGB_NV12), ("I420", cv2.COLOR_YUV2RGB_I420)]
)
@pytest.mark.parametrize("size", [(2, 2), (6, 10), (510, 1026)])
def test_frames_are_within_one_of_opencv(pool, color, code, size):
    frames = np.random.default_rng(0).integers(0, 256, (2, size[0] // 2 * 3, size[1]), np.uint8)
    rgb = pool(frames, Pooling("max", 1, color=color))
    assert np.abs(rgb.astype(int) - [cv2.cvtColor(frame, code) for frame in frames]).max() <= 1
    halved = pool(frames[1], Pooling("average", 2, color=color))
    assert np.array_equal(halved, pool(rgb[1], Pooling("average", 2, layout="HWC")))


@pytest.mark.parametrize("color", ["RGB", "BGR", "RGBX", "BGRX"])
def test_channels_come_out_as_rgb(pool, color):
    pixel = np.uint8([{"R": 1, "G": 2, "B": 3, "X": 9}[letter] for letter in color])
    x = np.tile(pixel, (2, 2, 1))
    assert pool(x, Pooling("max", 2, color=color)).tolist() == [[[1, 2, 3]]]
    planar = pool(x.transpose(2, 0, 1), Pooling("max", 2, color=color, layout="CHW"))
    assert planar.ravel().tolist() == [1, 2, 3]
