"""What to compute: a `Pooling`, resolved to a `Plan`, and then to a `Problem`."""

from poolq_shared.pooling.pooling import Pooling

__all__ = ["Pooling"]  # Earlier releases pickled it under this name.
