#!/usr/bin/env python3
"""Draws docs/speed.png from the bold ratios in the comparisons of docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
SECTION = re.compile(r"^## ([^\n]+) against PyTorch[^\n]*\n(.*?)(?=^## )", re.MULTILINE | re.DOTALL)
ROW = re.compile(r"^\| ([^|]+) \|.*\*\*([\d.]+)x\*\*", re.MULTILINE)
COLORS = ["#2b5f9e", "#9db7d5"]


def main() -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    sections = SECTION.findall((DOCS / "performance.md").read_text())
    for (title, text), color in zip(sections, COLORS, strict=True):
        names, ratios = zip(*ROW.findall(text.replace("`", "")), strict=True)
        bars = axes.barh(names, [float(ratio) for ratio in ratios], color=color, label=title)
        axes.bar_label(bars, [f"{ratio}x" for ratio in ratios], padding=4)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Times as fast as PyTorch, on two cores")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
