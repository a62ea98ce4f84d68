"""`precision="preferred_fp16"`: float32 arrays travel as float16."""

import numpy as np

from poolq_shared.arrays.dtypes import Array
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.pooling.pooling import Pooling
from poolq_shared.wire.messages import Tensor, describe


def may_halve(config: ModelConfig, pooling: Pooling) -> bool:
    """Rounding would turn values into `nodata`, and `nodata` into a value."""
    return config.precision == "preferred_fp16" and pooling.nodata is None


def for_travel(array: Array, halve: bool) -> tuple[Tensor, Array]:
    """An array as it travels, with its description. One that would overflow is left whole."""
    if halve and array.dtype == np.float32:
        try:
            with np.errstate(all="ignore", over="raise"):
                return Tensor(array.shape, "float16", halved=True), array.astype(np.float16)
        except FloatingPointError:
            pass
    return describe(array), array
