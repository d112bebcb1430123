"""Draw docs/benchmarks.svg from the targets table in docs/benchmarks.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(
    r"^\| (?P<name>[^|]+) \| (?P<bound>at most|at least) (?P<target>[\d.]+)x \| \**(?P<value>[\d.]+)x", re.M
)


def main():
    rows = list(ROW.finditer((DOCS / "benchmarks.md").read_text()))[::-1]
    margins = [
        (float(row["value"]) / float(row["target"])) ** (1 if row["bound"] == "at least" else -1) for row in rows
    ]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "llamakv", "font.size": 9})
    figure, axes = plt.subplots(figsize=(10, 1 + 0.3 * len(rows)), layout="constrained")
    colours = ["#2a7f62" if margin >= 1 else "#c0392b" for margin in margins]
    axes.barh([row["name"] for row in rows], [margin - 1 for margin in margins], left=1, color=colours)
    for position, (row, margin) in enumerate(zip(rows, margins, strict=True)):
        axes.text(max(margin, 1) * 1.02, position, f"{row['value']}x ({row['bound']} {row['target']}x)", va="center")
    axes.set_xscale("log")
    axes.set_xlim(min(0.7, 0.95 * min(margins)), 1.9 * max(margins))
    axes.set_xticks([0.75, 1, 1.5, 2, 3], ["0.75", "target", "1.5", "2", "3"])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("how many times better than the target; red falls short")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "benchmarks.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
