"""Splits one problem over threads."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, reduce
from itertools import islice, pairwise
from operator import or_
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count() or 1, thread_name_prefix="poolq")


# A child has none of its parent's threads.
os.register_at_fork(after_in_child=_pool.cache_clear)


def split(work: Callable[[int, int], int], total: int, parts: int) -> int:
    """Runs `work` on even shares of `range(total)`, and gives all the bits that they returned."""
    mine, *others = pairwise(total * i // parts for i in range(parts + 1))
    futures = [_pool().submit(work, *share) for share in others]
    try:
        first = work(*mine)
    finally:
        wait(futures)
    return reduce(or_, (future.result() for future in futures), first)


def each(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Calls `work` on every item, on up to `threads` threads. The first error stops them all."""
    rest, lock, errors = iter(items), threading.Lock(), list[BaseException]()
    first = list(islice(rest, max(threads, 1)))

    def run(item: Any) -> None:
        try:
            while item is not rest and not errors:
                work(item)
                with lock:
                    item = next(rest, rest)
        except BaseException as error:
            errors.append(error)

    others = [threading.Thread(target=run, args=(item,), daemon=True) for item in first[1:]]
    for thread in others:
        thread.start()
    for item in first[:1]:
        run(item)
    for thread in others:
        thread.join()
    if errors:
        raise errors[0]


def gather(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """As `each`, with the results in order."""
    results: dict[int, R] = {}
    each(lambda at: results.update({at: work(items[at])}), range(len(items)), threads)
    return [results[at] for at in range(len(items))]
