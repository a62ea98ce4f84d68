"""The files that a worker opens itself, when only their paths travel."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

from msgspec.structs import replace

from poolq_shared import formats
from poolq_shared.arrays import boxes
from poolq_shared.arrays.dtypes import Array, native
from poolq_shared.errors import OutOfBounds, PoolqError
from poolq_shared.formats.interface import Source
from poolq_shared.host import threads
from poolq_shared.outputs.target import Target
from poolq_shared.storage import check_unchanged, remote_store, store_of
from poolq_shared.storage.interface import OBJECT, changed
from poolq_shared.storage.locations import (
    HIDDEN,
    WEB_SCHEMES,
    Url,
    as_url,
    is_allowed,
    locate,
)
from poolq_shared.storage.paths import real_path
from poolq_shared.storage.remote import HEAD_BYTES, REQUESTS
from poolq_shared.tiling.blueprint import Part
from poolq_shared.wire.messages import JobSpec
from poolq_worker.run.work import Work

# A file or an object of this size is read whole, at once.
SMALL_BYTES = 2**22


def allowed(name: bytes, folders: Sequence[str], *, anonymous: bool = False) -> str | Url:
    """The real path, or the URL, if this worker may open it."""
    text = os.fsdecode(name)
    url = None if text.startswith("/") else as_url(text, anonymous=anonymous)
    real = url if isinstance(url, Url) else real_path(text)
    if not is_allowed(str(real), folders):
        raise OutOfBounds(
            f"{url or text} is outside the folders of the worker on {socket.gethostname()} "
            f"({', '.join(folders) or 'none'}); start it with --allow"
        )
    return real


def real_folder(folders: Sequence[str], name: bytes) -> bytes:
    """With a slash at its end. Empty unless it is on a disk, and this worker may open all of it."""
    real = real_path(os.fsdecode(name)) if name.startswith(b"/") else ""
    return os.fsencode(os.path.join(real, "")) if real and is_allowed(real, folders) else b""


def check_target(
    target: Target, folders: Sequence[str], check: Callable[..., object] = allowed
) -> None:
    check(target.path, folders)
    check(os.path.join(os.path.dirname(target.path), os.fsencode(HIDDEN)), folders)


def of_part(spec: JobSpec, part: Part | None, key: str = "") -> JobSpec:
    """As if the job were on one of its files, or on one image of its dataset."""
    if part is not None:
        spec = replace(
            spec, source=part.name, stamp=part.version.stamp, history=part.version[2:], tiling=None
        )
    return replace(spec, key=key) if key else spec


def check_source(spec: JobSpec, folders: Sequence[str]) -> None:
    """Call it after the last read of the job's files, and before anything is published."""
    if spec.tiling is not None and (parts := spec.tiling.decoded().parts):
        at_once = store_of(locate(parts[0].name)).threads
        threads.each(lambda part: check_source(of_part(spec, part), folders), parts, at_once)
        return
    is_path = spec.source.startswith(b"/")  # Nothing is opened, so its links need no second look.
    place = (
        os.fsdecode(spec.source)
        if is_path
        else allowed(spec.source, folders, anonymous=spec.anonymous)
    )
    if isinstance(place, Url) and place.scheme in WEB_SCHEMES:  # Its redirects must be allowed too.
        if spec.version.inode == OBJECT:
            _fetch(place, spec, 1, folders)
    else:
        check_unchanged(place, spec.version)


def fetch_small_objects(work: Work, specs: Sequence[JobSpec]) -> None:
    """Fetches a pack's objects all at once, or the start of those that hold other arrays too."""

    def fetch(spec: JobSpec) -> None:
        with suppress(PoolqError):  # Opening it meets that again.
            if isinstance(url := allowed(spec.source, work.allow, anonymous=spec.anonymous), Url):
                size = spec.version.size if spec.version.size <= SMALL_BYTES else HEAD_BYTES
                work.fetched[spec.index] = _fetch(url, spec, size, work.allow)

    wanted = [s for s in specs if s.history and s.history[1] == OBJECT and s.tile is None]
    threads.each(fetch, wanted, REQUESTS)


def _fetch(url: Url, spec: JobSpec, size: int, folders: Sequence[str]) -> Url:
    url = remote_store(url).look(url, size, folders)
    if not url.known or not spec.version.matches(url.known.version):
        raise changed(url)
    return url


def open_input(
    work: Work, spec: JobSpec, other: str | None = None, *, needs_key: bool = False
) -> AbstractContextManager[Source]:
    return formats.open_path(
        work.fetched.get(spec.index) or allowed(spec.source, work.allow, anonymous=spec.anonymous),
        other or spec.key,
        labels=work.pooling.mode == "mode",
        within=work.allow,
        version=spec.version,
        memory=work.memory,
        is_literal=work.format == 1,
        needs_key=needs_key,
        often=spec.tile is not None,
        mapped=True,  # If the file is cut short meanwhile, only this slot dies, and is replaced.
    )


def read_input(work: Work, spec: JobSpec) -> Array:
    with open_input(work, spec) as source:
        return source.read(boxes.whole(source.shape)).astype(native(source.dtype), copy=False)
