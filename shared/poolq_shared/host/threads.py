"""Splits one problem over threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, reduce
from itertools import pairwise
from operator import or_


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
