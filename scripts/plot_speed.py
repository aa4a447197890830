#!/usr/bin/env python3
"""Draw docs/performance.svg from the table beside llama.cpp in docs/performance.md, where its figures are kept."""

from itertools import groupby, takewhile
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    lines = (DOCS / "performance.md").read_text().splitlines()
    first_row = next(number for number, line in enumerate(lines) if line.startswith("| Weights | Workload")) + 2
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in takewhile(bool, lines[first_row:])]
    panels = {weights: list(rows) for weights, rows in groupby(table, key=lambda row: row[0])}
    figure = Figure(figsize=(13, 3), layout="constrained")
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=list(map(len, panels.values())))
    for axes, (weights, rows) in zip(grid[0], panels.items(), strict=True):
        limits = [float(row[5].replace(",", "")) for row in rows]
        for column, name, offset, colour in [(2, "sconce", -0.2, "#d9730d"), (3, "llama.cpp", 0.2, "#8a94a0")]:
            shares = [
                100 * float(row[column].replace(",", "")) / limit for row, limit in zip(rows, limits, strict=True)
            ]
            bars = axes.bar([at + offset for at in range(len(rows))], shares, 0.4, label=name, color=colour)
            axes.bar_label(bars, [row[column] for row in rows], fontsize=8)
        axes.set_xticks(range(len(rows)), [row[1] for row in rows])
        axes.set(title=weights, ylim=(0, 100))
    figure.axes[0].set_ylabel("% of this CPU's limit")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
