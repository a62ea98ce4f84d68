"""The NumPy back end: complete, and ready without a compile."""

from poolq_worker.engine.numpy.backend import NumpyBackend

__all__ = ["NumpyBackend"]
