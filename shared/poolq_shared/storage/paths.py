"""Which files a worker may open: those under its `--allow` folders, once links are resolved."""

import os
from collections.abc import Callable, Iterable
from functools import lru_cache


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


def open_without_waiting(path: str | os.PathLike[str], flags: int) -> int:
    """An opener that returns at once for a named pipe too."""
    return os.open(path, flags | os.O_NONBLOCK, 0o666)
