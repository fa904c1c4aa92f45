"""Draws the time for each added update."""

import pathlib

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw_chart(table: dict[str, dict[str, float]], path: pathlib.Path) -> None:
    figure = Figure(figsize=(2.3 * len(table), 2.6), layout="constrained")
    panels = figure.subplots(1, len(table), sharey=True, squeeze=False)[0]
    for axes, (model, times) in zip(panels, table.items(), strict=True):
        colours = ["#1a66c2" if name.startswith("fedbeam") else "#a9b0b8" for name in times]
        bars = axes.barh(list(times), [1000 * time for time in times.values()], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=9)
        axes.set_title(model, fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1350 * max(times.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle("Milliseconds for each added update (shorter is faster)", fontsize=11)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fedbeam"}):
        figure.savefig(path, metadata={"Date": None})
