"""Which files a worker may open: those under its `--allow` folders, once links are resolved."""

import os
import stat
from collections.abc import Callable, Iterable
from functools import lru_cache

Stamp = tuple[int, int]  # A file's size, and its time of change in nanoseconds.


def real_path(path: str | os.PathLike[str]) -> str:
    """The path with its links resolved. Asking the kernel takes a tenth of `realpath`'s time."""
    try:
        descriptor = os.open(path, os.O_PATH | os.O_CLOEXEC)
    except OSError:
        return real_path_by_folder(path, real_path)  # Most outputs do not exist yet.
    except ValueError:  # It holds a NUL, and so names no file.
        return ""
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return os.path.realpath(path)
    finally:
        os.close(descriptor)


def real_path_by_folder(path: str | os.PathLike[str], real_folder: Callable[[str], str]) -> str:
    """As `real_path`, for a file that need not exist. `real_folder` may be a cached `real_path`."""
    folder, name = os.path.split(path)
    if name in ("", ".", "..") or os.path.islink(path):
        return os.path.realpath(path)
    return os.path.join(real_folder(folder or "."), name)


def is_allowed(real: str, folders: Iterable[str]) -> bool:
    """Both the path and the folders must have their links resolved."""
    return real.startswith(_prefixes(tuple(folders)))


@lru_cache(maxsize=64)
def _prefixes(folders: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(folder.rstrip("/") + "/" for folder in folders)


def stamp_of(path: str | os.PathLike[str]) -> Stamp:
    """Tells a file from an earlier version of itself, and from its namesake on another host."""
    return history_of(path)[0]


def history_of(path: str | os.PathLike[str]) -> tuple[Stamp, int]:
    """The stamp, and the time of the inode's last change, which no copy or `touch` can put back.

    A folder has the size of all its files, and the times of the latest.
    """
    status = os.stat(path)
    if not stat.S_ISDIR(status.st_mode):
        return (status.st_size, status.st_mtime_ns), status.st_ctime_ns
    size = changed = touched = 0
    for folder, _, names in os.walk(path):
        for name in names:
            status = os.stat(f"{folder}/{name}")
            size += status.st_size
            changed, touched = max(changed, status.st_mtime_ns), max(touched, status.st_ctime_ns)
    return (size, changed), touched
