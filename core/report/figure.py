"""The report's picture."""

import io
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from stillhouse.core.errors import import_extra
from stillhouse.core.report.runs import Run

STEP_KEYS = ("loss", "ce_loss", "kd_loss", "reward", "lr", "grad_norm", "tokens_per_second", "answer_length")
MINOR = re.compile(r"val_(kd_loss|teacher_\w+|top1_agreement|samples)")
TIME_PARTS = (
    "data",
    "rollout",
    "idle",
    "teacher",
    "reference",
    "forward_backward",
    "optimizer",
    "evaluation",
    "saving",
    "other",
)
COLUMNS, MAX_POINTS = 4, 400
DASHES = ("-", "--", ":", "-.")


def _panels(runs: Sequence[Run]) -> list[str]:
    """Without those that are all zero, or that repeat the loss."""
    evaluated = (key for run in runs for key in run.keys if key.startswith("val_") and "/" not in key)
    keys = [key for key in dict.fromkeys([*STEP_KEYS, *evaluated]) if not MINOR.fullmatch(key)]

    def says_something(key: str, run: Run) -> bool:
        repeats = re.search("(ce|kd)_loss$", key) and run.series(key) == run.series(
            re.sub("(ce|kd)_loss$", "loss", key)
        )
        return bool(run.series(key)[1]) and not repeats and (any(run.series(key)[1]) or not key.endswith("_loss"))

    return [key for key in keys if any(says_something(key, run) for run in runs)]


def _curves(axes: Any, key: str, runs: Sequence[Run]) -> None:
    sources: dict[str, Any] = {}
    for index, run in enumerate(runs):
        for number, own in enumerate([key, *(other for other in run.keys if other.startswith(f"{key}/"))]):
            # A long run is averaged in equal stretches.
            steps, values = (
                [part.mean() for part in np.array_split(side, min(len(side), MAX_POINTS))] if side else []
                for side in run.series(own)
            )
            style = {"marker": "o" * (len(steps) < 30), "markersize": 3, "linewidth": 0.9 if number else 1.5}
            (line,) = axes.plot(steps, values, DASHES[number and 1 + (number - 1) % 3], color=f"C{index}", **style)
            if number:
                sources.setdefault(own.partition("/")[2], line)
    axes.set(title=key.replace("_", " "), xlabel="step")
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=5)
    axes.grid(alpha=0.25)
    if sources:
        axes.legend(list(sources.values()), list(sources), fontsize=7)


def _time_split(axes: Any, runs: Sequence[Run]) -> None:
    left = np.zeros(len(runs))
    for index, part in enumerate(TIME_PARTS):
        seconds = np.array([sum(run.series(f"{part}_seconds")[1]) / max(1, len(run.series("lr")[0])) for run in runs])
        if seconds.any():
            axes.barh(
                range(len(runs)), seconds, 0.6, left, label=part.replace("_", " and "), color=f"C{index}", alpha=0.6
            )
        left += seconds
    axes.set_yticks(range(len(runs)), [run.name[-16:] for run in runs])
    axes.set(title="where a step's time goes", xlabel="seconds", ylim=(len(runs) * 1.6, -0.5))
    if left.any():
        axes.legend(fontsize=7, ncols=2 * len(axes.get_subplotspec().colspan), loc="lower center")


def draw(runs: Sequence[Run]) -> bytes:
    matplotlib, keys = import_extra("matplotlib", "matplotlib", "stillhouse report"), _panels(runs)
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    rows, picture = math.ceil((len(keys) + 1) / COLUMNS), io.BytesIO()
    # A run's name is text, never a formula. The warnings are about letters that the font lacks.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings(action="ignore"):
        figure = Figure((3.4 * COLUMNS, 2.6 * rows + 0.4), dpi=100, layout="constrained")
        for number, key in enumerate(keys, 1):
            _curves(figure.add_subplot(rows, COLUMNS, number), key, runs)
        _time_split(figure.add_subplot(rows, COLUMNS, (len(keys) + 1, rows * COLUMNS)), runs)
        handles = [Line2D([], [], color=f"C{index}") for index in range(len(runs))]
        figure.legend(handles, [run.name for run in runs], loc="outside upper center", ncols=6, frameon=False)
        figure.savefig(picture, format="png")
    return picture.getvalue()
