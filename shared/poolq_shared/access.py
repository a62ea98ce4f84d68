"""Which files a worker may open: those under its `--allow` folders, once links are resolved."""

import os
from collections.abc import Iterable

from poolq_shared.messages import Stamp


def is_allowed(real_path: str, folders: Iterable[str]) -> bool:
    """Both the path and the folders must have their links resolved."""
    return any(real_path.startswith(folder.rstrip("/") + "/") for folder in folders)


def stamp_of(path: str | os.PathLike[str]) -> Stamp:
    """Tells a file from an earlier version of itself, and from its namesake on another host."""
    status = os.stat(path)  # noqa: PTH116
    return status.st_size, status.st_mtime_ns
