#!/usr/bin/env python3
"""Draws docs/speed.png from the bold ratios in the tables of docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
ROW = re.compile(r"^\| ([^|]+) \|.*\*\*([\d.]+)x\*\*", re.MULTILINE)


def main() -> None:
    rows = ROW.findall((DOCS / "performance.md").read_text())
    names = [name.replace("`", "") for name, _ in rows]
    figure = Figure(figsize=(8, 0.4 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, [float(ratio) - 1 for _, ratio in rows], left=1, color="#3b6ea5")
    axes.bar_label(bars, [f"{ratio}x" for _, ratio in rows], padding=4)
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xlim(ticks[0], ticks[-1])
    axes.set_xlabel("Times as fast as PyTorch, on two cores (logarithmic)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
