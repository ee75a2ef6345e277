"""What a person sees of a run: a summary at the start, then progress."""

import re
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from itertools import groupby
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows import NO_TARGET
from stillhouse.core.device import peak_memory
from stillhouse.core.logs import format_bytes, log, rank_log
from stillhouse.core.model.mixers import recurrence_path
from stillhouse.core.model.transformer import Transformer, weight_shapes
from stillhouse.core.training.metrics import Row
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.mesh import Mesh

SHOWN_CHARACTERS = 600  # of each marked or unmarked stretch


def show_model(role: str, name: str, model: Transformer, trainable: Sequence[str] = ()) -> None:
    sizes = {name: Box.whole(name, shape).numel for name, shape in weight_shapes(model.spec).items()}
    counts = f"{sum(sizes.values()):,} parameters, {sum(sizes[name] for name in trainable):,} trainable"
    paths = model.attention_path
    if model.spec.recurrence:
        paths += f"; DeltaNet: {recurrence_path(model.mesh.device, model.dtype)}"
    log.info("%s: %s (%s), %s; attention: %s", role, name, model.spec.family, counts, paths)
    if model.mesh.world.size > 1:
        held = sum(weight.numel for weight in model.weights)
        trained = sum(weight.numel for weight in model.weights if weight.trainable)
        layers = ", ".join(f"{span.start}-{span.stop - 1}" for i in model.chunks if (span := model.stages[i])) or "none"
        rank_log.info(
            "%s: %s layers %s, %s parameters, %s trainable",
            *(model.mesh.describe_rank(), role, layers, f"{held:,}", f"{trained:,}"),
        )


def show_memory(mesh: Mesh, moment: str) -> None:
    who = f"{mesh.describe_rank()}: " if mesh.world.size > 1 else ""
    rank_log.info("%speak memory after %s: %s", who, moment, format_bytes(peak_memory(mesh.device)))


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def show_sample(dataset: Dataset, tokenizer: Any) -> None:
    index = int((dataset.target_counts > 0).argmax())
    pairs = zip(dataset.ids(index).tolist(), (dataset.labels(index) != NO_TARGET).tolist(), strict=True)
    stretches = []
    for is_target, run in groupby(pairs, lambda pair: pair[1]):
        ids = [token for token, _ in run]
        text = " ".join(map(str, ids)) if tokenizer is None else tokenizer.decode(ids)
        stretches.append(f"[[{_shortened(text)}]]" if is_target else _shortened(text))
    log.info("A sample, with its target tokens in [[double brackets]]:\n%s", "".join(stretches))


def describe_evaluation(row: Row) -> str:
    minor = r"step|best_step|[a-z]+_((kd_loss|teacher_\w+|top1_agreement)(/.*)?|(ce_loss|perplexity|token_accuracy)/.*)"
    samples = [sample for value in row.values() if isinstance(value, list) for sample in value]
    shown = [key for key in row if not re.fullmatch(minor, key) and not isinstance(row[key], list)]
    lines = [
        f"  {name}: {_shortened(str(text))}" for sample in samples for name, text in sample.items() if text is not None
    ]
    return "\n".join(["  ".join(f"{key} {row[key]:.4f}" for key in shown), *lines])


class ProgressDisplay:
    """A bar on a terminal, and a line per update anywhere else."""

    def __init__(self, unit: str, done: int, total: int) -> None:
        self.unit, self.first, self.total, self.began = unit, done, total, time.monotonic()
        self.bar = None
        if sys.stdout.isatty():
            status = TextColumn("{task.description}", markup=False)
            self.bar = Progress(TextColumn(unit), MofNCompleteColumn(), BarColumn(), status)
            self.task = self.bar.add_task("", total=total, completed=done)
            self.bar.start()

    def update(self, done: int, status: str) -> None:
        left = (time.monotonic() - self.began) / max(done - self.first, 1) * (self.total - done)
        status = f"{status}  {timedelta(seconds=round(left))} left"
        if self.bar is None:
            log.info("%s %d/%d  %s", self.unit, done, self.total, status)
        else:
            self.bar.update(self.task, completed=done, description=status)

    def write(self, row: Row) -> None:
        if "loss" in row:
            reward = f"  reward {row['reward']:.3f}" if "reward" in row else ""
            self.update(row["step"], f"loss {row['loss']:.4f}{reward}  {row['tokens_per_second']:,.0f} tokens/s")
        else:
            log.info("step %d  %s", row["step"], describe_evaluation(row))

    def close(self, failed: bool = False) -> None:
        if self.bar is not None:
            self.bar.stop()
