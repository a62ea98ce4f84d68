"""Times 1, 2, 4 and 8 single-core workers on file jobs, beside as many plain processes."""

import itertools
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.pool import Pool
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import NamedTuple

import poolq
from benchmarks.parts import scratch
from benchmarks.tables import print_header, print_row
from benchmarks.workloads import WORKLOADS, Workload
from tests.processes import Fleet

SIZES = (1, 2, 4, 8)
TARGETS = dict.fromkeys(WORKLOADS, 0.85) | {"tiny": 0.8}
# How long a workload is meant to take on one worker.
SECONDS = 6
_ROUNDS = 5


class Crew(NamedTuple):
    """Workers and plain processes on the same cores. Only one of the two is ever busy."""

    client: poolq.Client
    processes: Pool


def physical_cores() -> list[list[int]]:
    """The usable logical cores, grouped by the physical core that they share."""
    groups: dict[str, list[int]] = {}
    for core in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        groups.setdefault(siblings.read_text() if siblings.exists() else str(core), []).append(core)
    return list(groups.values())


def share_cores() -> tuple[list[int], set[int]]:
    """A core for each worker, and those for Redis and the producer: as far apart as may be."""
    groups, allowed = physical_cores(), os.sched_getaffinity(0)
    in_order = [core for group in groups for core in group[:1]]
    in_order += [core for group in groups for core in group[1:]]
    workers = in_order[: max(SIZES)]
    untouched = {core for group in groups if group[0] not in workers for core in group}
    return workers, untouched or allowed.difference(workers) or allowed


def take_core(cores: SimpleQueue) -> None:
    os.sched_setaffinity(0, [cores.get()])


@contextmanager
def crews(folder: Path) -> Iterator[dict[int, Crew]]:
    """A crew of each size with a Redis of its own, all alive at once so as to take turns."""
    cores, others = share_cores()
    print(f"\n{len(physical_cores())} physical cores; workers on {cores}, the rest on {others}")
    spawn, found = multiprocessing.get_context("spawn"), {}
    with ExitStack() as stack:
        fleets = {n: stack.enter_context(Fleet(tcp=True)) for n in SIZES if n <= len(cores)}
        for size, fleet in fleets.items():
            os.sched_setaffinity(fleet.redis.process.pid, others)
            free = spawn.SimpleQueue()
            for core in cores[:size]:
                fleet.launch("--cores", core, "--nireq", 1, "--nthreads", 1, "--allow", folder)
                free.put(core)
            processes = stack.enter_context(spawn.Pool(size, take_core, (free,)))
            found[size] = Crew(fleet.client, processes)
        for fleet in fleets.values():
            for worker in fleet.workers:
                worker.await_ready(fleet.client)
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, others)
        yield found


def seconds(workload: Workload, crew: Crew, folder: Path, *, queued: bool) -> float:
    with scratch(folder) as out:
        started = time.perf_counter()
        if queued:
            workload.queued(crew.client, out)
        else:
            workload.plain(crew.processes, out)
        elapsed = time.perf_counter() - started
        workload.verify(out)
    return elapsed


def warm_and_count(name: str, by_size: dict[int, Crew], folder: Path, scale: float) -> int:
    """Loads every process's kernel, and says how many inputs one worker pools in SECONDS."""
    make, sample, most = WORKLOADS[name]
    sample = max(2, round(sample * min(scale, 1)))
    with scratch(folder) as inputs:
        workload = make(inputs, sample)
        for crew, queued in itertools.product(by_size.values(), (True, False)):
            seconds(workload, crew, folder, queued=queued)
        each = seconds(workload, by_size[1], folder, queued=True) / sample
    # A multiple of the largest crew, which could not otherwise share a few long jobs evenly.
    return max(1, round(min(SECONDS / each, most) * scale / max(SIZES))) * max(SIZES)


def race(workload: Workload, by_size: dict[int, Crew], folder: Path, target: float) -> None:
    times = {(size, queued): [] for size in by_size for queued in (True, False)}
    for _ in range(_ROUNDS):
        for size, queued in random.sample(list(times), len(times)):
            times[size, queued].append(seconds(workload, by_size[size], folder, queued=queued))
    median = {turn: statistics.median(each) for turn, each in times.items()}
    efficiency = {(n, queued): median[1, queued] / (n * median[n, queued]) for n, queued in times}
    print(f"\n{workload.title}\n")
    print_header(["Workers", "Median, s", "Range, s", "Efficiency", "Plain, s", "Plain efficiency"])
    for size in by_size:
        ours, plain = (size, True), (size, False)
        spread = f"{min(times[ours]):.3f} to {max(times[ours]):.3f}"
        beside = (f"{median[plain]:.3f}", f"{efficiency[plain]:.0%}")
        print_row([str(size), f"{median[ours]:.3f}", spread, f"{efficiency[ours]:.0%}", *beside])
    if (largest := efficiency.get((max(SIZES), True))) is not None:
        print(f"\n{target:.0%} at {max(SIZES)}: {'met' if largest >= target else 'MISSED'}")


def measure(folder: Path, scale: float, names: list[str]) -> None:
    # Or a process would start on NumPy, and stop in some later round to load its kernel.
    os.environ["POOLQ_COMPILE"] = "always"
    with crews(folder) as by_size:
        for name in names:
            count = warm_and_count(name, by_size, folder, scale)
            with scratch(folder) as inputs:
                workload = WORKLOADS[name][0](inputs, count)
                os.sync()  # Or the first turns would pay for writing the inputs back.
                race(workload, by_size, folder, TARGETS[name])
