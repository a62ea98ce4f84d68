"""Times the tick inside Redis, with a short backlog and with a long one."""

import multiprocessing
import statistics
from contextlib import ExitStack

from benchmarks.tables import print_header, print_row
from tests.processes import Fleet
from tests.ticks import BACKLOGS, make_timeouts_due, queue_requests, tick_statistics

SHORT, LONG = 100, 100_000
_TICKS = 201


def microseconds(fleet: Fleet) -> int:
    return tick_statistics(fleet)["evalsha"]["usec"]


def print_ratio(case: str, short: float, long: float) -> None:
    print_row([case, f"{short:,.0f}", f"{long:,.0f}", f"{long / short:.2f}x"])


def measure(scale: float) -> None:
    sizes = (SHORT, max(2 * SHORT, round(LONG * scale)))
    with ExitStack() as stack:
        fleets = {kind: [stack.enter_context(Fleet()) for _ in sizes] for kind in BACKLOGS}
        orders = [
            (fleet.url, size, BACKLOGS[kind])
            for kind, pair in fleets.items()
            for fleet, size in zip(pair, sizes, strict=True)
        ]
        with multiprocessing.get_context("spawn").Pool(len(BACKLOGS)) as producers:
            producers.starmap(queue_requests, orders, chunksize=1)
        print(f"\nA tick inside Redis, in us: the median of {_TICKS}\n")
        print_header(["Backlog", *(f"{size:,} requests" for size in sizes), "Ratio"])
        for kind, pair in fleets.items():
            rounds = [[microseconds(fleet) for fleet in pair] for _ in range(_TICKS)]
            print_ratio(kind, *map(statistics.median, zip(*rounds, strict=True)))
        # The worst tick: it fails all of the short backlog, and its limit of the long one.
        for fleet in fleets["queue_timeout"]:
            make_timeouts_due(fleet)
        print_ratio("every timeout due, one tick", *map(microseconds, fleets["queue_timeout"]))
