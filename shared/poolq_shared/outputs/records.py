"""Output files. Each appears whole or not at all, with a record of how poolq made it.

Records, drafts and unfinished work lie in a hidden folder beside the output. A record names the
output's size and time of change, so a file that someone else wrote or edited is never taken for
poolq's. It is appended before the output is renamed into place, so no kill can part the two.
"""

import errno
import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from poolq_shared import formats
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import GeneralError, PoolqError
from poolq_shared.outputs.target import Target
from poolq_shared.storage.paths import open_without_waiting
from poolq_shared.storage.versions import version_of

HIDDEN = ".poolq"
UP_TO_DATE = "the output was up to date"


class _Record(msgspec.Struct):
    """One line of JSON. A stored format: a field may be added with a default."""

    format: int
    recipe: str
    size: int
    mtime_ns: int


_FORMAT = 1
_decode = msgspec.json.Decoder(_Record).decode


def private(path: Path, ending: str) -> Path:
    """A name in the hidden folder that belongs to this output. Its own name could be too long."""
    digest = hashlib.blake2b(os.fsencode(path.name), digest_size=10).hexdigest()
    return path.parent.joinpath(HIDDEN, f"{digest}.{ending}")


def recipe_of(path: Path) -> str | None:
    """The digest of what poolq made this output from. None if it is missing, or not poolq's."""
    try:
        stamp = version_of(path).stamp
        lines = _read_records(path)
    except (OSError, ValueError):
        return None
    for line in reversed(lines):
        with suppress(msgspec.DecodeError, UnicodeDecodeError):  # A full disk may have cut it.
            record = _decode(line)
            if (record.format, record.size, record.mtime_ns) == (_FORMAT, *stamp):
                return record.recipe
    return None


def is_current(target: Target) -> bool:
    return recipe_of(target.file) == target.recipe


def check_free(path: Path, *, overwrite: bool) -> None:
    """Raises unless poolq may write here."""
    if not os.path.lexists(path):
        return
    if not overwrite and recipe_of(path) is None:
        raise GeneralError(
            f"{path} exists, and is not as poolq wrote it; choose another output, or allow "
            "overwrite (--overwrite)"
        )
    with writing(path):
        if path.is_dir() and not formats.is_zarr_folder(path) and any(path.iterdir()):
            raise GeneralError(f"{path} is a folder of other files; choose another output")


def write(target: Target, arrays: Sequence[Array]) -> None:
    draft = private(target.file, f"{secrets.token_hex(8)}.partial")
    write_draft(draft, target, arrays)
    try:
        publish(draft, target)
    finally:
        remove(draft)


def write_draft(
    draft: Path, target: Target, arrays: Sequence[Array], replacing: Iterable[Path] = ()
) -> None:
    """Writes what is to become the output, after removing earlier drafts of it."""
    with writing(target.file):
        draft.parent.mkdir(parents=True, exist_ok=True)
        for earlier in (*replacing, draft):
            remove(earlier)
        try:
            formats.write_as(draft, target.file, arrays, target.metadata)
        except BaseException:
            remove(draft)
            raise


def publish(draft: Path, target: Target) -> None:
    """Does nothing if another run of the same job has just published it."""
    path = target.file
    with locked(path) as records:
        if exists := os.path.lexists(path):
            if (recipe := recipe_of(path)) == target.recipe:
                return
            check_free(path, overwrite=target.overwrite or recipe is not None)
        records.write(
            b"\n" + msgspec.json.encode(_Record(_FORMAT, target.recipe, *version_of(draft).stamp))
        )
        if exists and (draft.is_dir() or path.is_dir()):
            _swap(draft, path)
        else:
            draft.replace(path)


@contextmanager
def locked(path: Path) -> Iterator[BinaryIO]:
    """Opens an output's records, which keeps other runs from beginning or publishing it."""
    with writing(path), open(private(path, "jsonl"), "ab", 0, opener=_open_own) as records:
        with suppress(OSError):  # Not every file system has locks.
            fcntl.flock(records, fcntl.LOCK_EX)
        yield records


def _swap(draft: Path, path: Path) -> None:
    """No rename replaces a folder."""
    remove(old := private(path, "old"))
    path.rename(old)
    try:
        draft.rename(path)
    except OSError:
        old.rename(path)
        raise
    remove(old)


def remove(path: Path) -> None:
    """Removes one of poolq's private files or folders, if it is there."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or str(error)
        if any(os.strerror(code) in reason for code in (errno.ENOSPC, errno.EDQUOT)):
            reason += (
                f"; the disk is full. {path.parent / HIDDEN} holds any partial work: free some "
                "space and run the same command to carry on, or delete that folder"
            )
        raise GeneralError(f"{path} cannot be written: {reason}") from error


def own(path: Path) -> Path:
    """A path in a hidden folder, unless a link there leads it somewhere else."""
    for part in (path, *path.parents):
        if part.name == HIDDEN:
            break
        if os.path.islink(part):
            raise OSError(f"{part} is a link, which poolq did not make; remove it")
    return path


def _open_own(path: str, flags: int) -> int:
    return open_without_waiting(own(Path(path)), flags | os.O_NOFOLLOW)


def _read_records(path: Path) -> list[bytes]:
    with open(private(path, "jsonl"), "rb", opener=_open_own) as file:
        return (file.read() or b"").splitlines()


@contextmanager
def unless_done(target: Target) -> Iterator[None]:
    """Another run of the same job may publish the output, and remove the work, at any moment."""
    try:
        yield
    except PoolqError:
        if not is_done(target):
            raise


def is_done(target: Target) -> bool:
    """Whether the output is up to date. If so, this clears what a kill may have left behind."""
    if done := os.path.lexists(target.path) and is_current(target):
        remove(private(target.file, "work"))
    return done
