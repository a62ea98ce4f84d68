"""Measures how poolq scales: with more workers, on one Redis, and under a backlog.

    python -m benchmarks.scaling [workers] [redis] [backlog] [--folder DIR] [--scale F]

Efficiency is one worker's time over N times that of N workers, each warm and on one core. Plain
processes that call `poolq.pool` on the same files show what the host itself allows. A workload is
sized from a sample, to take about 4 s on one worker. Contenders take turns, every result is
checked, and a figure is the median of its rounds.
"""

import argparse
import time
from pathlib import Path

from benchmarks import backlog, efficiency, redis_load
from benchmarks.cpu import processor
from benchmarks.files import scratch
from benchmarks.workloads import WORKLOADS

PARTS = ("workers", "redis", "backlog")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"{', '.join(PARTS)}; by default, all")
    parser.add_argument("--only", action="append", choices=WORKLOADS, help="a workload; repeatable")
    parser.add_argument("--folder", type=Path, help="where the files go; workers needs 8 GB")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the data's size")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - set(PARTS):
        parser.error(f"there is no part called {min(unknown)}; choose from {', '.join(PARTS)}")
    if flags.folder:
        flags.folder.mkdir(parents=True, exist_ok=True)
    print(processor())
    with scratch(flags.folder) as made:
        folder, scale = made.resolve(), flags.scale
        parts = {
            "workers": lambda: efficiency.measure(folder, scale, flags.only or list(WORKLOADS)),
            "redis": lambda: redis_load.measure(folder, scale),
            "backlog": lambda: backlog.measure(scale),
        }
        for part in flags.parts or PARTS:
            started = time.monotonic()
            parts[part]()
            print(f"\n{part} took {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
