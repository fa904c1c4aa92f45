"""Draws curves as SVG. Only numbers go into a drawing: names stay in the page, to be escaped."""

import dataclasses
import io
import itertools
import re
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Curve = dict[int, float]
"""Values by round."""

_COLOURS = ("#0b63ce", "#d9730d", "#12805c", "#a23db5", "#c22f3e", "#0e8ea3", "#7a6200", "#444c56")
_PARENT_COLOURS = ("#9aa3ad", "#cdb79e")
_MOST_MARKERS = 40
# Axis limits overflow beyond this.
_LARGEST = 1e300
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c5ccd3",
    "axes.grid": True,
    "axes.formatter.limits": (-3, 5),
    "axes.formatter.useoffset": False,
    "grid.color": "#eceff2",
    "xtick.color": "#57606a",
    "ytick.color": "#57606a",
    "axes.labelcolor": "#57606a",
}


@dataclasses.dataclass(frozen=True)
class Chart:
    svg: str
    legend: list[tuple[str, str]]
    """Each curve's label and colour."""
    undrawn: int
    """How many of the run's own values are NaN or infinite."""


def draw(
    own: Mapping[str, Curve],
    parent: Mapping[str, Curve],
    marked_rounds: Sequence[int],
    changed_rounds: Sequence[int] = (),
) -> Chart:
    """Returns a chart of a run's curves over its parent's, with a line at each given round."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # A user's own style might want LaTeX.
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        axes = Figure(figsize=(4, 2.4)).add_axes((0.15, 0.19, 0.8, 0.73), xlabel="round")
        legend, undrawn = [], 0
        for (label, curve), colour in zip(parent.items(), itertools.cycle(_PARENT_COLOURS)):
            _plot(axes, curve, colour)
            legend.append((f"parent {label}".strip(), colour))
        for (label, curve), colour in zip(own.items(), itertools.cycle(_COLOURS)):
            undrawn += _plot(axes, curve, colour)
            legend.append((label or "this run", colour))
        for round in marked_rounds:
            axes.axvline(round, color="#c22f3e", linewidth=0.8, linestyle=":", zorder=1)
        for round in changed_rounds:
            axes.axvline(round, color="#57606a", linewidth=0.8, linestyle="--", zorder=1)
        _choose_ticks(axes, [v for c in (*own.values(), *parent.values()) for v in c.values()])
        drawing = io.StringIO()
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        axes.figure.figure.savefig(drawing, format="svg", metadata=no_metadata)
    return Chart(_inline(drawing.getvalue()), legend if parent or any(own) else [], undrawn)


def _plot(axes: Axes, curve: Curve, colour: str) -> int:
    """Draws a curve, and returns how many values it had to leave out."""
    values = np.array(list(curve.values()))
    undrawn = ~(np.abs(values) < _LARGEST)
    values[undrawn] = np.nan
    few = np.count_nonzero(~undrawn) <= _MOST_MARKERS
    style = {"marker": "o", "markersize": 3, "linewidth": 1.5} if few else {"linewidth": 1}
    axes.plot(list(curve), values, color=colour, **style)
    return int(undrawn.sum())


def _choose_ticks(axes: Axes, values: list[float]) -> None:
    are_counts = all(0 <= value < _LARGEST and value.is_integer() for value in values)
    if are_counts:
        top = max(*values, 1)
        axes.set_ylim(-0.05 * top, 1.08 * top)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=are_counts, steps=[1, 2, 5, 10]))


def _inline(svg: str) -> str:
    """Returns SVG for use within a page: no prolog, namespaces, size, or ids that would clash."""
    box = re.search(r'<svg [^>]*(viewBox="[^"]*")[^>]*>', svg)
    assert box is not None
    return f"<svg {box[1]}>" + re.sub(r'<g id="[^"]*"', "<g", svg[box.end() :])
