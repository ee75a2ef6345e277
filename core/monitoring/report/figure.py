"""The report's picture: a panel for each metric, with a colour for each run, and where a step's time goes."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from stillhouse.core.monitoring.metric_names import TIME_PARTS
from stillhouse.core.monitoring.report.runs import Run, Series
from stillhouse.core.monitoring.report.selection import plotted_metrics
from stillhouse.core.utils.errors import import_extra

COLUMNS = 4
MAX_POINTS = 400  # of one curve
MARKED_BELOW = 30  # a curve of fewer points shows each one
BREAKDOWN_DASHES = ("--", ":", "-.")


def _thinned(values: Sequence[float]) -> list[float]:
    """At most MAX_POINTS values: a long run is averaged in equal stretches."""
    if not values:
        return []
    return [stretch.mean() for stretch in np.array_split(values, min(len(values), MAX_POINTS))]


def _plot_series(axes: Any, series: Series, **style: Any) -> Any:
    marker = "o" if len(series.steps) < MARKED_BELOW else ""
    (line,) = axes.plot(_thinned(series.steps), _thinned(series.values), marker=marker, markersize=3, **style)
    return line


def _plot_metric(axes: Any, name: str, runs: Sequence[Run]) -> None:
    """A solid line for each run, and a dashed one for each part of a breakdown, such as `val_loss/NAME`."""
    prefix = f"{name}/"
    legend: dict[str, Any] = {}
    for run_index, run in enumerate(runs):
        color = f"C{run_index}"
        _plot_series(axes, run.series(name), color=color, linestyle="-", linewidth=1.5)
        parts = [other for other in run.metric_names if other.startswith(prefix)]
        for part_index, part in enumerate(parts):
            dashes = BREAKDOWN_DASHES[part_index % len(BREAKDOWN_DASHES)]
            line = _plot_series(axes, run.series(part), color=color, linestyle=dashes, linewidth=0.9)
            legend.setdefault(part.removeprefix(prefix), line)
    axes.set(title=name.replace("_", " "), xlabel="step")
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=5)
    axes.grid(alpha=0.25)
    if legend:
        axes.legend(list(legend.values()), list(legend), fontsize=7)


def _seconds_per_step(run: Run, part: str) -> float:
    step_count = len(run.series("lr").steps)  # only a training step's row has `lr`
    return sum(run.series(f"{part}_seconds").values) / max(1, step_count)


def _plot_time_split(axes: Any, runs: Sequence[Run]) -> None:
    """A stacked bar for each run."""
    positions = range(len(runs))
    bar_ends = np.zeros(len(runs))
    for index, part in enumerate(TIME_PARTS):
        seconds = np.array([_seconds_per_step(run, part) for run in runs])
        if seconds.any():
            label = part.replace("_", " and ")
            axes.barh(positions, seconds, height=0.6, left=bar_ends, label=label, color=f"C{index}", alpha=0.6)
        bar_ends += seconds
    axes.set_yticks(positions, [run.name[-16:] for run in runs])
    # The first run is at the top, and the room below the last is for the legend.
    axes.set(title="where a step's time goes", xlabel="seconds", ylim=(len(runs) * 1.6, -0.5))
    if bar_ends.any():
        spanned_columns = len(axes.get_subplotspec().colspan)
        axes.legend(fontsize=7, ncols=2 * spanned_columns, loc="lower center")


def draw(runs: Sequence[Run]) -> bytes:
    """The picture, as a PNG."""
    matplotlib = import_extra("matplotlib", "matplotlib", "stillhouse report")
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    names = plotted_metrics(runs)
    rows = math.ceil((len(names) + 1) / COLUMNS)
    picture = io.BytesIO()
    # A run's or a metric's name is text, never a formula. The warnings are about letters that the font lacks.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(3.4 * COLUMNS, 2.6 * rows + 0.4), dpi=100, layout="constrained")
        for cell, name in enumerate(names, start=1):
            _plot_metric(figure.add_subplot(rows, COLUMNS, cell), name, runs)
        rest_of_last_row = (len(names) + 1, rows * COLUMNS)
        _plot_time_split(figure.add_subplot(rows, COLUMNS, rest_of_last_row), runs)
        handles = [Line2D([], [], color=f"C{index}") for index in range(len(runs))]
        figure.legend(handles, [run.name for run in runs], loc="outside upper center", ncols=6, frameon=False)
        figure.savefig(picture, format="png")
    return picture.getvalue()
