"""`stillhouse report`: a picture of some runs' metrics, and a page with no script and nothing to fetch."""

import base64
import io
import math
import re
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import yaml

from stillhouse.core.config.trees import flatten
from stillhouse.core.monitoring.episode_log import EpisodeRow, describe_message, first_and_last_episodes
from stillhouse.core.monitoring.metrics import DETAILS, MAIN_METRICS, TIME_PARTS, Metrics, is_sample_table, read_rows
from stillhouse.core.utils.errors import UserError, import_extra
from stillhouse.core.utils.files import read_text, writing
from stillhouse.core.utils.logging import format_value, log

BUILT_IN_LOSS = re.compile(r"(?P<split>val_|)(?P<term>ce_|kd_|dpo_|)loss")
COLUMNS = 4
MAX_POINTS = 400  # of one curve
MARKED_BELOW = 30  # a curve of fewer points shows each one
SHOWN_EPISODES = 2  # of a step
BREAKDOWN_DASHES = ("--", ":", "-.")

TEMPLATE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
body { font: 15px system-ui, sans-serif; max-width: 1360px; margin: 2em auto; padding: 0 1em; color: #222 }
img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3em 1.5em .3em 0; text-align: left; vertical-align: top; border-bottom: 1px solid #ddd }
td { white-space: pre-wrap; overflow-wrap: anywhere; max-width: 32em }
</style></head><body>
<h1>{{ title }}</h1>
<img alt="Losses, learning rate, throughput, evaluations and time, by step" src="data:image/png;base64,{{ picture }}">
{% for heading, header, rows in tables if rows %}
<h2>{{ heading }}</h2>
<table><tr>{% for cell in header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row %}<td>{{ format_value(cell) }}</td>{% endfor %}</tr>
{% endfor %}</table>
{% endfor %}</body></html>
"""

HEADLINE_METRICS = ("loss", "reward", "dpo_margin", "dpo_accuracy")  # a step's, whose latest values are listed
SAMPLE_COLUMNS = ("prompt", "answer", "reference")


class Series(NamedTuple):
    """The values of one metric, each with its step."""

    steps: list[int]
    values: list[float]


@dataclass(frozen=True)
class ReportedRun:
    """What a report reads of a run's folder. The run may still be writing."""

    name: str
    config: dict[str, Any]  # by dotted key
    rows: list[Metrics]
    finished: bool
    episodes: Sequence[EpisodeRow] = ()  # a few of its first step and of its last

    def series(self, name: str) -> Series:
        """Returns one metric over the steps at which it is a finite number. A boolean counts as 0 or 1."""
        rows = [row for row in self.rows if isinstance(row.get(name), int | float)]
        return Series(steps=[row["step"] for row in rows], values=[row[name] for row in rows])

    @cached_property
    def metric_names(self) -> list[str]:
        """Lists every name in the rows, in order of first appearance."""
        return list(dict.fromkeys(name for row in self.rows for name in row))


def _read_config(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return flatten(yaml.safe_load(read_text(path)))
    except (yaml.YAMLError, AttributeError):
        raise UserError(f"{path} is damaged. Restore it, or remove it") from None


def read_runs(folders: Sequence[Path]) -> list[ReportedRun]:
    """Reads each run, and names it after its folder, or by its whole path where two folders have one name."""
    names = [folder.resolve().name for folder in folders]
    runs = []
    for folder, name in zip(folders, names, strict=True):
        if not (folder / "metrics.jsonl").is_file():
            raise UserError(f"{folder} has no metrics.jsonl. Give the run.dir of a run that has begun")
        shown = name if names.count(name) == 1 else str(folder)
        config = _read_config(folder / "config.yaml")
        episodes = first_and_last_episodes(folder, SHOWN_EPISODES)
        runs.append(ReportedRun(shown, config, read_rows(folder), (folder / "final").exists(), episodes))
    return runs


def _is_breakdown(name: str, run: ReportedRun) -> bool:
    """Returns whether this is a source's or a reward's part of another metric, as `val_loss/NAME` is of `val_loss`."""
    return "/" in name and name.partition("/")[0] in run.metric_names


def user_metrics(run: ReportedRun) -> list[str]:
    """Returns the names that loss terms and callbacks chose, other than those of an evaluation."""
    names = [name for name in run.metric_names if name not in MAIN_METRICS and name not in DETAILS]
    return [name for name in names if not name.startswith(("val_", "test_")) and not _is_breakdown(name, run)]


def _is_informative(name: str, run: ReportedRun) -> bool:
    """Returns whether the run has the metric, unless it is a built-in loss that is all zero or is the whole loss."""
    series = run.series(name)
    if not series.values:
        return False
    loss = BUILT_IN_LOSS.fullmatch(name)
    if loss is None or name == "loss":
        return True
    is_whole_loss = bool(loss["term"]) and series == run.series(f"{loss['split']}loss")
    return any(series.values) and not is_whole_loss


def plotted_metrics(runs: Sequence[ReportedRun]) -> list[str]:
    """Returns a name for each panel: the main metrics, the validation split's, then the user's."""
    names = list(MAIN_METRICS)
    for run in runs:
        names += [name for name in run.metric_names if name.startswith("val_") and not _is_breakdown(name, run)]
    for run in runs:
        names += user_metrics(run)
    names = [name for name in dict.fromkeys(names) if name not in DETAILS]
    return [name for name in names if any(_is_informative(name, run) for run in runs)]


def _plot_series(axes: Any, series: Series, **style: Any) -> Any:
    """Draws at most `MAX_POINTS`, for which a long run is averaged in equal stretches."""
    stretches = np.array_split(np.column_stack(series), MAX_POINTS)
    points = np.reshape([stretch.mean(0) for stretch in stretches if len(stretch)], (-1, 2))  # a step and a value each
    (line,) = axes.plot(*points.T, marker="o" if len(points) < MARKED_BELOW else "", markersize=3, **style)
    return line


def _plot_metric(axes: Any, name: str, runs: Sequence[ReportedRun]) -> None:
    """Draws a solid line for each run, and a dashed one for each part of a breakdown, such as `val_loss/NAME`."""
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


def _seconds_per_step(run: ReportedRun, part: str) -> float:
    step_count = len(run.series("lr").steps)  # only a training step's row has `lr`
    return sum(run.series(f"{part}_seconds").values) / max(1, step_count)


def _plot_time_split(axes: Any, runs: Sequence[ReportedRun]) -> None:
    """Draws a stacked bar for each run."""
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


def _draw(runs: Sequence[ReportedRun]) -> bytes:
    """Returns a PNG with a panel for each metric, a colour for each run, and where a step's time goes."""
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


def _side_by_side(columns: Sequence[dict[str, Any]]) -> list[list[Any]]:
    """Returns a row for each key of any column: the key, then each column's value."""
    keys = dict.fromkeys(key for column in columns for key in column)
    return [[key, *(column.get(key) for column in columns)] for key in keys]


def _latest_metrics(run: ReportedRun) -> dict[str, Any]:
    latest: dict[str, Any] = {
        "state": "finished" if run.finished else "not finished",
        "step": max(run.series("step").values, default=0),
    }
    listed = {*HEADLINE_METRICS, *user_metrics(run)}
    for name in run.metric_names:
        values = run.series(name).values
        if values and (name in listed or name.startswith(("val_", "test_"))):
            label = f"{name} (metric)" if name in latest else name  # a user's metric may be called `state`
            latest[label] = values[-1]
    for name in ("tokens_per_second", "mfu"):
        if values := run.series(name).values:
            latest[f"median {name}"] = statistics.median(values)
    return latest


def _sample_rows(run: ReportedRun) -> list[list[Any]]:
    """Returns the generated samples of the first evaluation and of the last."""
    tables = [(row["step"], name, value) for row in run.rows for name, value in row.items() if is_sample_table(value)]
    rows = []
    for step, name, samples in tables:
        if step in (tables[0][0], tables[-1][0]):
            origin = [run.name, step, name.removesuffix("_samples")]
            rows += [origin + [sample.get(column) for column in SAMPLE_COLUMNS] for sample in samples]
    return rows


def _episode_rows(run: ReportedRun) -> list[list[Any]]:
    rows = []
    for episode in run.episodes:
        chat = "\n".join(line for message in episode["messages"] for line in describe_message(message))
        rows.append([run.name, episode["step"], episode["reward"], episode["finish_reason"], chat])
    return rows


def _render(runs: Sequence[ReportedRun], picture: bytes) -> str:
    """Returns the page's HTML. Every name and sample is escaped, so it shows as the text that it is."""
    names = [run.name for run in runs]
    samples = [row for run in runs for row in _sample_rows(run)]
    settings = _side_by_side([run.config for run in runs])
    differing = [row for row in settings if row[0] != "run.dir" and any(value != row[1] for value in row[2:])]
    tables = [
        ("Latest metrics", ["", *names], _side_by_side([_latest_metrics(run) for run in runs])),
        ("Settings that differ", ["", *names], differing),
        ("Generated samples", ["run", "step", "split", *SAMPLE_COLUMNS], samples),
        ("Episodes", ["run", "step", "reward", "end", "messages"], [row for run in runs for row in _episode_rows(run)]),
    ]
    template = jinja2.Environment(autoescape=True).from_string(TEMPLATE)
    encoded = base64.b64encode(picture).decode()
    return template.render(title=", ".join(names), picture=encoded, tables=tables, format_value=format_value)


def write_report(folders: Sequence[Path], page_path: Path) -> None:
    """Writes the page that compares the runs in `folders`, and its picture beside it."""
    runs = read_runs(folders)
    picture = _draw(runs)
    picture_path = page_path.with_suffix(".png")
    with writing(page_path):
        page_path.parent.mkdir(parents=True, exist_ok=True)
        picture_path.write_bytes(picture)
        page_path.write_text(_render(runs, picture), encoding="utf-8", errors="replace")
    log.info("Wrote %s and %s", page_path, picture_path)
