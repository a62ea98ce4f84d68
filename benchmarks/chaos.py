"""Runs jobs while workers and Redis are killed, and counts lost, wrong and doubled outcomes.

    python -m benchmarks.chaos [--seed 0] [--jobs 100000] [--worker-kills 30] [--redis-kills 5]

The seed fixes the data and the order of the faults. Each fault is a `kill -9` that waits for a
request to be running. One worker is never killed, so that its memory can be watched.
"""

import argparse
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import psutil

import poolq
from poolq_shared.ledger.batches import read_entries
from poolq_shared.ledger.connection import Server
from tests.marks import MAX2, max2
from tests.processes import Fleet, Worker, wait_until

_SHAPE = (1, 8, 16, 16)
_WORKER = ("--nireq", 1, "--lease", 2)
# A small AOF is rewritten often, so kills also land during a rewrite.
_REDIS = ("--appendonly", "yes", "--appendfsync", "always", "--maxmemory", "512mb")


def strike(fleet: Fleet, victim: Worker, fault: str, delay: float, over: Event) -> bool:
    """Kills once the victim is running a request. Returns whether it was."""
    raw = fleet.redis.raw

    def is_running() -> bool:
        leased = raw.zrange("poolq:leases", 0, -1)
        owners = {raw.hget(b"poolq:request:" + request, "worker") for request in leased}
        return bool(owners) if fault == "redis" else victim.name.encode() in owners

    time.sleep(delay)
    while not (caught := is_running()) and not over.is_set():
        time.sleep(0.001)
    if fault == "redis":
        fleet.redis.kill()
        fleet.redis.start()
    elif fault == "child":
        victim.children()[0].kill()
    else:
        victim.kill()
    return caught


def tally(server: Server, batch: poolq.Batch, inputs: np.ndarray) -> Counter[str]:
    """Checks each output, and counts the outcomes in Redis's own stream."""
    counts: Counter[str] = Counter()
    if batch.wait(120) != poolq.StatusCode.RESULT_NOT_READY:
        for outcome, expected in zip(batch.outcomes(), max2(inputs), strict=True):
            counts["wrong"] += not np.array_equal(outcome.output, expected)
            counts["ran again"] += outcome.attempts > 1
    recorded: Counter[int] = Counter()
    position = (0, 0)
    while entries := read_entries(server, batch.id, position, 0):
        recorded.update(result.index for entry in entries for result in entry.report.results)
        position = entries[-1].position
    counts["lost"] = len(inputs) - len(recorded)
    counts["doubled"] = recorded.total() - len(recorded)
    return counts


def resident(worker: Worker) -> int:
    return sum(p.memory_info().rss for p in (psutil.Process(worker.pid), *worker.children()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"seed": 0, "jobs": 100_000, "worker-kills": 30, "redis-kills": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    flags = parser.parse_args()
    chance, data = random.Random(flags.seed), np.random.default_rng(flags.seed)
    faults = [chance.choice(["worker", "worker", "child"]) for _ in range(flags.worker_kills)]
    faults += ["redis"] * flags.redis_kills
    chance.shuffle(faults)

    totals: Counter[str] = Counter()
    memory, started = [], time.monotonic()
    environment = {"POOLQ_COMPILE": "never"}  # Loading numba midway would look like a leak.
    with Fleet(*_REDIS) as fleet, ThreadPoolExecutor(1) as saboteur:
        server = Server(fleet.url)
        survivor, victim = (fleet.start(*_WORKER, env=environment) for _ in range(2))
        for fault, share in zip(
            faults, np.array_split(range(flags.jobs), len(faults)), strict=True
        ):
            # Both take requests again, after whatever the last round did to them.
            while (
                len({o.worker for o in fleet.client.map(np.ones((8, 2, 2)), MAX2).outcomes()}) < 2
            ):
                time.sleep(0.05)
            inputs, over = data.standard_normal((len(share), *_SHAPE), np.float32), Event()
            blow = saboteur.submit(strike, fleet, victim, fault, chance.uniform(0, 0.05), over)
            batch = fleet.client.map(inputs, MAX2)
            batch.wait(120)
            over.set()
            totals["kills in mid-request"] += blow.result()
            totals.update(tally(server, batch, inputs))
            if fault == "worker":
                victim = fleet.start(*_WORKER, env=environment)
            wait_until(victim.children)
            memory.append((fleet.redis.raw.info("memory")["used_memory"], resident(survivor)))

    print(
        f"{flags.jobs:,} jobs in {time.monotonic() - started:.0f} s; kills: {dict(Counter(faults))}"
    )
    print(", ".join(f"{name}: {count}" for name, count in totals.items()))
    for name, series in zip(
        ("Redis", "The surviving worker"), zip(*memory, strict=True), strict=True
    ):
        marks = (f"{series[(len(series) - 1) * n // 4] / 1e6:.1f}" for n in range(5))
        print(f"{name}, MB at the start and at each quarter: {', '.join(marks)}")
    return int(any(totals[name] for name in ("lost", "wrong", "doubled")))


if __name__ == "__main__":
    sys.exit(main())
