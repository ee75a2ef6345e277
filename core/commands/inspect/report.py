"""Prints the report of `stillhouse inspect`: each stage's samples and numbers, and then every warning."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

import numpy as np
from rich.console import Console

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.commands.inspect.dry_run import (
    DryRunStage,
    collect_warnings,
    describe_agreement,
    dry_run_stages,
    expected_rows,
    is_scanned,
)
from stillhouse.core.config.schema import Config
from stillhouse.core.data.dataset import Dataset, SourcePart
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.monitoring.console import Stretch, marked, shortened, stretches_of
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log, markdown_table, printable

SAMPLED_ANSWER = Stretch("<the model's own answer>", is_target=True)

TableRow = dict[str, str]


@dataclass(frozen=True)
class ExampleStyle:
    count: int  # of training rows. Each held-out split shows one
    limit: int | None  # characters in a stretch of text
    in_colour: bool


def _section(title: str, *paragraphs: str) -> None:
    print(printable(f"\n== {title} ==\n" + "\n\n".join(paragraphs)))


def _show_stage(stage: DryRunStage, style: ExampleStyle) -> None:
    inputs = stage.inputs
    prefix = f"Stage {stage.name}: " if stage.name else ""
    if style.count:
        marking = "green and underlined" if style.in_colour else "in [[double brackets]]"
        for split in inputs.datasets:
            _section(f"{prefix}Samples of data.{split}", f"Targets are {marking}.")
            for example in _examples(inputs, split, style):
                print(f"\n{example}")

    scans = _describe_scans(inputs.datasets)
    basis = "Every row was read, so the numbers are exact."
    if scans:
        basis = "\n  ".join(["Numbers with ~ are estimates, from a part of the rows. --all reads them all.", *scans])
    _section(f"{prefix}Sizes, and lengths in tokens", basis, markdown_table(_size_table(inputs)))
    _section(
        f"{prefix}Rows that are lost or cut, at model.max_seq_len={inputs.config.model.max_seq_len}",
        markdown_table(_loss_table(inputs)),
    )
    _section(f"{prefix}Mixture and steps", markdown_table(_mixture_table(stage)), _describe_steps(stage))
    for teacher in inputs.teachers:
        _section(f"{prefix}Teacher {teacher.name}".strip(), describe_agreement(inputs, teacher))


def _show_warnings(warnings: list[str], is_partial: bool) -> None:
    summary = f"Warnings: {len(warnings) or 'none'}"
    print(f"\n== {summary}{', on the rows that were read' if is_partial else ''} ==", flush=True)
    for warning in warnings:
        log.warning("%s", warning)


def show_dry_run(config: Config, samples: int, characters: int | None, scanned_rows: int | None) -> None:
    """Prints the dry run, with that many `samples` of each split.

    `characters` limits each stretch of a sample's text, and `scanned_rows` what is read of each source.
    """
    console = Console()
    style = ExampleStyle(samples, characters, in_colour=console.color_system is not None and not console.no_color)
    steps = 0
    is_partial = False
    try:
        with collect_warnings() as warnings:
            for stage in dry_run_stages(config, scanned_rows):
                _show_stage(stage, style)
                steps += stage.steps
                is_partial |= any(map(is_scanned, stage.inputs.datasets.values()))
    except UserError:
        if warnings:  # they may explain it
            _show_warnings(warnings, is_partial)
        raise
    if config.stages:
        _section("All stages", f"{steps:,} steps")
    _show_warnings(warnings, is_partial)


def _holds_prompts(inputs: Inputs, split: str) -> bool:
    """Returns whether the split's rows are there to be answered, not to be trained or scored as they are."""
    if split == "train":
        return inputs.kind.has_rollouts
    return not inputs.datasets[split].target_counts.any()


def _examples(inputs: Inputs, split: str, style: ExampleStyle) -> Iterator[str]:
    """Yields a few samples as the model will see them. The sources take turns, and one without targets is added."""
    dataset = inputs.datasets[split]
    count = style.count if split == "train" else min(style.count, 1)
    size = dataset.samples_per_row
    in_turns = chain.from_iterable(zip_longest(*(span[::size] for span in dataset.spans)))
    firsts = islice((first for first in in_turns if first is not None), count)
    indices = [first + side for first in firsts for side in range(size)]
    if _holds_prompts(inputs, split):
        yield from (_prompt(inputs, dataset, index, style) for index in indices)
        return
    without_targets = np.flatnonzero(dataset.target_counts == 0)
    if count and len(without_targets) and without_targets[0] not in indices:
        indices.append(int(without_targets[0]))
    yield from (_sample(inputs, dataset, index, style) for index in indices)


def _name(dataset: Dataset, index: int) -> str:
    (part,) = (part for part, span in zip(dataset.parts, dataset.spans, strict=True) if index in span)
    if part.store.scan is None:
        return dataset.describe(index)
    # Its number among the rows that happened to be read would mislead.
    if dataset.samples_per_row == 2:
        return f"the {'rejected' if index % 2 else 'chosen'} answer of a pair of {part.source.path}"
    return f"a sample of {part.source.path}"


def _sample(inputs: Inputs, dataset: Dataset, index: int, style: ExampleStyle) -> str:
    is_target = (dataset.labels(index) != NO_TARGET).tolist()
    stretches = stretches_of(
        dataset.ids(index).tolist(), is_target, inputs.text_format.tokenizer, dataset.images(index)
    )
    heading = f"--- {_name(dataset, index)}: {len(is_target):,} tokens, {sum(is_target):,} targets"
    if len(is_target) == inputs.config.model.max_seq_len:
        heading += "; it fills model.max_seq_len"
    return f"{printable(heading)}\n{marked(stretches, style.limit, style.in_colour)}"


