"""Prints a benchmark's rows as Markdown as they come, and returns them."""

from collections.abc import Iterable
from statistics import geometric_mean
from typing import Any

from benchmarks.cases import Case

Row = dict[str, Any]


def compare(peers: list[str], results: Iterable[tuple[Case, dict[str, float]]]) -> list[Row]:
    names, rows = ["poolq", *peers, "floor"], []
    print_header(["Case", "Shape", *(f"{n}, ms" for n in names), "Against best peer", "Of floor"])
    for case, times in results:
        best = min((peer for peer in peers if peer in times), key=times.get, default=None)
        speedup = times[best] / times["poolq"] if best else None
        share = times["floor"] / times["poolq"]
        cells = (f"{times[name]:.3f}" if name in times else "" for name in names)
        ratios = (f"{speedup:.2f}x" if best else "", f"{share:.0%}")
        print_row([case.name, "x".join(map(str, case.shape)), *cells, *ratios])
        row = {"case": case.name, "shape": case.shape, "ms": times, "best_peer": best}
        rows.append(row | {"speedup": speedup, "of_floor": share})
    rivalled = [row for row in rows if row["best_peer"]]
    mean = f"{geometric_mean(row['speedup'] for row in rivalled):.2f}x" if rivalled else ""
    share = geometric_mean(row["of_floor"] for row in rows)
    print_row(["Geometric mean", "", *[""] * len(names), mean, f"{share:.0%}"])
    if rivalled:
        worst = min(rivalled, key=lambda row: row["speedup"])
        print(f"\nWorst case: {worst['case']}, {worst['speedup']:.2f}x {worst['best_peer']}")
    return rows


def print_header(cells: list[str]) -> None:
    print_row(cells)
    print_row(["---"] * len(cells))


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)
