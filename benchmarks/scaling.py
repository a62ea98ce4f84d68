"""Measures how poolq scales: with more workers, on one Redis, and under a backlog.

    python -m benchmarks.scaling [workers] [redis] [backlog] [--folder DIR] [--scale F]

Efficiency is one worker's time over N times that of N workers, each warm and on one core. Plain
processes that call `poolq.pool` on the same files show what the host itself allows. A workload is
sized from a sample, to take about 6 s on one worker. Contenders take turns, every result is
checked, and a figure is the median of its rounds.
"""

import argparse
import time

from benchmarks import backlog, efficiency, redis_load
from benchmarks.parts import parse_flags, scratch
from benchmarks.workloads import WORKLOADS
from poolq_shared.host.cores import cpu_name

PARTS = ("workers", "redis", "backlog")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=WORKLOADS, help="a workload; repeatable")
    flags = parse_flags(parser, PARTS, "workers needs 8 GB")
    print(cpu_name())
    with scratch(flags.folder) as made:
        folder, scale = made.resolve(), flags.scale
        parts = {
            "workers": lambda: efficiency.measure(folder, scale, flags.only or list(WORKLOADS)),
            "redis": lambda: redis_load.measure(folder, scale),
            "backlog": lambda: backlog.measure(scale),
        }
        for part in flags.parts:
            started = time.monotonic()
            parts[part]()
            print(f"\n{part} took {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
