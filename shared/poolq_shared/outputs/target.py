"""`Target`: the file that a job's output goes to. Requests hold it, so it is a stored format."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import msgspec

from poolq_shared.arrays.boxes import Shape
from poolq_shared.formats.metadata import Metadata

Hex = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{1,64}\Z")]
# No system opens a longer path, and cutting one keeps a full pack within MAX_REQUEST_BYTES.
_LONGEST_PATH = 4200


class Row(msgspec.Struct, frozen=True, omit_defaults=True):
    """A job's place in a stacked output."""

    position: int
    id: bytes
    shape: Shape = ()
    joins: str = ""  # For a retry: the recipe of the matrix whose rows it is added to.


class Target(msgspec.Struct, frozen=True, omit_defaults=True):
    path: bytes
    overwrite: bool = False
    by_worker: bool = False  # Otherwise the output travels, and whoever collects it writes it.
    recipe: Hex = "0"  # A digest of all that the output depends on.
    metadata: Metadata = msgspec.field(default=Metadata(), name="meaning")
    row: Row | None = None

    @property
    def file(self) -> Path:
        return _as_path(self.path)


@lru_cache(maxsize=512)
def _as_path(name: bytes) -> Path:
    """Each step of a pack asks for its jobs' files, and pathlib is slow."""
    return Path(os.fsdecode(name))


def stored_path(path: os.PathLike[str] | str | bytes) -> bytes:
    return os.fsencode(path)[:_LONGEST_PATH]
