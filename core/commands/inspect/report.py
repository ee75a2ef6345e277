"""Prints the report of `stillhouse inspect`: each stage's samples and numbers, and then every warning."""

from dataclasses import dataclass
from itertools import chain, islice, takewhile, zip_longest

import numpy as np
from rich.console import Console

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.teacher import TeacherInputs
from stillhouse.core.build.teacher_views import trial_sample
from stillhouse.core.commands.inspect.dry_run import collect_warnings, describe_agreement, dry_run_stages
from stillhouse.core.config.schema import Config
from stillhouse.core.data.dataset import Dataset, SourcePart, unusable_pairs
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.data.packing import count_distinct
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.inference.rollout_engine import Completion
from stillhouse.core.monitoring.console import TextSpan, marked, shortened, text_spans
from stillhouse.core.run.stages import Stage
from stillhouse.core.teacher.new_tokens import with_new_tokens
from stillhouse.core.teacher.view import View
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log, markdown_table, printable

SAMPLED_ANSWER = TextSpan("<the model's own answer>", is_target=True)
SHARING_STEPS = 8  # the first so many give the ratio of tokens


@dataclass(frozen=True)
class ExampleStyle:
    """How many samples the report shows, and how."""

    count: int  # of training rows. Each held-out split shows one
    limit: int | None  # characters in a span of text
    in_colour: bool


def _section(title: str, *paragraphs: str) -> None:
    print(printable(f"\n== {title} ==\n" + "\n\n".join(paragraphs)))


def _show_stage(stage: Stage, style: ExampleStyle) -> None:
    inputs = stage.inputs
    prefix = f"Stage {stage.name}: " if stage.name else ""
    if style.count:
        marking = "green and underlined" if style.in_colour else "in [[double brackets]]"
        for split in inputs.datasets:
            _section(f"{prefix}Samples of data.{split}", f"Targets are {marking}.")
            for example in _examples(inputs, split, style):
                print(f"\n{example}")

    _section(f"{prefix}Sizes, and lengths in tokens", _describe_basis(inputs.datasets), _size_table(inputs))
    max_length = inputs.config.model.max_seq_len
    _section(f"{prefix}Rows that are lost or cut, at model.max_seq_len={max_length}", _dropped_rows_table(inputs))
    _section(f"{prefix}Mixture and steps", _describe_mixture(stage), _describe_sharing(stage))
    for teacher in inputs.teachers:
        readings = _teacher_readings(inputs, teacher, style)
        _section(f"{prefix}Teacher {teacher.name}".strip(), describe_agreement(inputs, teacher), *readings)


def _show_warnings(warnings: list[str], is_partial: bool) -> None:
    summary = f"Warnings: {len(warnings) or 'none'}"
    print(f"\n== {summary}{', on the rows that were read' if is_partial else ''} ==", flush=True)
    for warning in warnings:
        log.warning("%s", warning)


def show_dry_run(config: Config, samples: int, characters: int | None, scanned_rows: int | None) -> None:
    """Prints the dry run, with that many `samples` of each split.

    `characters` limits each span of a sample's text, and `scanned_rows` what is read of each source.
    """
    console = Console()
    style = ExampleStyle(samples, characters, in_colour=console.color_system is not None and not console.no_color)
    steps = 0
    is_partial = False
    try:
        with collect_warnings() as warnings:
            for stage in dry_run_stages(config, scanned_rows):
                _show_stage(stage, style)
                steps += _expected_order(stage).steps
                is_partial |= any(dataset.is_scanned for dataset in stage.inputs.datasets.values())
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


def _examples(inputs: Inputs, split: str, style: ExampleStyle) -> list[str]:
    """Returns a few samples as the model will see them. The sources take turns, and one without targets is added."""
    dataset = inputs.datasets[split]
    count = style.count if split == "train" else 1
    in_turns = chain.from_iterable(zip_longest(*map(dataset.first_samples, dataset.spans)))
    firsts = islice((first for first in in_turns if first is not None), count)
    rows = np.searchsorted(dataset.row_starts, list(firsts))
    indices = [index for row in rows for index in range(*dataset.row_starts[row : row + 2])]
    if _holds_prompts(inputs, split):
        return [_prompt(inputs, dataset, index, style) for index in indices]
    without_targets = np.flatnonzero(dataset.target_counts == 0)
    if len(without_targets) and without_targets[0] not in indices:
        indices.append(int(without_targets[0]))
    return [_sample(inputs, dataset, index, style) for index in indices]


