#!/usr/bin/env python3
"""Draw docs/performance.svg from the first table of docs/performance.md, so that each figure is kept in one place."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    lines = (DOCS / "performance.md").read_text().splitlines()
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    for axes, weights in zip(figure.subplots(1, 2, sharey=True), ["bf16", "q8_0"], strict=True):
        rows = [row for row in table if row[:1] == [weights]]
        limits = [float(row[5].replace(",", "")) for row in rows]
        for column, name, offset, colour in [(2, "sconce", -0.2, "#d9730d"), (3, "llama.cpp", 0.2, "#8a94a0")]:
            shares = [100 * float(row[column].replace(",", "")) / most for row, most in zip(rows, limits, strict=True)]
            bars = axes.bar([at + offset for at in range(len(rows))], shares, 0.4, label=name, color=colour)
            axes.bar_label(bars, [row[column] for row in rows], fontsize=8)
        axes.set_xticks(range(len(rows)), [row[1] for row in rows])
        axes.set(title=weights, ylim=(0, 115))
    figure.axes[0].set_ylabel("% of this CPU's limit")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
