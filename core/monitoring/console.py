"""What a person sees of a run: its model, a sample with its targets marked, and then its progress."""

import math
import re
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from itertools import groupby
from numbers import Real
from typing import Any, NamedTuple

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.data.tokens.text_format import TextStream
from stillhouse.core.model.batch import Image
from stillhouse.core.model.transformer import Transformer, weight_shapes
from stillhouse.core.monitoring.metrics import Metrics, is_sample_table
from stillhouse.core.utils.device import peak_memory
from stillhouse.core.utils.logging import format_bytes, log, printable, rank_log
from stillhouse.core.utils.run_log import log_to_file
from stillhouse.kernels.deltanet.ops import rule_backend
from stillhouse.parallel.mesh import Mesh, launched_rank

TARGET_COLOUR = "\x1b[32;4m"  # green, and underlined so that spaces show
PLAIN = "\x1b[0m"
SHOWN_CHARACTERS = 600  # of one span of text; the middle of a longer one is left out

# What a step's line shows after the loss, if the row has it: the label for each metric.
STEP_LINE_METRICS = {"reward": "reward", "dpo_margin": "margin", "dpo_accuracy": "accuracy"}

# What an evaluation's line leaves to metrics.jsonl and the trackers.
NOT_SHOWN = re.compile(
    r"""
    step | best_step
    | (val|test)_(kd_loss|teacher_entropy|teacher_mass|top1_agreement)(/.*)?  # in all, and for each source
    | (val|test)_(ce_loss|perplexity|token_accuracy)/.*                       # for each source only
    """,
    re.VERBOSE,
)


class TextSpan(NamedTuple):
    """The text of neighbouring tokens that are all targets, or all not."""

    text: str
    is_target: bool


def token_texts(ids: Sequence[int], tokenizer: Any, images: Sequence[Image] = ()) -> list[str]:
    """Returns a text for each token. A character that takes several tokens goes with the last of them."""
    if tokenizer is None:
        return [f" {token}" if position else str(token) for position, token in enumerate(ids)]
    stream = TextStream(partial(tokenizer.decode, clean_up_tokenization_spaces=False))
    texts = [stream.add(token) for token in ids]
    if texts:
        texts[-1] += stream.finish()
    for image in images:
        size = image.stop - image.start
        texts[image.start : image.stop] = [f"<image {image.path}: {size:,} tokens>"] + [""] * (size - 1)
    return texts


def text_spans(
    ids: Sequence[int], is_target: Sequence[bool], tokenizer: Any, images: Sequence[Image] = ()
) -> list[TextSpan]:
    """Decodes a sample, split wherever its targets begin or end."""
    runs = groupby(zip(token_texts(ids, tokenizer, images), is_target, strict=True), key=lambda pair: pair[1])
    return [TextSpan("".join(text for text, _ in pairs), is_target) for is_target, pairs in runs]


def shortened(text: str, limit: int | None) -> str:
    """Returns the text without its middle, if it has more than `limit` characters."""
    if limit is None or len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} ... {text[-half:]}"


def marked(spans: Sequence[TextSpan], limit: int | None, in_colour: bool = False) -> str:
    """Returns the text with its targets in [[double brackets]] or in colour, each span shortened to `limit`."""
    pieces = []
    for span in spans:
        text = printable(shortened(span.text, limit))
        if not span.is_target:
            pieces.append(text)
        elif in_colour:
            lines = text.replace("\n", "↵\n").split("\n")  # a line break has no colour of its own
            pieces.append("\n".join(f"{TARGET_COLOUR}{line}{PLAIN}" for line in lines))
        else:
            pieces.append(f"[[{text}]]")
    return "".join(pieces)


def show_model(role: str, name: str, model: Transformer, trainable: Sequence[str] = ()) -> None:
    """Logs the whole model's size and kernels, and with several ranks what each one holds."""
    sizes = {tensor: math.prod(shape) for tensor, shape in weight_shapes(model.spec).items()}
    trainable_count = sum(sizes[tensor] for tensor in trainable)
    counts = f"{sum(sizes.values()):,} parameters, {trainable_count:,} trainable"
    kernels = model.attention_path
    if model.spec.has_delta_net:
        kernels += f"; DeltaNet: {rule_backend(model.kernels.backend, model.mesh.device, model.dtype)}"
    log.info("%s: %s (%s), %s; attention: %s", role, name, model.spec.family, counts, kernels)
    if model.mesh.world.size == 1:
        return

    # A rank holds the layers of its pipeline chunks, and its tensor-parallel slice of each.
    spans = [model.chunk_layers[chunk] for chunk in model.chunks]
    layers = ", ".join(f"{span.start}-{span.stop - 1}" for span in spans if span) or "none"
    local_count = sum(weight.numel for weight in model.weights)
    local_trainable = sum(weight.numel for weight in model.weights if weight.trainable)
    counts = f"{local_count:,} parameters, {local_trainable:,} trainable"
    if model.sharded is not None:
        counts += ", sharded by ZeRO-3"
    rank_log.info("%s: %s layers %s, %s", model.mesh.describe_rank(), role, layers, counts)