def _sample(inputs: Inputs, dataset: Dataset, index: int, style: ExampleStyle) -> str:
    is_target = (dataset.labels(index) != NO_TARGET).tolist()
    ids = dataset.ids(index).tolist()
    spans = text_spans(ids, is_target, inputs.text_format.tokenizer, dataset.images(index))
    heading = f"--- {dataset.describe(index)}: {len(is_target):,} tokens, {sum(is_target):,} targets"
    if len(is_target) == inputs.config.model.max_seq_len:
        heading += "; it fills model.max_seq_len"
    return f"{printable(heading)}\n{marked(spans, style.limit, style.in_colour)}"


def _prompt(inputs: Inputs, dataset: Dataset, index: int, style: ExampleStyle) -> str:
    prompt = dataset.prompt(index)
    spans = text_spans(prompt.ids, [False] * len(prompt.ids), inputs.text_format.tokenizer, prompt.images)
    lines = [
        printable(f"--- the prompt of {dataset.describe(index)}: {len(prompt.ids):,} tokens"),
        marked([*spans, SAMPLED_ANSWER], style.limit, style.in_colour),
    ]
    reference = inputs.generator.answer(prompt, Completion()).columns["reference"]
    if reference is not None:
        lines.append(printable(f"--- its reference: {shortened(str(reference), style.limit)}"))
    return "\n".join(lines)


def _teacher_readings(inputs: Inputs, teacher: TeacherInputs, style: ExampleStyle) -> list[str]:
    """Returns a few training samples as the teacher reads them, unless that is just as the student does."""
    if teacher.view is None and not teacher.reads_new_tokens:
        return []
    dataset = inputs.datasets["train"]
    is_rollout = inputs.kind.has_rollouts
    samples = inputs.teachers_data.samples(teacher, dataset)
    if not is_rollout:
        samples = samples[dataset.target_counts[samples] > 0]
    tokenizer = teacher.tokenizer if teacher.is_aligned else inputs.text_format.tokenizer
    readings = []
    for index in samples[: style.count].tolist():
        viewed = (teacher.view or View()).read(trial_sample(dataset, index, is_rollout))
        if teacher.reads_new_tokens:
            viewed = with_new_tokens(viewed, teacher.new_tokens, is_rollout)
        sequence = viewed.sequence
        spans = text_spans(sequence.ids.tolist(), (sequence.labels != NO_TARGET).tolist(), tokenizer, sequence.images)
        if is_rollout:
            spans = [*takewhile(lambda span: not span.is_target, spans), SAMPLED_ANSWER]
        heading = printable(f"--- what it reads of {dataset.describe(index)}")
        readings.append(f"{heading}\n{marked(spans, style.limit, style.in_colour)}")
    return readings


def _count(value: float, part: SourcePart) -> str:
    return f"{'~' if part.store.scan else ''}{round(value):,}"


def _total(count: int, part: SourcePart) -> str:
    """Scales a count from the samples that were read to those that a run gets."""
    return _count(count * part.expected_rows / max(part.rows, 1), part)


def _row_unit(inputs: Inputs) -> str:
    if inputs.kind.has_rollouts:
        return "prompts"
    if inputs.kind.has_pairs:
        return "pairs"
    has_turn_samples = any(len(dataset.row_starts) - 1 < len(dataset) for dataset in inputs.datasets.values())
    return "rows" if has_turn_samples else "samples"


def _size_table(inputs: Inputs) -> str:
    """Returns a table with a row for each source of each split. For prompts, it counts only their own tokens."""
    rows = []
    for split, dataset in inputs.datasets.items():
        is_prompts = _holds_prompts(inputs, split)
        all_lengths = dataset.prompt_lengths if is_prompts else dataset.lengths
        for part, span in zip(dataset.parts, dataset.spans, strict=True):
            lengths = all_lengths[span.start : span.stop]
            row = {"split": split, "source": str(part.source.name)}
            row[_row_unit(inputs)] = _count(part.expected_rows, part)
            row["tokens"] = _total(lengths.sum(), part)
            row["targets"] = "" if is_prompts else _total(dataset.target_counts[span.start : span.stop].sum(), part)
            for name, percentile in (("shortest", 0), ("median", 50), ("p95", 95), ("longest", 100)):
                row[name] = _count(float(np.percentile(lengths, percentile)), part) if len(span) else ""
            rows.append(row)
    return markdown_table(rows)


