"""Which files a worker may open: those under its `--allow` folders, once links are resolved."""

import os
import stat
from collections.abc import Iterable

from poolq_shared.messages import Stamp


def is_allowed(real_path: str, folders: Iterable[str]) -> bool:
    """Both the path and the folders must have their links resolved."""
    return any(real_path.startswith(folder.rstrip("/") + "/") for folder in folders)


def stamp_of(path: str | os.PathLike[str]) -> Stamp:
    """Tells a file from an earlier version of itself, and from its namesake on another host.

    For a folder, it is the size of all its files and the time of the latest.
    """
    status = os.stat(path)  # noqa: PTH116
    if not stat.S_ISDIR(status.st_mode):
        return status.st_size, status.st_mtime_ns
    size = latest = 0
    for folder, _, names in os.walk(path):
        for name in names:
            status = os.stat(f"{folder}/{name}")  # noqa: PTH116
            size, latest = size + status.st_size, max(latest, status.st_mtime_ns)
    return size, latest
