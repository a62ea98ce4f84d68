"""Opens a path or a file as a `Source` whose every error names it."""

import io
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

from poolq_shared.arrays.boxes import Box, whole
from poolq_shared.arrays.dtypes import Array
from poolq_shared.errors import (
    NetworkNotRead,
    NotAllocated,
    NotFound,
    ParameterMismatch,
    PoolqError,
)
from poolq_shared.formats import catalog, npy
from poolq_shared.formats.interface import Request, Source


def open_path(
    path: Path | str,
    key: str | None = None,
    *,
    labels: bool = False,
    within: Sequence[str] | None = None,
) -> AbstractContextManager[Source]:
    """Reads the header of a file or a Zarr folder.

    With `labels`, a picture with a palette gives its numbers and not its colours. Nothing inside a
    Zarr folder may lead outside the real folders `within`; `path` itself is the caller's to check.
    """

    def start(request: Request) -> Source:
        try:
            file = io.FileIO(path)
        except IsADirectoryError:
            if not catalog.is_zarr_folder(Path(path)):
                raise NetworkNotRead("the folder is not a Zarr array or group") from None
            return cast(Source, catalog.module("zarr").open_folder(Path(path), key, within))
        request.on_close(file.close)
        if (source := npy.open_quickly(file)) is not None:
            return source
        stream = io.BufferedReader(file) if file.seekable() else io.BytesIO(file.read())
        request.on_close(stream.close)
        return catalog.reader_for(stream).open_source(stream, request)

    return _Opened(path, start, key, labels)


def open_file(
    file: Any, key: str | None = None, *, labels: bool = False
) -> AbstractContextManager[Source]:
    """Reads from an open file's position. The file stays open, and returns there if it can seek."""

    def start(request: Request) -> Source:
        stream = seekable(file)
        position = stream.tell()
        request.on_close(lambda: stream.closed or stream.seek(position))
        reader = catalog.reader_for(stream)
        if position and reader is not catalog.module("npy"):
            # The other formats count their offsets from the start of the file.
            stream_from_here = io.BytesIO(stream.read())
            return reader.open_source(stream_from_here, request)
        return reader.open_source(stream, request)

    name = getattr(file, "name", None)
    return _Opened(name if isinstance(name, str | Path) else "the open file", start, key, labels)


def load(path: Path, key: str | None = None) -> Array:
    """The whole array, which outlives the file. A large one may be a read-only map."""
    with open_path(path, key) as source:
        return source.read(whole(source.shape))


def seekable(file: Any) -> BinaryIO:
    """An open file that can seek. A pipe is read into memory."""
    if not isinstance(file.read(0), bytes):
        raise ParameterMismatch('the file is open as text; open it with "rb"')
    return cast(BinaryIO, file) if file.seekable() else io.BytesIO(file.read())


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns whatever a format's library raises into an error that names the file."""
    try:
        yield
    except Exception as error:
        raise named(name, error) from error


class _Opened:
    """A class with plain `try`s, since generators would double the cost of a small file."""

    def __init__(
        self, name: object, start: Callable[[Request], Source], key: str | None, labels: bool
    ) -> None:
        self._name, self._start = name, start
        self._closers: list[Callable[[], object]] = []
        self._request = Request(key, labels, self._closers.append)

    def __enter__(self) -> Source:
        name, lock = self._name, threading.Lock()
        try:
            source = self._start(self._request)
        except BaseException as error:
            self.__exit__()
            if isinstance(error, Exception):
                raise named(name, error) from error
            raise

        def read(box: Box) -> Array:
            try:
                with lock:  # A file has one position.
                    return source.read(box)
            except Exception as error:
                raise named(name, error) from error

        return Source(source.shape, source.dtype, read, source.meaning, source.chunks)

    def __exit__(self, *_: object) -> None:
        while self._closers:
            self._closers.pop()()


def named(name: object, error: Exception) -> PoolqError:
    if isinstance(error, PoolqError):
        return type(error)(f"{name}: {error.message}")
    if isinstance(error, FileNotFoundError):
        return NotFound(f"{name}: there is no such file")
    if isinstance(error, MemoryError):
        return NotAllocated(f"{name}: out of memory: {error}")
    reason = error.strerror if isinstance(error, OSError) and error.strerror else error
    return NetworkNotRead(f"{name} cannot be read: {reason}")
