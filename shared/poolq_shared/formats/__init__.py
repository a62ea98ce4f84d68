"""Reads and writes arrays in files. A format is a module with `open_source` and `write`."""

import io
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, cast

from poolq_shared.dtypes import Array
from poolq_shared.errors import (
    GeneralError,
    NetworkNotRead,
    NotAllocated,
    NotFound,
    ParameterMismatch,
    PoolqError,
    Unsupported,
)
from poolq_shared.formats.interface import Format, Source

_BY_SUFFIX = {
    ".npy": "npy",
    ".npz": "npz",
    **dict.fromkeys((".png", ".jpg", ".jpeg"), "image"),
    **dict.fromkeys((".tif", ".tiff"), "tiff"),
    **dict.fromkeys((".h5", ".hdf5"), "hdf5"),
}
_BY_SIGNATURE = {
    b"\x93NUMPY": "npy",
    b"PK": "npz",
    **dict.fromkeys((b"\x89PNG", b"\xff\xd8\xff"), "image"),
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "tiff"),
    b"\x89HDF": "hdf5",
}


def is_known(path: Path) -> bool:
    return path.suffix.lower() in _BY_SUFFIX


def is_picture(path: Path) -> bool:
    return _BY_SUFFIX.get(path.suffix.lower()) == "image"


def format_for(path: Path) -> Format:
    """The format that a file of this name is written in."""
    if not is_known(path):
        raise Unsupported(f"{path}: poolq writes {', '.join(_BY_SUFFIX)}; use one of these endings")
    return _load(_BY_SUFFIX[path.suffix.lower()])


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns whatever a format's library raises into an error that names the file."""
    try:
        yield
    except PoolqError as error:
        raise type(error)(f"{name}: {error.message}") from error
    except FileNotFoundError as error:
        raise NotFound(f"{name}: there is no such file") from error
    except MemoryError as error:
        raise NotAllocated(f"{name}: out of memory: {error}") from error
    except Exception as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise NetworkNotRead(f"{name} cannot be read: {reason}") from error


def load(path: Path, key: str | None = None) -> Array:
    with reading(path), path.open("rb") as file:
        return open_source(file, key).read()


def seekable(file: Any) -> BinaryIO:
    """An open file that can seek. A pipe is read into memory."""
    if not isinstance(file.read(0), bytes):
        raise ParameterMismatch('the file is open as text; open it with "rb"')
    return cast(BinaryIO, file) if file.seekable() else io.BytesIO(file.read())


def open_source(file: BinaryIO, key: str | None) -> Source:
    """Reads the header of a seekable file. Its first bytes tell its format, whatever its name."""
    start = file.tell()
    head = file.read(8)
    file.seek(start)
    for signature, name in _BY_SIGNATURE.items():
        if head.startswith(signature):
            return _load(name).open_source(file, key)
    raise NetworkNotRead(
        f"the file is {'not' if head else 'empty, not'} .npy, .npz, PNG, JPEG, TIFF or HDF5"
    )


def write(path: Path, arrays: Sequence[Array], *, overwrite: bool) -> None:
    """Writes a file that appears whole or not at all."""
    draft = draft_beside(path, secrets.token_hex(8))
    write_draft(draft, path, arrays)
    try:
        publish(draft, path, overwrite=overwrite)
    finally:
        draft.unlink(missing_ok=True)


def draft_beside(path: Path, tag: str) -> Path:
    return path.with_name(f".poolq-{tag}.partial")


def write_draft(
    draft: Path, path: Path, arrays: Sequence[Array], replacing: Iterable[Path] = ()
) -> None:
    """Writes what is to become `path`, after removing earlier drafts of it."""
    with writing(path):
        draft.parent.mkdir(parents=True, exist_ok=True)
        for earlier in replacing:
            earlier.unlink(missing_ok=True)
        try:
            with draft.open("w+b") as file:
                format_for(path).write(file, path.suffix.lower(), arrays)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise


def publish(draft: Path, path: Path, *, overwrite: bool) -> None:
    check_free(path, overwrite=overwrite)
    with writing(path):
        draft.replace(path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GeneralError(f"{path} cannot be written: {error.strerror or error}") from error


def check_free(path: Path, *, overwrite: bool) -> None:
    if not overwrite and os.path.lexists(path):
        raise GeneralError(
            f"{path} exists; choose another output, or allow overwrite (--overwrite)"
        )


def _load(name: str) -> Format:
    try:
        return import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        raise Unsupported(
            f"{name.upper()} files need {error.name}; "
            'install poolq with its formats extra, as in: pip install ".[formats]"'
        ) from error
