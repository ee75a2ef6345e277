"""Renders a comparison as one HTML file. It has no script and fetches nothing, and the template escapes all text."""

import json
import math
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from stillhouse.core.comparison.results import Comparison, ModelResult, megabytes
from stillhouse.core.comparison.targets import ByTarget
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.evaluation.evaluator import question_of
from stillhouse.core.monitoring.console import shortened, token_texts
from stillhouse.core.utils.logging import format_value, printable

# A page begins with this, by which a later comparison knows that it may replace it.
FIRST_LINES = '<!DOCTYPE html>\n<meta charset="utf-8">\n<meta name="generator" content="stillhouse compare">'
CONTEXT_CHARACTERS = 2000  # of each stretch of a row that has no targets
DARKEST_KL = 2.0  # a token's shade grows with the square root of its KL, up to this
LOWEST_KL = 1e-5  # the plot's axis is logarithmic, so a model that is nearer to its teacher is drawn here
ROUND_FACTORS = (1, 2, 5)
UNSHOWN = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # a browser would drop these, so they are spelled out


class Token(NamedTuple):
    """A target token with its shade and what hovering over it shows, or else a stretch of other tokens."""

    text: str
    shade: float = 0.0  # from 0 to 1
    details: str = ""


class Tick(NamedTuple):
    place: float  # along its axis, from 0 to 1
    label: str


class Point(NamedTuple):
    """A model in the plot. Each coordinate is from 0 to 1."""

    number: int
    path: str
    x: float
    y: float
    low: float
    high: float


class Plot(NamedTuple):
    points: list[Point]
    teacher_x: float
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def _round_values(low: float, high: float) -> list[float]:
    """Returns 1, 2 and 5 times the powers of ten, from the last that is below `low` to the first above `high`."""
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    values = [factor * 10.0**power for power in powers for factor in ROUND_FACTORS]
    first = max(index for index, value in enumerate(values) if value < low)
    last = min(index for index, value in enumerate(values) if value > high)
    return values[first : last + 1]


def _plot(comparison: Comparison) -> Plot:
    """Places each model by its size, and by the logarithm of its KL."""
    largest = max(model.bytes for model in (comparison.teacher, *comparison.models))
    x_step = _round_values(largest / 8, largest / 8)[-1]
    x_steps = math.floor(largest / x_step) + 1
    x_ticks = [Tick(step / x_steps, format_value(step * x_step / 1e6)) for step in range(x_steps + 1)]

    ranges = {}  # by the model's number: its KL, and the ends of its interval
    for number, model in enumerate(comparison.models, 1):
        kl = model.estimates["kl"]
        if math.isfinite(kl.value):
            ranges[number] = [max(LOWEST_KL, end if math.isfinite(end) else kl.value) for end in kl]
    ends = [end for kls in ranges.values() for end in kls] or [1.0]
    y_values = _round_values(min(ends), max(ends))

    def y_of(kl: float) -> float:
        return math.log(kl / y_values[0]) / math.log(y_values[-1] / y_values[0])

    points = []
    for number, kls in ranges.items():
        model = comparison.models[number - 1]
        points.append(Point(number, model.path, model.bytes / (x_step * x_steps), *map(y_of, kls)))
    y_ticks = [Tick(y_of(value), format_value(value)) for value in y_values]
    return Plot(points, comparison.teacher.bytes / (x_step * x_steps), x_ticks, y_ticks)


def _details(by_target: ByTarget, target: int, tokenizer: Any) -> str:
    """Returns a target's KL and both models' likeliest tokens, in two columns."""

    def likeliest(side: str) -> Iterator[str]:
        for token, logprob in zip(by_target[f"{side}_ids"][target], by_target[f"{side}_logprobs"][target], strict=True):
            (text,) = token_texts([int(token)], tokenizer)
            yield f"{math.exp(logprob):6.1%} {json.dumps(text, ensure_ascii=False)}"

    pairs = [("teacher", "model"), *zip(likeliest("teacher"), likeliest("model"), strict=True)]
    width = max(len(left) for left, _ in pairs)
    lines = [f"{left:{width}}  {right}" for left, right in pairs]
    return "\n".join([f"KL {max(by_target['kl'][target], 0):.3f}", *lines])


def _tokens(dataset: Dataset, sample: int, by_target: ByTarget, tokenizer: Any) -> Iterator[Token]:
    texts = token_texts(dataset.ids(sample).tolist(), tokenizer, dataset.images(sample))
    is_target = dataset.labels(sample) != NO_TARGET
    targets = np.cumsum(is_target) - 1  # by position: the number of the latest target
    shades = np.nan_to_num(by_target["kl"] / DARKEST_KL, nan=1.0).clip(0, 1) ** 0.5
    for are_targets, positions in groupby(range(len(texts)), key=is_target.__getitem__):
        if not are_targets:
            yield Token(shortened("".join(texts[position] for position in positions), CONTEXT_CHARACTERS))
            continue
        for position in positions:
            target = targets[position]
            text = texts[position].replace("\n", "↵\n") or "·"  # or there would be nothing to shade
            yield Token(text, float(shades[target]), _details(by_target, target, tokenizer))


def _furthest_rows(dataset: Dataset, model: ModelResult, tokenizer: Any) -> Iterator[dict[str, Any]]:
    for row, by_sample in model.furthest.items():
        samples = [list(_tokens(dataset, sample, by_target, tokenizer)) for sample, by_target in by_sample.items()]
        yield {"row": row, "kl": model.metrics["kl"].of_row(row), "samples": samples}


def _prompts(comparison: Comparison, count: int) -> Iterator[dict[str, Any]]:
    """Yields the first prompts, each with the row's own answer and those of all models."""
    for row, first in list(comparison.models[0].answers.items())[:count]:
        reference = first.columns["reference"]
        answers = [] if reference is None else [("the row's own", str(reference))]
        for number, model in enumerate((comparison.teacher, *comparison.models)):
            if row in model.answers:
                answers.append((f"{number}: {model.path}" if number else "the teacher", model.answers[row].text))
        yield {"row": row, "text": shortened(question_of(first), CONTEXT_CHARACTERS), "answers": answers}


def render_page(comparison: Comparison, tokenizer: Any, shown_prompts: int) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": format_value, "megabytes": megabytes}
    dataset = comparison.dataset
    body = environment.get_template("page.html").render(
        comparison=comparison,
        data=", ".join(part.source.path for part in dataset.parts),
        plot=_plot(comparison),
        darkest_kl=DARKEST_KL,
        furthest=[list(_furthest_rows(dataset, model, tokenizer)) for model in comparison.models],
        prompts=list(_prompts(comparison, shown_prompts)),
    )
    body = UNSHOWN.sub(lambda found: printable(found[0]), body)
    return f"{FIRST_LINES}\n{body}\n"
