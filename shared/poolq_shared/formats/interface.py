"""What each file format provides."""

from collections.abc import Callable, Sequence
from typing import BinaryIO, NamedTuple, Protocol

from poolq_shared.dtypes import Array, DType


class Source(NamedTuple):
    """An array in a file, known from its header alone."""

    shape: tuple[int, ...]
    dtype: DType
    layout: str | None  # The file's own axes, where it names them.
    read: Callable[[], Array]


class Format(Protocol):
    def open_source(self, file: BinaryIO) -> Source:
        """Reads the header, and refuses one that the file's size belies."""

    def check(
        self, suffix: str, shape: tuple[int, ...], dtypes: Sequence[DType], layout: str | None
    ) -> None:
        """Raises unless a file can hold arrays of this shape and these types unchanged."""

    def write(self, file: BinaryIO, suffix: str, arrays: Sequence[Array]) -> None:
        """Writes arrays that passed `check`."""
