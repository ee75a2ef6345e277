"""A dry run's numbers: sizes, lengths, losses on the way, the mixture and the steps. `~` marks an estimate."""

import numpy as np

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.commands.inspect.dry_run import DryStage, expected_rows, is_scanned
from stillhouse.core.commands.inspect.examples import holds_prompts
from stillhouse.core.data.dataset import Dataset, SourcePart

TableRow = dict[str, str]


def _count(value: float, is_estimate: bool) -> str:
    return f"{'~' if is_estimate else ''}{round(value):,}"


def _scale(part: SourcePart) -> float:
    """From the samples that were read to those that a run gets."""
    return part.expected_samples / max(len(part.store_indices), 1)


def _row_unit(inputs: Inputs) -> str:
    if inputs.kind.has_rollouts:
        return "prompts"
    return "pairs" if inputs.kind.steps == "pairs" else "samples"


def _label(split: str, part: SourcePart) -> TableRow:
    return {"split": split, "source": str(part.source.name)}


def size_table(inputs: Inputs) -> list[TableRow]:
    """A row for each source of each split. Of rows that are only answered, the tokens are the prompt's."""
    rows = []
    for split, dataset in inputs.datasets.items():
        is_prompts = holds_prompts(inputs, split)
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


def loss_table(inputs: Inputs) -> list[TableRow]:
    """What is lost of each source. `data.val_fraction` divides a source only after that."""
    max_length = inputs.config.model.max_seq_len
    rows = []
    for split, dataset in inputs.datasets.items():
        if split == "val" and inputs.config.data.val_fraction:
            continue
        for part in dataset.parts:
            samples = part.store.samples
            tally = part.store.tally.counts
            counts = {"filtered out": tally["filtered"], "skipped as broken": tally["skipped"]}
            if inputs.kind.has_rollouts:
                counts["prompt too long"] = int(np.count_nonzero(samples["prompt_length"] >= max_length))
            else:
                has_no_target = (samples["targets"] == 0).reshape(-1, dataset.samples_per_row).any(axis=1)  # [rows]
                counts["cut"] = tally["truncated"]
                counts["no target"] = int(np.count_nonzero(has_no_target))
            is_estimate = part.store.scan is not None
            cells = {name: _count(count * _scale(part), is_estimate) for name, count in counts.items()}
            rows.append(_label(split, part) | cells)
    return rows


def mixture_table(stage: DryStage) -> list[TableRow]:
    """What each training source contributes, and how often the run goes through it."""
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


def describe_steps(stage: DryStage) -> str:
    inputs = stage.inputs
    dataset = inputs.datasets["train"]
    steps = _count(stage.steps, stage.steps_are_estimate)
    step_size = f"{stage.rows_per_step:,} {_row_unit(inputs)}"
    if inputs.kind.has_rollouts:
        step_size += f", each answered {inputs.config.rollout.samples_per_prompt:,} times"
    epochs = f"{'~' if is_scanned(dataset) else ''}{stage.total_rows / expected_rows(dataset):,.2f}"
    return f"{steps} steps of {step_size}; {epochs} epochs"


def describe_scans(datasets: dict[str, Dataset]) -> list[str]:
    """A line for each source of which only a part was read."""
    lines = []
    for dataset in datasets.values():
        for part in dataset.parts:
            scan = part.store.scan
            if scan is not None:
                total = _count(scan.total_rows, scan.is_estimate)
                lines.append(f"{scan.rows_read:,} of the {total} {scan.unit} of {part.source.path}")
    return list(dict.fromkeys(lines))
