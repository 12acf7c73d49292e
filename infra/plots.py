# /// script
# dependencies = ["matplotlib"]
# ///
"""Draws the plots of docs/performance.md from its tables. Run it with `just plots` after changing a figure there."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
OURS, OTHERS = "#1f6feb", ("#d9730d", "#6e7781", "#afb8c1")
plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}


def table(heading: str) -> dict[str, dict[str, float]]:
    """The first number of each cell, by column and then by row, of the first table under this heading."""
    section = (DOCS / "performance.md").read_text().partition(f"## {heading}\n")[2]
    lines = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[0].replace("`", "").splitlines()
    (_, *columns), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    found: dict[str, dict[str, float]] = {column: {} for column in columns}
    for name, *cells in rows:
        for column, cell in zip(columns, cells, strict=True):
            if number := re.match(r"[\d,.]+", cell):
                found[column][name.partition(":")[0]] = float(number[0].replace(",", ""))
    return found


def packing() -> None:
    columns, (figure, axes) = table("Packing"), plt.subplots(figsize=(7.5, 2.8), layout="constrained")
    names = list(columns["FGD"])
    for policy, colour, marker in zip(("defrag", "FGD", "binpack", "spread"), (OURS, *OTHERS), "oDs^", strict=True):
        axes.plot([columns[policy][name] for name in names], names, marker, color=colour, label=policy, markersize=5)
    axes.set(xlabel="GPU capacity allocated (%)", ylim=(len(names) - 0.5, -0.5))
    axes.grid(axis="y", color="#eaeef2")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(DOCS / "packing.svg", metadata={"Date": None, "Creator": None})


def speed() -> None:
    figure, both = plt.subplots(1, 2, figsize=(7.5, 2), layout="constrained")
    plots = ("Throughput", "jobs a second"), ("Latency", "p50 (ms)")
    for axes, (heading, column) in zip(both, plots, strict=True):
        values = table(heading)[column]
        colours = [OTHERS[0] if name.startswith("kube") else OURS for name in values]
        axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), fmt="{:,g}", padding=3)
        axes.set(xlabel=column, xlim=(0, 1.3 * max(values.values())), ylim=(len(values) - 0.5, -0.5))
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


def over_time() -> None:
    figure, both = plt.subplots(1, 2, figsize=(7.5, 2.2), layout="constrained", sharey=True)
    for axes, column in zip(both, ("slowdown", "longest delay (h)"), strict=True):
        values = table("Over time")[column]
        colours = [OURS if name.startswith("Apportion") else OTHERS[0] for name in values]
        axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), fmt="{:,g}", padding=3)
        axes.set(xlabel=column, xlim=(0, 1.2 * max(values.values())), ylim=(len(values) - 0.5, -0.5))
    figure.savefig(DOCS / "over-time.svg", metadata={"Date": None, "Creator": None})


packing()
speed()
over_time()
