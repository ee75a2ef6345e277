"""The report's page: one file, with no script and nothing to fetch."""

import base64
import statistics
from collections.abc import Sequence
from typing import Any

import jinja2

from stillhouse.core.report.runs import Run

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
{% for row in rows %}<tr>{% for cell in row %}<td>{{ shown(cell) }}</td>{% endfor %}</tr>
{% endfor %}</table>
{% endfor %}</body></html>
"""


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)


def _latest(run: Run) -> dict[str, Any]:
    values = {key: own for key in run.keys if (own := run.series(key)[1])}
    summary = {"state": "finished" if run.finished else "not finished", "step": max(values.get("step", [0]))}
    summary |= {
        key: values[key][-1] for key in values if key in ("loss", "reward") or key.startswith(("val_", "test_"))
    }
    return summary | {
        f"median {key}": statistics.median(values[key]) for key in ("tokens_per_second", "mfu") if key in values
    }


def _side_by_side(columns: Sequence[dict[str, Any]]) -> list[list[Any]]:
    return [[key, *(own.get(key) for own in columns)] for key in dict.fromkeys(key for own in columns for key in own)]


def _samples(run: Run) -> list[list[Any]]:
    """Of the first evaluation and the last."""
    evaluations = [(row["step"], key, row[key]) for row in run.rows for key in row if isinstance(row[key], list)]
    steps = [step for step, _, _ in evaluations[:1] + evaluations[-1:]]
    return [
        [run.name, step, key.removesuffix("_samples"), *map(sample.get, ("prompt", "answer", "reference"))]
        for step, key, samples in evaluations
        for sample in samples
        if step in steps and isinstance(sample, dict)
    ]


def render(runs: Sequence[Run], picture: bytes) -> str:
    names, settings = [run.name for run in runs], _side_by_side([run.config for run in runs])
    differing = [row for row in settings if any(cell != row[1] for cell in row[2:]) and row[0] != "run.dir"]
    tables = [
        ("Latest figures", ["", *names], _side_by_side(list(map(_latest, runs)))),
        ("Settings that differ", ["", *names], differing),
        (
            "Generated samples",
            ["run", "step", "split", "prompt", "answer", "reference"],
            [r for run in runs for r in _samples(run)],
        ),
    ]
    template = jinja2.Environment(autoescape=True).from_string(TEMPLATE)
    return template.render(
        title=", ".join(names), picture=base64.b64encode(picture).decode(), tables=tables, shown=_shown
    )
