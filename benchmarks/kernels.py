"""Times `poolq.pool` beside its peers and the memory floor.

Run it as `python -m benchmarks.kernels --device cpu|gpu [--only TEXT]`. Contenders take turns on
the same fresh random data. Each time is a median, and a peer's is that of its best settings.
"""

import argparse
import os
from functools import partial
from importlib import import_module
from statistics import geometric_mean, median
from types import ModuleType
from typing import Any

import poolq
from benchmarks.cases import Case, Contender

# On standard normal data. Integers must be equal.
_TOLERANCES = {"float32": 1e-5, "float16": 4e-3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "gpu"), required=True)
    parser.add_argument("--only", default="", metavar="TEXT", help="cases whose name holds TEXT")
    arguments = parser.parse_args()
    os.environ.setdefault("POOLQ_COMPILE", "always")
    device = import_module(f"benchmarks.{arguments.device}")
    cases = [case for case in device.CASES if arguments.only in case.name]
    if not cases:
        parser.error(f"no case's name holds {arguments.only!r}")
    report(device, _installed(device.PEERS), cases)


def report(device: ModuleType, peers: list[ModuleType], cases: list[Case]) -> None:
    print(device.hardware(), *(f"{peer.NAME} {peer.VERSION}" for peer in peers), sep="; ")
    names = ["poolq", *(peer.NAME for peer in peers), "floor"]
    header = ["Case", "Shape", *(f"{name}, ms" for name in names), "Against best peer", "Of floor"]
    _print_row(header)
    _print_row(["---"] * len(header))
    speedups, shares = [], []
    for case in cases:
        times = measure(device, peers, case)
        rivals = [times[peer.NAME] for peer in peers if peer.NAME in times]
        if rivals:
            speedups.append(min(rivals) / times["poolq"])
        shares.append(times["floor"] / times["poolq"])
        cells = (f"{times[name]:.3f}" if name in times else "" for name in names)
        ratios = (f"{speedups[-1]:.2f}x" if rivals else "", f"{shares[-1]:.0%}")
        _print_row([case.name, "x".join(map(str, case.shape)), *cells, *ratios])
    ratios = (
        f"{geometric_mean(speedups):.2f}x" if speedups else "",
        f"{geometric_mean(shares):.0%}",
    )
    _print_row(["Geometric mean", "", *[""] * len(names), *ratios])


def measure(device: ModuleType, peers: list[ModuleType], case: Case) -> dict[str, float]:
    """Each contender's time in milliseconds, once all have given the same result."""
    x, pooling, indices = device.random_input(case), case.pooling, None
    if case.backward:
        y = poolq.pool(x, pooling)
        if case.mode == "max":
            pooling = case.indexed
            _, indices = poolq.pool(x, pooling)
        source, pooling = device.random_gradient(y), pooling.backward(x.shape)
        rivals = [each for peer in peers for each in peer.backward_contenders(case, x, y, source)]
    else:
        source, rivals = x, [each for peer in peers for each in peer.contenders(case, x)]
    run = partial(poolq.pool, source, pooling, indices=indices, num_threads=1)
    y, expected = run(), device.reference(pooling, source, indices)
    _check(case, "the NumPy back end", expected, y[: len(expected)])
    floor = device.floor([source] if indices is None else [source, indices], y)
    contenders = [Contender("poolq", run, None), *rivals, Contender("floor", floor, None)]
    for contender in contenders:
        if contender.result:
            _check(case, contender.name, contender.result(), case.channels_first(y))
    rounds = [[device.milliseconds(each.run) for each in contenders] for _ in range(device.ROUNDS)]
    times: dict[str, float] = {}
    for contender, samples in zip(contenders, zip(*rounds, strict=True), strict=True):
        times[contender.name] = min(median(samples), times.get(contender.name, float("inf")))
    return times


def _check(case: Case, other: str, theirs: Any, ours: Any) -> None:
    error = abs(theirs.astype("float32") - ours.astype("float32")).max()
    if theirs.shape != ours.shape or not error <= _TOLERANCES.get(case.dtype, 0):
        raise SystemExit(f"{case.name}: poolq and {other} differ by {error}")


def _installed(names: tuple[str, ...]) -> list[ModuleType]:
    peers = []
    for name in names:
        try:
            peers.append(import_module(f"benchmarks.peers.{name}"))
        except ImportError as error:
            print(f"Leaving out {name}: {error}")
    return peers


def _print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
