"""Compiled kernels on disk, one file each. A missing, damaged or read-only cache only costs time.

A file appears whole or not at all, and starts with a checksum of its key and content.
"""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

# At about 30 KB each, 15 MB: many times the kernels that one project uses.
MAX_ENTRIES = 512

_CHECKSUM_BYTES = 32


def read(key: str) -> bytes | None:
    try:
        path = _folder() / f"{key}.kernel"
        with path.open("rb") as file:
            # An entry is code, so one that another ordinary user could have planted is not run.
            if os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
                return None
            content = file.read()
    except (OSError, RuntimeError):
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, payload):
        return None
    with suppress(OSError):
        os.utime(path)
    return payload


def write(key: str, payload: bytes) -> None:
    """Stores an entry, and drops those that were used longest ago."""
    with suppress(OSError, RuntimeError):
        folder = _folder()
        folder.mkdir(parents=True, exist_ok=True)
        # The draft has an entry's suffix, so one that a crash leaves is dropped in its turn.
        draft = folder / f"draft-{uuid.uuid4().hex}.kernel"
        draft.touch(0o644)
        draft.write_bytes(_checksum(key, payload) + payload)
        draft.replace(folder / f"{key}.kernel")
        for path in sorted(folder.glob("*.kernel"), key=_last_used)[:-MAX_ENTRIES]:
            path.unlink(missing_ok=True)


def _folder() -> Path:
    """Raises RuntimeError for a user with no home."""
    if root := os.environ.get("POOLQ_CACHE_DIR"):
        return Path(root, "kernels")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "poolq", "kernels")


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _last_used(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0
