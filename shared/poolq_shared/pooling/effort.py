"""Whether work is worth a GPU, or a compiled kernel. docs/performance.md has the measurements."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from poolq_shared.pooling.pooling import Pooling

# Up to this many taps for each element, a CPU pools a file about as fast as it is read.
_LIGHT_TAPS = 64
# What one tap costs a CPU, as a multiple of a max's.
_POWER_COST, _VOTE_COST = 16, 8
# A CPU has no vectors for the mode of a larger window.
_VOTED_TAPS = 27

_repeats = ContextVar("repeats", default=1)


def repeats() -> int:
    """How many times the pooling at hand, or one like it, is still to be done here."""
    return _repeats.get()


@contextmanager
def first_of(count: int) -> Iterator[None]:
    """Says that what this thread does within is the first of so many alike."""
    token = _repeats.set(repeats() * count)
    try:
        yield
    finally:
        _repeats.reset(token)


def pays_on_gpu(pooling: Pooling) -> bool:
    is_power = pooling.mode in ("lp", "gem") and pooling.p not in (None, 1, 2, 3)
    cost = _POWER_COST if is_power else _VOTE_COST if pooling.mode == "mode" else 1
    taps, steps = _window(pooling)
    return cost * taps / steps > _LIGHT_TAPS or (pooling.mode == "mode" and taps > _VOTED_TAPS)


def _window(pooling: Pooling) -> tuple[int, int]:
    """Its taps, and the elements for each window. One number is taken to be for two axes."""
    kernel, stride = pooling.kernel, pooling.stride or pooling.kernel
    if not isinstance(kernel, int | tuple) or not isinstance(stride, int | tuple):
        return 1, 1
    rank = max(len(each) if isinstance(each, tuple) else 0 for each in (kernel, stride)) or 2
    taps, steps = (n**rank if isinstance(n, int) else math.prod(n) for n in (kernel, stride))
    return taps, steps
