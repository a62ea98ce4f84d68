"""Opens a path or a file as a `Source` whose every error names it."""

import io
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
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
    Unsupported,
)
from poolq_shared.formats import catalog, npy, raw
from poolq_shared.formats.dataset import Dataset
from poolq_shared.formats.interface import NoSuchKey, ReadOptions, Source, no_such_key
from poolq_shared.storage import is_zarr_folder, store_of
from poolq_shared.storage.interface import Tree, Version
from poolq_shared.storage.locations import Location

# A chunk this large is decoded however little memory a request has.
ANY_CHUNK_BYTES = 2**26
# More than the slices under one tile.
_REMEMBERED_HEADERS = 512


def open_path(
    path: Location | str,
    key: str | None = None,
    *,
    labels: bool = False,
    within: Sequence[str] | None = None,
    version: Version | None = None,
    memory: int = sys.maxsize,
    mapped: bool = False,
    is_literal: bool = False,
    needs_key: bool = False,
    often: bool = False,
) -> AbstractContextManager[Source]:
    """Reads the header of a file or a Zarr folder, which must be at `version`.

    With `labels`, a picture with a palette gives its numbers and not its colours. No link in a Zarr
    folder, and no redirect, may lead outside the real folders `within`.
    The caller checks `path` itself.
    With `needs_key`, a file whose one array has no name does not ignore `key`.
    `mapped` allows memory maps, which end the process if their file is cut short.
    With `often`, the header of a file on a disk may be remembered from the last time.
    """

    def start(options: ReadOptions) -> Source:
        stream = store_of(path).open(path, version, within, mapped)
        if isinstance(stream, Tree):
            if isinstance(stream.root, Path) and not is_zarr_folder(stream.root):
                raise NetworkNotRead("the folder is not a Zarr array or group")
            return cast(Source, catalog.load(catalog.ZARR).open_folder(stream, key, needs_key))
        options.on_close(stream.close)
        remembered = None
        if isinstance(stream, io.FileIO):
            if not needs_key and (source := npy.open_quickly(stream)) is not None:
                return source
            stream = io.BufferedReader(stream)
            options.on_close(stream.close)
            if often and version is not None:
                remembered = _header(path, version, key, labels, is_literal, needs_key)
        if remembered:
            return _on_stream(remembered[0], stream)
        source = _format_of(stream, key, needs_key).code.open_source(stream, options)
        if remembered is not None and _is_plain_bytes(source, stream):
            remembered.append(source)
        return source

    return _Opened(path, start, key, labels, memory, is_literal)


def open_file(
    file: Any,
    key: str | None = None,
    *,
    labels: bool = False,
    memory: int = sys.maxsize,
    needs_key: bool = False,
) -> AbstractContextManager[Source]:
    """Reads from an open file's position. The file stays open, and returns there if it can seek."""

    def start(options: ReadOptions) -> Source:
        stream = _seekable(file)
        position = stream.tell()
        options.on_close(lambda: stream.closed or stream.seek(position))
        found = _format_of(stream, key, needs_key)
        if position and found is not catalog.NPY:  # The others count offsets from the file's start.
            return found.code.open_source(io.BytesIO(stream.read()), options)
        return found.code.open_source(stream, options)

    name = getattr(file, "name", None)
    return _Opened(
        name if isinstance(name, str | Path) else "the open file", start, key, labels, memory
    )


def open_dataset(path: Location | str, key: str | None, version: Version) -> Dataset | None:
    """None unless it is an OME-Zarr image, plate, well or collection."""
    try:
        if not isinstance(folder := store_of(path).open(path, version, None, False), Tree):
            folder.close()
            return None
        return cast(Dataset | None, catalog.load(catalog.ZARR).read_dataset(folder, key))
    except Exception as error:
        raise named(path, error) from error


def load(path: Location, key: str | None = None) -> Array:
    """The whole array, which outlives the file. A large one may be a read-only map."""
    with open_path(path, key, mapped=True) as source:
        return source.read(whole(source.shape))


def keys_in(path: Location | str, but: str) -> Collection[str]:
    """The names of a file's arrays, or none if `but` opens one."""
    try:
        with open_path(path, but):
            return ()
    except NoSuchKey as error:
        return cast(NoSuchKey, error.__cause__).names


@lru_cache(maxsize=_REMEMBERED_HEADERS)
def _header(*identity: object) -> list[Source]:
    """Empty until it is known. A TIFF's takes longer to read than a tile's part of the file."""
    return []


def _is_plain_bytes(source: Source, stream: BinaryIO) -> bool:
    """Only then does it need no reader of its format, and so outlive its stream."""
    read = source.read
    is_raw = isinstance(read, partial) and read.func is raw.read_box and not read.keywords
    return is_raw and cast(Any, read).args[0] is stream


def _on_stream(source: Source, stream: BinaryIO) -> Source:
    return source._replace(read=partial(raw.read_box, stream, *cast(Any, source.read).args[1:]))


def _format_of(stream: BinaryIO, key: str | None, needs_key: bool) -> catalog.Format:
    found = catalog.format_of(stream)
    if needs_key and not found.has_keys:
        raise no_such_key(key, (), f"a {found.title} file")
    return found


def _seekable(file: Any) -> BinaryIO:
    """An open file that can seek. A pipe is read into memory."""
    if not isinstance(file.read(0), bytes):
        raise ParameterMismatch('the file is open as text; open it with "rb"')
    return cast(BinaryIO, file) if file.seekable() else io.BytesIO(file.read())


class _Opened:
    """A class with plain `try`s, since generators would double the cost of a small file."""

    def __init__(
        self,
        name: object,
        start: Callable[[ReadOptions], Source],
        key: str | None,
        labels: bool,
        memory: int,
        is_literal: bool = False,
    ) -> None:
        self._name, self._start, self._memory = name, start, memory
        self._closers: list[Callable[[], object]] = []
        self._options = ReadOptions(key, labels, self._closers.append, is_literal)

    def __enter__(self) -> Source:
        name = self._name
        try:
            source = self._start(self._options)
        except BaseException as error:
            self.__exit__()
            if isinstance(error, Exception):
                raise named(name, error) from error
            raise

        return guarded(name, source, self._memory)

    def __exit__(self, *_: object) -> None:
        while self._closers:
            self._closers.pop()()


def guarded(name: object, source: Source, memory: int) -> Source:
    """The same, with its name in every error, and for any thread."""
    lock = threading.Lock()

    def read(box: Box) -> Array:
        try:
            if source.chunk_bytes > max(memory, ANY_CHUNK_BYTES):
                raise NotAllocated(
                    f"one of its chunks takes {source.chunk_bytes:,} bytes, and a request has "
                    f"{memory:,}; use smaller chunks, or give workers more --memory"
                )
            with lock:  # A file has one position.
                return source.read(box)
        except Exception as error:
            raise named(name, error) from error

    return Source(source.shape, source.dtype, read, *source[3:])


def named(name: object, error: Exception) -> PoolqError:
    if isinstance(error, PoolqError):
        is_named = error.message.startswith((f"{name} has changed", f"{name}: ", f"{name}/"))
        return type(error)(error.message if is_named else f"{name}: {error.message}")
    if isinstance(error, FileNotFoundError):
        return NotFound(f"{name}: there is no such file")
    if isinstance(error, NotImplementedError):
        return Unsupported(f"{name}: its encoding is not supported: {error}")
    if isinstance(error, MemoryError):
        return NotAllocated(f"{name}: out of memory: {error}")
    reason = error.strerror if isinstance(error, OSError) and error.strerror else error
    return NetworkNotRead(f"{name} cannot be read: {reason}")
