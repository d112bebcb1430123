"""Draws the time to the first token against the length of the prompt."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

# Each line has a dash and a marker of its own, and the colours are Okabe and Ito's, for colour-blind readers.
# Markers are hollow and of different sizes, so that both lines of a tie show.
_STYLES = (
    {"color": "#000000", "linestyle": "-", "marker": "s", "markersize": 10},
    {"color": "#D55E00", "linestyle": "--", "marker": "x", "markersize": 7},
    {"color": "#009E73", "linestyle": "-.", "marker": "D", "markersize": 6},
    {"color": "#CC79A7", "linestyle": (0, (6, 2, 1, 2, 1, 2)), "marker": "^", "markersize": 8},
    {"color": "#E69F00", "linestyle": ":", "marker": "v", "markersize": 11, "linewidth": 2.2, "zorder": 3},
    {"color": "#0072B2", "linestyle": "-", "marker": "o", "markersize": 5, "linewidth": 2.5},
)


def draw_first_tokens(lines: Mapping[str, Mapping[int, float]], folder: Path) -> Figure:
    """Write first-token.svg into the folder. `lines` has each side's seconds by the length of the document."""
    figure = Figure(figsize=(8, 5.6), layout="constrained", facecolor="white")
    figure.get_layout_engine().set(w_pad=0.15, h_pad=0.15)
    axes = figure.subplots()
    for (name, points), style in zip(lines.items(), _STYLES, strict=True):
        axes.loglog(list(points), list(points.values()), label=name, markerfacecolor="none", **style)
    axes.set_title("Time to the first token after a restart, on SmolLM2-1.7B (lower is better)")
    axes.set(xlabel="Tokens in the stored document, before a new question", ylabel="Seconds")
    axes.set_xticks(sorted({length for points in lines.values() for length in points}))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, handlelength=4.5, labelspacing=0.7)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "llamakv"}):
        figure.savefig(folder / "first-token.svg", metadata={"Date": None})
    return figure
