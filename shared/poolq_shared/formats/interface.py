"""What each file format provides."""

from collections.abc import Callable, Collection, Sequence
from typing import BinaryIO, NamedTuple, Protocol

from poolq_shared.dtypes import Array, DType
from poolq_shared.errors import NotFound, ParameterMismatch


class Source(NamedTuple):
    """An array in a file, known from its header alone."""

    shape: tuple[int, ...]
    dtype: DType
    layout: str | None  # The file's own axes, where it names them.
    read: Callable[[], Array]


class Format(Protocol):
    def open_source(self, file: BinaryIO, key: str | None) -> Source:
        """Reads the header, and refuses one that the file's size belies.

        `key` picks among several arrays. A format that holds only one ignores it.
        """

    def check(
        self, suffix: str, shape: tuple[int, ...], dtypes: Sequence[DType], layout: str | None
    ) -> None:
        """Raises unless a file can hold arrays of this shape and these types unchanged."""

    def write(self, file: BinaryIO, suffix: str, arrays: Sequence[Array]) -> None:
        """Writes arrays that passed `check`."""


def choose_key(key: str | None, names: Collection[str]) -> str:
    """The name of the array to read, in a file that can hold several."""
    if key is not None and key in names:
        return key
    listed = ", ".join(names) or "no array"
    if key is not None or not names:
        raise NotFound(f"there is no array called {key!r}; the file holds {listed}")
    if len(names) > 1:
        raise ParameterMismatch(
            f"the file holds several arrays; set key (--key) to one of {listed}"
        )
    return next(iter(names))
