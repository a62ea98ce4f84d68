"""Lets CuPy run where it cannot keep its own kernels on disk."""

import os
from contextlib import suppress
from pathlib import Path


def spare_read_only_home() -> None:
    """Must precede CuPy's import, which fails if it cannot make the folder of its cache."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("CUPY_CACHE_DIR") or Path.home() / ".cupy" / "kernel_cache")
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return
    # CuPy then never opens the folder, so any that exists will do.
    os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=str(Path(__file__).parent))
