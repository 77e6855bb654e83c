"""Draws sprat's speed over its best peer, for each row of CSV files from linear.py and moe.py."""

import argparse
import statistics
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from targets import rows_in

#: These get their input already rounded, and leave out some scales.
BARE_PRODUCTS = ("_scaled_mm", "_int_mm")


def draw(axes: Axes, rows: list[dict[str, str]]) -> None:
    """A dot for each row, and a bar at the geometric mean over a scheme's shapes."""
    schemes = list(dict.fromkeys(row["scheme"] for row in rows))
    counts = sorted({int(row["tokens"]) for row in rows})
    step = 0.8 / len(schemes)
    for number, scheme in enumerate(schemes):
        color = f"C{number}"
        for place, count in enumerate(counts):
            own = [row for row in rows if row["scheme"] == scheme and int(row["tokens"]) == count]
            x, speedups = place - 0.4 + (number + 0.5) * step, [float(r["speedup"]) for r in own]
            fills = ["none" if row["peer"] in BARE_PRODUCTS else color for row in own]
            axes.scatter([x] * len(own), speedups, 14, facecolors=fills, edgecolors=color)
            mean, label = statistics.geometric_mean(speedups), scheme if place == 0 else ""
            axes.plot([x - step / 2, x + step / 2], [mean, mean], color, linewidth=2, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yscale("log")
    ticks = [0.5, 0.7, 1, 1.5, 2, 3, 4]
    axes.set_yticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.grid(axis="y", alpha=0.3)
    axes.set_xticks(range(len(counts)), map(str, counts))
    axes.set_xlabel("tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path, help="the file to write, such as chart.svg")
    parser.add_argument("results", type=Path, nargs="+", help="each gets a panel")
    options = parser.parse_args()

    figure = Figure(figsize=(5.5 * len(options.results), 4.2), layout="constrained")
    panels = figure.subplots(1, len(options.results), sharey=True, squeeze=False)[0]
    for axes, path in zip(panels, options.results, strict=True):
        draw(axes, list(rows_in(path).values()))
        axes.set_title(path.stem)
    panels[0].set_ylabel("speed over the best peer")
    panels[-1].legend(ncols=2, frameon=False, fontsize="small")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sprat"}):
        figure.savefig(options.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