def show_memory(mesh: Mesh, moment: str) -> None:
    """Logs each rank's own peak memory so far."""
    rank = f"{mesh.describe_rank()}: " if mesh.world.size > 1 else ""
    rank_log.info("%speak memory after %s: %s", rank, moment, format_bytes(peak_memory(mesh.device)))


def show_sample(dataset: Dataset, tokenizer: Any) -> None:
    """Logs the first sample that has targets, so that a wrong template or loss mask is seen at once."""
    index = int((dataset.target_counts > 0).argmax())
    is_target = (dataset.labels(index) != NO_TARGET).tolist()
    spans = text_spans(dataset.ids(index).tolist(), is_target, tokenizer, dataset.images(index))
    log.info("A sample, with its target tokens in [[double brackets]]:\n%s", marked(spans, SHOWN_CHARACTERS))


def _describe_step(row: Metrics) -> str:
    parts = [f"loss {row['loss']:.4f}"]
    for name, label in STEP_LINE_METRICS.items():
        if name in row:
            parts.append(f"{label} {row[name]:.3f}")
    parts.append(f"{row['tokens_per_second']:,.0f} tokens/s")
    return "  ".join(parts)


def describe_row(row: Metrics) -> str:
    """Returns an evaluation's or a callback's metrics on one line, then a line for each column of each sample."""
    metrics = []
    sample_lines = []
    for name, value in row.items():
        if value is None or NOT_SHOWN.fullmatch(name):
            continue
        if is_sample_table(value):
            cells = [(column, text) for sample in value for column, text in sample.items() if text is not None]
            sample_lines += [f"  {column}: {shortened(str(text), SHOWN_CHARACTERS)}" for column, text in cells]
        elif isinstance(value, Real):
            metrics.append(f"{name} {value:.4f}")
        else:
            metrics.append(f"{name} {shortened(str(value), SHOWN_CHARACTERS)}")
    return "\n".join(["  ".join(metrics), *sample_lines])


class ProgressDisplay:
    """Shows progress through steps, samples or prompts: a bar on a terminal, and a line per update anywhere else.

    Only the first rank shows it. It is also a `Tracker`, which is how a run's rows reach the console.

    Args:
        unit: What is counted, such as `step`.
        done: How many were done before this process began.
        total: How many there are in all.
    """

    def __init__(self, unit: str, done: int, total: int) -> None:
        self.unit = unit
        self.done_at_start = done
        self.total = total
        self.began = time.monotonic()
        self.bar = None
        if launched_rank() == 0 and sys.stdout.isatty():
            status = TextColumn("{task.description}", markup=False)
            self.bar = Progress(TextColumn(unit), MofNCompleteColumn(), BarColumn(), status)
            self.task = self.bar.add_task("", total=total, completed=done)
            self.bar.start()

    def update(self, done: int, status: str) -> None:
        seconds_each = (time.monotonic() - self.began) / max(done - self.done_at_start, 1)
        time_left = timedelta(seconds=round(seconds_each * (self.total - done)))
        status = f"{status}  {time_left} left"
        if self.bar is None:
            log.info("%s %d/%d  %s", self.unit, done, self.total, status)
        else:
            self.bar.update(self.task, completed=done, description=status)
            log_to_file(f"{self.unit} {done}/{self.total}  {status}")

    def write(self, row: Metrics) -> None:
        if "loss" in row and "tokens_per_second" in row:  # a training step's row
            if row["step"] == self.done_at_start + 1:  # the start-up says nothing of the time that is left
                self.began = time.monotonic() - row["step_seconds"]
            self.update(row["step"], _describe_step(row))
        elif description := describe_row(row):
            log.info("step %d  %s", row["step"], description)

    def close(self, failed: bool = False) -> None:
        if self.bar is not None:
            self.bar.stop()
