"""Translates between `image` and `tensor` indices, in NumPy or CuPy alike."""

import math
from types import ModuleType
from typing import Any

from poolq_shared.errors import OutOfBounds
from poolq_shared.pooling.plan import Plan
from poolq_worker.engine.backend import STRAY_INDEX


def to_tensor(xp: ModuleType, plan: Plan, image: Any) -> Any:
    shape, flat = plan.fine_shape, 0
    for at in reversed(range(len(shape))):
        if at in plan.pooled:
            image, position = image // shape[at], image % shape[at]
        else:
            position = xp.arange(shape[at]).reshape(-1, *[1] * (len(shape) - 1 - at))
        flat = flat + position * math.prod(shape[at + 1 :])
    return flat


def to_image(xp: ModuleType, plan: Plan, tensor: Any) -> Any:
    shape, tensor, image = plan.fine_shape, tensor.astype(xp.int64), 0
    for at in plan.pooled:
        image = image * shape[at] + tensor // math.prod(shape[at + 1 :]) % shape[at]
    if (to_tensor(xp, plan, image) != tensor).any():  # It names another plane, or none.
        raise OutOfBounds(STRAY_INDEX)
    return image
