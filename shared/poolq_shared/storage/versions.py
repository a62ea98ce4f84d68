"""Tells whether a file or a folder is still what it was."""

import os
import socket
import stat
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from poolq_shared.errors import NotFound

Stamp = tuple[int, int]  # A size, and a time of change in nanoseconds.


class Version(NamedTuple):
    """A folder has the size of all its files, and the times of the latest."""

    size: int
    modified_ns: int
    # Its inode's last change, which no copy or `touch` can put back. A copy of it on another host
    # has another inode, and is known by its stamp alone.
    touched_ns: int = 0
    inode: int = 0

    @property
    def stamp(self) -> Stamp:
        return self.size, self.modified_ns

    def matches(self, now: "Version") -> bool:
        return self[:2] == now[:2] and (
            self.inode != now.inode or self.touched_ns == now.touched_ns
        )


def version_in(status: os.stat_result) -> Version:
    return Version(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def version_of(path: str | os.PathLike[str]) -> Version:
    root = os.stat(path)
    if not stat.S_ISDIR(root.st_mode):
        return version_in(root)
    size, modified, touched = 0, 0, root.st_ctime_ns
    folders, seen = [os.fspath(path)], {(root.st_dev, root.st_ino)}
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                status = entry.stat()
                touched = max(touched, status.st_ctime_ns)
                if not stat.S_ISDIR(status.st_mode):
                    size, modified = size + status.st_size, max(modified, status.st_mtime_ns)
                elif (identity := (status.st_dev, status.st_ino)) not in seen:  # Links can loop.
                    seen.add(identity)
                    folders.append(entry.path)
    return Version(size, modified, touched, root.st_ino)


def check_unchanged(path: str | os.PathLike[str], version: Version) -> None:
    """For a folder this looks at every file, so it is done once a job and not once a tile."""
    with suppress(OSError):
        if version.matches(version_of(path)):
            return
    raise changed(path)


def changed(path: str | os.PathLike[str]) -> NotFound:
    return NotFound(
        f"{path} has changed since its job was submitted, or is missing on "
        f"{socket.gethostname()}; submit the job again, or share the folder with that host"
    )


class FolderWatch:
    """Vouches for each read of a folder, without looking at all of it.

    An edit shows in the folder's version for good. But a mount that drops out, or a parent that
    is moved, can come back with no trace. Tiles that were read meanwhile would be kept as good.
    """

    def __init__(self, root: Path, version: Version) -> None:
        self._root, self._version = root, version
        self._trusted: set[tuple[int, int, int]] = set()

    def found(self) -> None:
        """Call it after a file was read."""
        try:
            status = self._root.stat()
        except OSError:
            raise changed(self._root) from None
        if status.st_ino != self._version.inode:
            _check_copy(self._root, self._version, status.st_ino, status.st_ctime_ns)

    def missed(self, path: Path) -> None:
        """Raises unless the folder lacked this file from the start."""
        self.found()
        above = next(parent for parent in path.parents if os.path.lexists(parent))
        try:
            status = above.stat()
            identity = status.st_dev, status.st_ino, status.st_ctime_ns
            if identity not in self._trusted:
                # A mount that has gone leaves an empty folder.
                if status.st_ctime_ns > self._version.touched_ns or not any(above.iterdir()):
                    check_unchanged(self._root, self._version)
                self._trusted.add(identity)
        except OSError:
            raise changed(self._root) from None


@lru_cache(maxsize=256)
def _check_copy(root: Path, version: Version, *identity: int) -> None:
    check_unchanged(root, version)