def _dropped_rows_table(inputs: Inputs) -> str:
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
            counts["left out"] = stats["left_out"]
            if inputs.kind.has_rollouts:
                counts["prompt too long"] = int(np.count_nonzero(samples["prompt_length"] >= max_length))
            else:
                has_no_target = unusable_pairs(samples) if inputs.kind.has_pairs else samples["targets"] == 0  # [rows]
                counts["cut"] = stats["truncated"]
                counts["no target"] = int(np.count_nonzero(has_no_target))
            cells = {name: _total(count, part) for name, count in counts.items()}
            rows.append({"split": split, "source": str(part.source.name)} | cells)
    return markdown_table(rows)


def _expected_order(stage: Stage) -> SampleOrder:
    """Returns the order of a real run, whose sizes are estimates if only some rows were read."""
    dataset = stage.dataset
    sizes = tuple(part.expected_rows for part in dataset.parts)
    return SampleOrder.for_run(stage.inputs.config, dataset, sizes)


def _describe_mixture(stage: Stage) -> str:
    """Returns a table of what each training source contributes and how often it is read, and the number of steps."""
    inputs = stage.inputs
    dataset = stage.dataset
    mark = "~" if dataset.is_scanned else ""
    order = _expected_order(stage)
    weights = np.array(order.weights or order.sizes)
    shares = weights / weights.sum()
    targets = shares * [
        dataset.target_counts[span].sum() / part.rows for part, span in zip(dataset.parts, dataset.spans, strict=True)
    ]
    rows = []
    for index, part in enumerate(dataset.parts):
        row = {"source": str(part.source.name)}
        row[f"share of {_row_unit(inputs)}"] = f"{'' if part.source.weight else mark}{shares[index]:.1%}"
        if not inputs.kind.has_rollouts:
            row["share of targets"] = f"{mark}{targets[index] / targets.sum():.1%}"
        row["epochs"] = f"{mark}{order.total_rows * shares[index] / order.sizes[index]:,.2f}"
        rows.append(row)

    steps = f"{'' if inputs.config.train.steps else mark}{order.steps:,}"
    step_size = f"{order.batch_size:,} {_row_unit(inputs)}"
    if inputs.kind.has_rollouts:
        step_size += f", each answered {inputs.config.rollout.samples_per_prompt:,} times"
    epochs = order.total_rows / sum(order.sizes)
    return f"{markdown_table(rows)}\n\n{steps} steps of {step_size}; {mark}{epochs:,.2f} epochs"


def _describe_sharing(stage: Stage) -> str:
    """Says how many times as many tokens as distinct ones the first steps have."""
    config = stage.inputs.config
    has_rollouts = stage.inputs.kind.has_rollouts
    steps = [stage.order.samples(step) for step in stage.steps[:SHARING_STEPS]]
    tokens, distinct = np.mean([count_distinct(stage.dataset, samples, has_rollouts) for samples in steps], 0)
    whose = "A step has"
    if has_rollouts:
        whose = "Without their answers, a step's samples have"
        tokens *= config.rollout.samples_per_prompt
    sentence = (
        f"{whose} about {tokens:,.0f} tokens and {distinct:,.0f} distinct ones, a ratio of {tokens / distinct:.2f}."
    )
    if config.data.packing and config.data.share_prefixes:
        return f"{sentence} A prefix is computed once in each micro-batch that has it."
    return f"{sentence} Every copy is computed, since data.packing or data.share_prefixes is false."


def _describe_basis(datasets: dict[str, Dataset]) -> str:
    """Says whether the numbers are exact, and how much was read of each source where they are not."""
    lines = []
    for part in chain.from_iterable(dataset.parts for dataset in datasets.values()):
        if scan := part.store.scan:
            total = f"{'~' if scan.is_estimate else ''}{scan.total_rows:,}"
            lines.append(f"\n  {scan.rows_read:,} of the {total} {scan.unit} of {part.source.path}")
    if not lines:
        return "Every row was read, so the numbers are exact."
    sources = "".join(dict.fromkeys(lines))
    return f"Numbers with ~ are estimates, from a part of the rows. --all reads them all.{sources}"
