"""The cores that this process may keep busy."""

import os
import platform
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from poolq_shared.errors import OutOfBounds, invalid
from poolq_shared.host.cgroups import limits_of


def usable_cores() -> int:
    """The cores of its affinity mask, within its container's quota."""
    cores = len(os.sched_getaffinity(0))
    return min(cores, cpu_quota() or cores)


_share = ContextVar("share", default=0)


def own_cores() -> int:
    """How many threads should decode or encode for this one."""
    return _share.get() or usable_cores()


@contextmanager
def with_cores(count: int) -> Iterator[None]:
    """For work that has neighbours on the other cores. 0 is all of them."""
    token = _share.set(count)
    try:
        yield
    finally:
        _share.reset(token)


@cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """The whole cores that this process's control groups allow, if they set a limit."""
    quotas = []
    for text in limits_of("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu.max", root):
        with suppress(ValueError):  # It is "max".
            quota, period = map(int, text.split())
            if quota > 0:
                quotas.append(max(1, quota // period))
    return min(quotas, default=None)


def parse_cores(text: str, allowed: Collection[int]) -> set[int]:
    """Reads a list such as `0-3,8`."""
    cores: set[int] = set()
    for entry in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,5})(?:-([0-9]{1,5}))?\s*", entry)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise invalid("cores", text, "a list such as 0-3,8")
        cores.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    if not cores.issubset(allowed):
        listed = ",".join(map(str, sorted(allowed)))
        raise OutOfBounds(
            f"core {min(cores.difference(allowed))} is not available; choose among {listed}"
        )
    return cores


def prefer_cores(
    cores: Collection[int], affinity: str, wanted: int, root: Path = Path("/")
) -> set[int]:
    """The `wanted` biggest or littlest of `cores`; for 0, all of the biggest or littlest kind."""
    sign = -1 if affinity == "big" else 1
    rank = {core: sign * _capacity(root, core) for core in sorted(cores)}
    ordered = sorted(rank, key=rank.__getitem__)
    return set(ordered[:wanted] if wanted else (c for c in ordered if rank[c] == rank[ordered[0]]))


def _capacity(root: Path, core: int) -> int:
    """The kernel's rating of a core. Where it gives none, the top frequency stands in."""
    for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        with suppress(OSError, ValueError):
            return int((root / f"sys/devices/system/cpu/cpu{core}" / name).read_text())
    return 0


def slots_and_threads(kind: str, cores: int, slots: int, threads: int) -> tuple[int, int]:
    """Fills in whichever is 0, so that slots times threads stays within the cores."""
    if not slots:
        # On a GPU, one request computes while another moves its tensors. On a CPU, a process for
        # each core serves small jobs best, until the processes' memory starts to count.
        best = 2 if kind == "GPU" else cores // -(-cores // 16)
        slots = max(1, min(best, cores // (threads or 1)))
    return slots, threads or max(1, cores // slots)


def cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.machine()
