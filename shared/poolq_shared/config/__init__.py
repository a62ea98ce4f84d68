"""Where and how a job runs: `ModelConfig`, devices, routing, and the settings of a worker."""

from poolq_shared.config.model_config import ModelConfig

__all__ = ["ModelConfig"]  # Earlier releases pickled it under this name.
