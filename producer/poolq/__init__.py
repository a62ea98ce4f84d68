"""poolq pools tensors in bulk, through a job queue or in this process."""

from poolq.direct import pool
from poolq_shared.pooling import Pooling

__all__ = ["Pooling", "pool"]
