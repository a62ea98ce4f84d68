"""Splits one problem over threads."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import chain, islice, pairwise
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Team(NamedTuple):
    """Another library's threads. They spin after its work, and would take the cores from ours."""

    size: int
    run: Callable[[Callable[[], None]], None]  # Calls it on each of them, and waits.


lent_team = ContextVar[Team | None]("lent_team", default=None)

_spare: list[SimpleQueue[Callable[[], None]]] = []

# A child has none of its parent's threads.
os.register_at_fork(after_in_child=_spare.clear)


def split(work: Callable[[int, int], R], total: int, parts: int, threads: int) -> list[R]:
    """Runs `work` on even shares of `range(total)`."""
    shares = list(pairwise(total * i // parts for i in range(parts + 1)))
    return gather(lambda share: work(*share), shares, threads, lent_team.get())


def each(
    work: Callable[[T], object], items: Iterable[T], threads: int, team: Team | None = None
) -> None:
    """Calls `work` on every item, on up to `threads` threads. The first error stops them all."""
    rest, lock, errors = iter(items), threading.Lock(), list[BaseException]()
    first, ended = list(islice(rest, max(threads, 1))), SimpleQueue[None]()

    def take() -> Any:
        with lock:
            return next(rest, rest)

    def run(item: Any) -> None:
        try:
            while item is not rest and not errors:
                work(item)
                item = take()
        except BaseException as error:
            errors.append(error)
        ended.put(None)

    if team is not None and team.size == len(first) > 1:
        rest = chain(first, rest)
        team.run(lambda: run(take()))
    else:
        for item in first[1:]:
            on_a_spare_thread(partial(run, item))
        for item in first[:1]:
            run(item)
        for _ in first:
            if not any(isinstance(error, KeyboardInterrupt) for error in errors):
                ended.get()
    if errors:
        raise errors[0]


def on_a_spare_thread(call: Callable[[], None]) -> None:
    """An executor's threads would hold up an exit for as long as a store is down."""

    def serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
        while True:
            inbox.get()()
            _spare.append(inbox)

    try:
        inbox = _spare.pop()
    except IndexError:
        threading.Thread(target=serve, args=[inbox := SimpleQueue()], daemon=True).start()
    inbox.put(call)


def gather(
    work: Callable[[T], R], items: Sequence[T], threads: int, team: Team | None = None
) -> list[R]:
    """As `each`, with the results in order."""
    results: dict[int, R] = {}
    each(lambda at: results.update({at: work(items[at])}), range(len(items)), threads, team)
    return [results[at] for at in range(len(items))]


def together(*calls: Callable[[], Any]) -> list[Any]:
    """The results of calls that mostly wait."""
    return gather(lambda call: call(), calls, len(calls))


@contextmanager
def closed_together() -> Iterator[Callable[[AbstractContextManager[T]], T]]:
    """Gives a way to enter contexts. Unless there is an error, they are all left at once."""
    stacks: list[ExitStack] = []
    with ExitStack() as every:

        def enter(context: AbstractContextManager[T]) -> T:
            stacks.append(stack := every.enter_context(ExitStack()))
            return stack.enter_context(context)

        yield enter
        together(*(stack.close for stack in stacks))
