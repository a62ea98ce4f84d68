"""`Target`: the file that a job's output goes to. Requests hold it, so it is a stored format."""

import hashlib
import os
import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path, PosixPath
from typing import Annotated

import msgspec

from poolq_shared.arrays.boxes import Shape
from poolq_shared.config.volume_options import VolumeOptions
from poolq_shared.formats.metadata import NO_METADATA, Metadata
from poolq_shared.storage.locations import Location, Url, locate, private

Hex = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{1,64}\Z")]
# Of a recipe that depends on its input's header, as all of release 0.1.0's do. Others are shorter.
RELEASED_RECIPE_LENGTH = 32
RECIPE_BYTES = 15
# No system opens a longer path, and cutting one keeps a full pack within MAX_REQUEST_BYTES.
_LONGEST_PATH = 4200
_ENCODING = sys.getfilesystemencoding()
TEXTS = (str, PosixPath)  # Whose `str` is their name.


class Row(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A job's place in a stacked output."""

    position: int
    id: bytes
    shape: Shape = ()
    dtype: str = ""  # With `shape`, what a job that only its worker will open has to give.
    joins: str = ""  # For a retry: the recipe of the matrix whose rows it is added to.
    concat: bool = False  # Whether the first axis of its output counts rows.
    count: int = 1
    ids: bytes = b""  # Those that its file gives its rows, as `row_ids.py` packs them.
    source: bytes = b""  # For a table: its input as given, if that is not its id.
    columns: bytes = b""  # For a table: its manifest's own cells, as JSON.

    @property
    def is_blank(self) -> bool:
        """An input with no rows may be unable to tell their shape, and fits any stack."""
        return not self.count


class Target(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    path: bytes  # Empty for a row of a stack that is returned.
    overwrite: bool = False
    by_worker: bool = False  # Otherwise the output travels, and whoever collects it writes it.
    recipe: Hex = "0"  # A digest of all that the output depends on.
    metadata: Metadata = msgspec.field(default=NO_METADATA, name="meaning")
    row: Row | None = None
    has_old_work: bool = False  # Whether an earlier run left parts, which publishing removes.
    options: VolumeOptions | None = None

    @property
    def is_in_place(self) -> bool:
        return self.options is not None and self.options.in_place

    @property
    def staged(self) -> "Target":
        """What is written. Levels that are added in place are first a hidden Zarr of their own."""
        if not self.is_in_place:
            return self
        return Target(stored_path(private(self.file, "levels.zarr")), True, recipe=self.recipe)

    @property
    def output(self) -> Path | str:
        """As its user gets it."""
        return self.file if isinstance(self.file, Path) else str(self.file)

    @property
    def file(self) -> Location:
        return _as_path(self.path)


@lru_cache(maxsize=512)
def _as_path(name: bytes) -> Location:
    """Each step of a pack asks for its jobs' files, and pathlib is slow."""
    return locate(name)


def recipe_by_name(settings: bytes, name: bytes, version: Sequence[int], key: str | None) -> str:
    """That of a file that need not have been opened. `name` is its real path, or its URL."""
    size, modified_ns, touched_ns, _ = version
    data = msgspec.msgpack.encode((settings, name, size, modified_ns, touched_ns, key))
    return hashlib.blake2b(data, digest_size=RECIPE_BYTES).hexdigest()


def stored_path(path: os.PathLike[str] | str | bytes | Url) -> bytes:
    if type(path) in TEXTS:  # A million names would notice `fsencode`.
        return str(path).encode(_ENCODING, "surrogateescape")[:_LONGEST_PATH]
    return os.fsencode(str(path) if isinstance(path, Url) else path)[:_LONGEST_PATH]
