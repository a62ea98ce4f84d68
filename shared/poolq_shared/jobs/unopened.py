"""Jobs on small files and objects, which only their worker opens."""

import math
import os
import stat
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from poolq_shared import formats
from poolq_shared.arrays.dtypes import DTYPES
from poolq_shared.config.model_config import ModelConfig
from poolq_shared.config.volume_options import NO_OPTIONS
from poolq_shared.formats.metadata import NO_METADATA
from poolq_shared.jobs.arguments import Arguments
from poolq_shared.jobs.input_files import File, find
from poolq_shared.jobs.recipe import settings_digest
from poolq_shared.jobs.runners import Runners
from poolq_shared.outputs import records
from poolq_shared.outputs.matrix import Matrix
from poolq_shared.outputs.target import (
    RELEASED_RECIPE_LENGTH,
    TEXTS,
    Row,
    Target,
    recipe_by_name,
    stored_path,
)
from poolq_shared.pooling.pooling import AUTO
from poolq_shared.storage import real_of
from poolq_shared.storage.locations import Url
from poolq_shared.storage.paths import real_path
from poolq_shared.wire.messages import Follower, JobSpec, encode_poolings

# A job on a larger file may have to be spread over the fleet, which takes its header.
_LARGEST_BYTES = 2**25
# After so many, it asks again which folders the workers may open.
_FRESH_JOBS = 256
# A guess at how much smaller than its file an output is, where little depends on it.
_SHRINKS_BY = 8

_Version = tuple[int, int, int, int]  # A million files would notice the making of a `Version`.
_settings_of = attrgetter("pooling", "siblings", "keys", "levels", "options")


def can_stay_unopened(arguments: Arguments, runners: Runners) -> bool:
    """Of an object. Its store must have listed it."""
    url = arguments.x
    if not isinstance(url, Url) or not url.known or url.known.version.size > _LARGEST_BYTES:
        return False
    return _is_plain(arguments) and File(url, url.known.real, url.known.version).is_open_to(runners)


def _is_plain(arguments: Arguments) -> bool:
    return (
        not (arguments.has_arrays or arguments.levels)
        and arguments.options == NO_OPTIONS
        and arguments.pooling.kernel != AUTO
    )


class Unopened:
    """Describes the jobs of a batch. It is a hot path, so it keeps what they share."""

    def __init__(self, config: ModelConfig, runners: Runners, stack: Matrix | None) -> None:
        self._config, self._runners, self._stack = config, runners, stack
        self._like: tuple[object, ...] = ()
        self.settings = self._poolings = self._out = b""
        self._row_bytes = self._fresh_until = 0
        self._folder = lru_cache(maxsize=4096)(self._real_folder)

    def describe(self, index: int, arguments: Arguments) -> tuple[JobSpec, int, bool] | None:
        """Its spec, about its output's bytes, and whether it is done. None if it must be opened."""
        if index >= self._fresh_until:
            self._folder.cache_clear()
            self._fresh_until = index + _FRESH_JOBS
        if arguments.has_arrays:
            return None
        if (like := _settings_of(arguments)) != self._like:
            if not _is_plain(arguments):
                return None
            self._like, self.settings = like, settings_digest(arguments, self._config)
            self._poolings = encode_poolings(arguments.siblings)
        x, key, row = arguments.x, arguments.key, arguments.row
        is_url = type(x) is Url
        found = self._find_object(arguments) if is_url else self._find_file(stored_path(x))
        if not found:
            return None
        source, real, version = found
        spec = JobSpec(index, None, None, None, source, key, version[:2], is_url and x.anonymous)
        spec.history, spec.keys, spec.poolings = version[2:], arguments.keys, self._poolings
        if row is not None:
            return self._with_row(spec, arguments, row, real, version)
        if (out := arguments.out) is None:
            return spec, version[0], False
        formats.format_for(out)
        there = records.check_free(out, overwrite=arguments.overwrite)
        if len(there or "") == RELEASED_RECIPE_LENGTH:
            return None
        recipe = recipe_by_name(self.settings, real, version, key)
        by_worker = self._runners.can_write(out, real_of(out))  # Then Redis needs no room for it.
        spec.target = Target(stored_path(out), arguments.overwrite, by_worker, recipe)
        return spec, version[0] // _SHRINKS_BY if by_worker else version[0], there == recipe

    def followers(self, inputs: Sequence[Any], first: int) -> Iterator[Follower]:
        """Of the row that was described last. It stops at an input that needs `describe`."""
        if self._stack is None or self._stack.has_rows:
            return
        for index in range(first, min(len(inputs), first + _FRESH_JOBS)):
            if type(x := inputs[index]) not in TEXTS or b":/" in (name := stored_path(x)):
                return
            if (found := self._find_file(name)) is None:
                return
            yield name, *found

    def _with_row(
        self, spec: JobSpec, arguments: Arguments, row: Row, real: bytes, version: _Version
    ) -> tuple[JobSpec, int, bool] | None:
        if (stack := self._stack) is None or (kind := stack.kind) is None:
            return None
        if not self._row_bytes:
            self._out = stored_path(arguments.out or b"")
            self._row_bytes = math.prod(kind.shape) * DTYPES[kind.dtype].itemsize
        recipe = recipe_by_name(self.settings, real, version, spec.key)
        row = replace(row, shape=kind[0], dtype=kind[1])
        target = spec.target = Target(
            self._out, arguments.overwrite, False, recipe, NO_METADATA, row
        )
        size = version[0] // _SHRINKS_BY if row.concat else self._row_bytes
        if not stack.has_rows:
            return spec, size, False
        spec.target = (held := stack.held(target)) or target
        return (spec, size, bool(held)) if held or not stack.has_released_rows else None

    def _find_object(self, arguments: Arguments) -> tuple[bytes, bytes, _Version] | None:
        if not can_stay_unopened(arguments, self._runners) or (file := find(arguments.x)) is None:
            return None
        return stored_path(arguments.x), stored_path(arguments.x), file.version

    def _find_file(self, name: bytes) -> tuple[bytes, bytes, _Version] | None:
        """Its path, its real path and its version, if it is a small file that workers may open."""
        at = name.rfind(b"/") + 1
        try:
            if (above := self._folder(name[:at])) is None:
                return None
            status, last = os.lstat(name), name[at:]
            real = above[1] + last
            if not stat.S_ISREG(status.st_mode):
                status, real = os.stat(name), os.fsencode(target := real_path(os.fsdecode(name)))
                if not (stat.S_ISREG(status.st_mode) and self._runners.can_open(target)):
                    return None
        except (OSError, ValueError):
            return None
        if status.st_size > _LARGEST_BYTES:
            return None
        version = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
        return above[0] + last, real, version

    def _real_folder(self, folder: bytes) -> tuple[bytes, bytes] | None:
        """Its absolute path and its real one, each with a slash at the end."""
        real = real_path(name := os.path.join(os.getcwd(), os.fsdecode(folder)))
        if not self._runners.can_open(real):
            return None
        return os.fsencode(name), os.fsencode(os.path.join(real, ""))