def _prompt(inputs: Inputs, dataset: Dataset, index: int, style: ExampleStyle) -> str:
    prompt = dataset.prompt(index)
    stretches = stretches_of(prompt.ids, [False] * len(prompt.ids), inputs.text_format.tokenizer, prompt.images)
    lines = [
        printable(f"--- the prompt of {_name(dataset, index)}: {len(prompt.ids):,} tokens"),
        marked([*stretches, SAMPLED_ANSWER], style.limit, style.in_colour),
    ]
    reference = inputs.generator.answer(prompt, []).columns["reference"]
    if reference is not None:
        lines.append(printable(f"--- its reference: {shortened(str(reference), style.limit)}"))
    return "\n".join(lines)


def _count(value: float, is_estimate: bool) -> str:
    return f"{'~' if is_estimate else ''}{round(value):,}"


def _scale(part: SourcePart) -> float:
    """Returns the ratio of the samples that a run gets to those that were read."""
    return part.expected_samples / max(len(part.store_indices), 1)


def _row_unit(inputs: Inputs) -> str:
    if inputs.kind.has_rollouts:
        return "prompts"
    return "pairs" if inputs.kind.steps == "pairs" else "samples"


def _label(split: str, part: SourcePart) -> TableRow:
    return {"split": split, "source": str(part.source.name)}


def _size_table(inputs: Inputs) -> list[TableRow]:
    """Returns a table row for each source of each split. For prompts, it counts only their own tokens."""
    rows = []
    for split, dataset in inputs.datasets.items():
        is_prompts = _holds_prompts(inputs, split)
        all_lengths = dataset.prompt_lengths if is_prompts else dataset.lengths
        for part, span in zip(dataset.parts, dataset.spans, strict=True):
            is_estimate = part.store.scan is not None
            lengths = all_lengths[span.start : span.stop]
            targets = dataset.target_counts[span.start : span.stop]
            row = _label(split, part)
            row[_row_unit(inputs)] = _count(part.expected_samples / dataset.samples_per_row, is_estimate)
            row["tokens"] = _count(lengths.sum() * _scale(part), is_estimate)
            row["targets"] = "" if is_prompts else _count(targets.sum() * _scale(part), is_estimate)
            for name, percentile in (("shortest", 0), ("median", 50), ("p95", 95), ("longest", 100)):
                row[name] = _count(float(np.percentile(lengths, percentile)), is_estimate) if len(span) else ""
            rows.append(row)
    return rows


def _loss_table(inputs: Inputs) -> list[TableRow]:
    """Returns how many rows of each source are left out or truncated, before `data.val_fraction` divides it."""
    max_length = inputs.config.model.max_seq_len
    rows = []
    for split, dataset in inputs.datasets.items():
        if split == "val" and inputs.config.data.val_fraction:
            continue
        for part in dataset.parts:
            samples = part.store.samples
            stats = part.store.stats.counts
            counts = {"filtered out": stats["filtered"], "skipped as broken": stats["skipped"]}
            if inputs.kind.has_rollouts:
                counts["prompt too long"] = int(np.count_nonzero(samples["prompt_length"] >= max_length))
            else:
                has_no_target = (samples["targets"] == 0).reshape(-1, dataset.samples_per_row).any(axis=1)  # [rows]
                counts["cut"] = stats["truncated"]
                counts["no target"] = int(np.count_nonzero(has_no_target))
            is_estimate = part.store.scan is not None
            cells = {name: _count(count * _scale(part), is_estimate) for name, count in counts.items()}
            rows.append(_label(split, part) | cells)
    return rows


def _mixture_table(stage: DryRunStage) -> list[TableRow]:
    """Returns what each training source contributes, and how often the run goes through it."""
    dataset = stage.inputs.datasets["train"]
    mark = "~" if is_scanned(dataset) else ""
    sizes = np.array([part.expected_samples / dataset.samples_per_row for part in dataset.parts])
    weights = np.array([part.source.weight or size for part, size in zip(dataset.parts, sizes, strict=True)])
    shares = weights / weights.sum()
    targets = shares * [dataset.target_counts[span.start : span.stop].mean() for span in dataset.spans]
    rows = []
    for index, part in enumerate(dataset.parts):
        row = {"source": str(part.source.name)}
        row[f"share of {_row_unit(stage.inputs)}"] = f"{'' if part.source.weight else mark}{shares[index]:.1%}"
        if not stage.inputs.kind.has_rollouts:
            row["share of targets"] = f"{mark}{targets[index] / targets.sum():.1%}"
        row["epochs"] = f"{mark}{stage.total_rows * shares[index] / sizes[index]:,.2f}"
        rows.append(row)
    return rows


def _describe_steps(stage: DryRunStage) -> str:
    inputs = stage.inputs
    dataset = inputs.datasets["train"]
    steps = _count(stage.steps, stage.steps_are_estimate)
    step_size = f"{stage.rows_per_step:,} {_row_unit(inputs)}"
    if inputs.kind.has_rollouts:
        step_size += f", each answered {inputs.config.rollout.samples_per_prompt:,} times"
    epochs = f"{'~' if is_scanned(dataset) else ''}{stage.total_rows / expected_rows(dataset):,.2f}"
    return f"{steps} steps of {step_size}; {epochs} epochs"


def _describe_scans(datasets: dict[str, Dataset]) -> list[str]:
    """Returns a line for each source of which only a part was read."""
    lines = []
    for dataset in datasets.values():
        for part in dataset.parts:
            scan = part.store.scan
            if scan is not None:
                total = _count(scan.total_rows, scan.is_estimate)
                lines.append(f"{scan.rows_read:,} of the {total} {scan.unit} of {part.source.path}")
    return list(dict.fromkeys(lines))
