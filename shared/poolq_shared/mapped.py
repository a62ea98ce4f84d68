"""Sequences whose items are made when they are asked for."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Mapped(Sequence[T]):
    """So that a million jobs take no more memory than their names."""

    def __init__(self, make: Callable[[int, Any], T], items: Sequence[Any]) -> None:
        """`make` takes an item's index too."""
        self._make, self._items = make, items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        return (
            [self[each] for each in at]
            if isinstance(at, range)
            else self._make(at, self._items[at])
        )

    def __iter__(self) -> Iterator[T]:
        return map(self._make, itertools.count(), self._items)


class Alike(Mapped[T]):
    """Jobs that differ only in their `inputs`, and in what follows from those."""

    def __init__(self, make: Callable[[int, Any], T], items: Sequence[Any]) -> None:
        super().__init__(make, items)
        self.inputs: Sequence[Any] = items.inputs if isinstance(items, Alike) else items


def mapped(make: Callable[[int, Any], T], items: Iterable[Any]) -> Iterable[T]:
    """A sequence of a sequence."""
    return (
        Mapped(make, items) if isinstance(items, Sequence) else map(make, itertools.count(), items)
    )
