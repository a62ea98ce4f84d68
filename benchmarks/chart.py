"""Draws the kernel benchmark's saved runs as one bar chart, with a panel for each.

Run it as `python -m benchmarks.chart cpu.json gpu.json --output kernels.svg`.
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# A fixed salt and no date make the same runs give the same file.
_STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "poolq"}
_AHEAD, _BEHIND, _INK = "#2b6cb0", "#c05621", "#444444"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--output", type=Path, required=True, metavar="SVG")
    arguments = parser.parse_args()
    panels = []
    for path in arguments.runs:
        run = json.loads(path.read_text())
        if not (rows := [row for row in run["rows"] if row.get("best_peer")]):
            parser.error(f"{path} has no case with a peer")
        panels.append((run["hardware"], rows))
    heights = [len(rows) + 4 for _, rows in panels]
    with matplotlib.rc_context(_STYLE):
        figure = Figure((8, 0.23 * sum(heights)), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, panel in zip(grid.flat, panels, strict=True):
            _draw(axes, *panel)
        figure.savefig(arguments.output, metadata={"Date": None})


def _draw(axes: Any, hardware: str, rows: list[dict[str, Any]]) -> None:
    speedups = [row["speedup"] for row in rows]
    colors = [_AHEAD if speedup >= 1 else _BEHIND for speedup in speedups]
    bars = axes.barh(range(len(rows)), speedups, 0.7, color=colors)
    labels = [f"{row['speedup']:.1f}x {row['best_peer']}" for row in rows]
    axes.bar_label(bars, labels, padding=4, color=_INK, bbox={"fc": "white", "lw": 0, "pad": 1})
    axes.axvline(1, color=_INK, linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set(xlim=(0, 1.3 * max(1, *speedups)), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel(
        f"Speed against the fastest peer (geometric mean {geometric_mean(speedups):.1f}x)"
    )
    axes.set_title(hardware, loc="left", fontweight="bold")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


if __name__ == "__main__":
    main()
