"""A run's metrics: their names, `metrics.jsonl`, which holds a row of them on each line, and their summaries."""

import json
import math
import statistics
from collections.abc import Container
from pathlib import Path
from typing import Any

from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import write_text, writing
from stillhouse.core.utils.logging import log

# A row: `step`, and values by name. A value is a number, a boolean, or a list of generated samples.
# Loss terms, rewards and callbacks choose names of their own, so a name may be any text.
Metrics = dict[str, Any]

# A step's metrics that get a panel in a report, in the panels' order.
MAIN_METRICS = (
    "loss", "ce_loss", "kd_loss", "dpo_loss", "dpo_margin", "dpo_accuracy", "reward",
    "lr", "grad_norm", "tokens_per_second", "answer_length",
    "episode_turns", "episode_calls", "episode_failed_calls",
)  # fmt: skip

# Why an episode ends: nothing answers a turn without calls, it reaches the limit of that name, or the chat template
# refuses what the model wrote.
EPISODE_ENDS = ("answer", "max_turns", "max_new_tokens", "max_seq_len", "template_error")
END_METRICS = [f"episode_end/{end}" for end in EPISODE_ENDS]
EPISODE_METRICS = ["episode_turns", "episode_calls", "episode_failed_calls", *END_METRICS]

# Each has a metric PART_seconds. They share one panel.
TIME_PARTS = (
    "data", "rollout", "idle", "teacher", "reference", "forward_backward", "optimizer", "evaluation", "saving", "other",
)  # fmt: skip

# The other built-in metrics, which are left to metrics.jsonl and the trackers.
DETAILS = {
    # Of every run.
    "step", "best_step", "tokens", "computed_tokens", "target_tokens", "token_accuracy", "mfu", "peak_memory_bytes",
    "skipped", "loss_scale", "step_seconds", "startup_seconds", *(f"{part}_seconds" for part in TIME_PARTS),
    # With a teacher.
    "teacher_entropy", "teacher_mass", "top1_agreement", "topk_overlap",
    "val_kd_loss", "val_teacher_entropy", "val_teacher_mass", "val_top1_agreement",
    # With `teacher.align`.
    "aligned_positions", "aligned_mass", "val_aligned_positions", "val_aligned_mass",
    # With `loss.hidden_weight`.
    "hidden_loss",
    # With experts.
    "router_balance_loss", "router_z_loss", "unused_experts", "expert_load_max", "expert_load_min",
    # With rollouts.
    "ce_tokens", "kd_tokens", "policy_tokens", "gold_ce_tokens", "policy_loss", "gold_ce_loss", "reference_kl",
    "clipped_share", "logprob_gap", "missing_rewards", "truncated_share", "rollout_tokens_per_pass",
    "zero_advantage_share", *END_METRICS, *(f"val_{name}" for name in END_METRICS),
    # With actors.
    "staleness", "model_version", "backlog", "dropped_records", "damaged_records",
}  # fmt: skip

# With several teachers, each has these as METRIC/NAME.
PER_TEACHER_METRICS = (
    "teacher_share", "kd_loss", "teacher_entropy", "teacher_mass", "top1_agreement",
    "aligned_positions", "aligned_mass",
)  # fmt: skip

# An evaluation reports these after `val_` or `test_`, where a term's metrics also go.
EVALUATION_METRICS = ("perplexity", "kl", "acceptance", "samples")

# The end of a run says how these moved.
COMPARED_METRICS = ("val_loss", "val_kl", "val_reward", "val_exact_match", "val_dpo_accuracy")


def is_built_in(name: str) -> bool:
    """Returns whether Stillhouse has a metric of this name, even if the present run does not report it."""
    is_of_one = name.startswith(("reward/", *(f"{metric}/" for metric in PER_TEACHER_METRICS)))
    return name in MAIN_METRICS or name in DETAILS or name in EVALUATION_METRICS or is_of_one


def check_metric_name(name: object, taken: Container[str], source: str) -> None:
    """Refuses a user's name for a metric if it is no line of text, or is taken. `source` is what returned it."""
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise UserError(f"{source} gives a metric the name {name!r}. A name is a line of text")
    if name in taken or is_built_in(name):
        raise UserError(f"{source} reports a metric called {name}, and that name is taken. Rename it")


def is_sample_table(value: Any) -> bool:
    """Returns whether a row's value is a list of samples, each a dict from column to text, as `val_samples` is."""
    return isinstance(value, list) and len(value) > 0 and all(isinstance(sample, dict) for sample in value)


def read_rows(folder: Path) -> list[Metrics]:
    """Returns the rows of a run folder's `metrics.jsonl`. A line that a kill cut short is left out."""
    path = folder / "metrics.jsonl"
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and type(row.get("step")) is int:
            rows.append(row)
    return rows


def evaluated_splits(rows: list[Metrics]) -> set[str]:
    """Returns the splits that the loop has evaluated in these rows. A row with `best_step` is of other weights."""
    evaluations = [row for row in rows if "loss" not in row and "best_step" not in row]
    names = [name for row in evaluations for name in row]
    return {split for split in ("val", "test") if any(name.startswith(f"{split}_") for name in names)}


class MetricsFile:
    """Writes `metrics.jsonl`. Opening it drops the rows of the steps that are about to be run again.

    Args:
        folder: The run's folder.
        resumed_step: The last step whose rows are kept, or 0 for a new run.
    """

    def __init__(self, folder: Path, resumed_step: int) -> None:
        self.path = folder / "metrics.jsonl"
        kept = [row for row in read_rows(folder) if row["step"] <= resumed_step] if resumed_step else []
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in kept))

    def write(self, row: Metrics) -> None:
        not_finite = [name for name, value in row.items() if isinstance(value, float) and not math.isfinite(value)]
        line = json.dumps(row | dict.fromkeys(not_finite))  # as null, since JSON has no NaN and no infinity
        with writing(self.path), self.path.open("a") as file:
            file.write(line + "\n")

    def close(self, failed: bool) -> None:
        pass


def stage_summary(run_dir: Path, name: str, steps: range, wall_seconds: float) -> Metrics:
    """Returns the mean loss and rewards over the `steps` that a stage took."""
    rows = [row for row in read_rows(run_dir) if row["step"] in steps and "loss" in row]
    summary: Metrics = {"name": name, "first_step": steps[0], "last_step": steps[-1], "wall_seconds": wall_seconds}
    for key in dict.fromkeys(key for row in rows for key in row):
        is_averaged = key in ("loss", "reward") or key.startswith("reward/")
        if is_averaged and (values := [row[key] for row in rows if row.get(key) is not None]):
            summary[f"mean_{key}"] = statistics.fmean(values)
    return summary


def last_metrics(run_dir: Path) -> Metrics:
    """Returns all the rows of the last step as one, and logs how the held-out metrics moved."""
    rows = read_rows(run_dir)
    evaluations = [row for row in rows if any(key in row for key in COMPARED_METRICS)]
    if len(evaluations) > 1 and evaluations[0]["step"] == 0:
        for key in COMPARED_METRICS:
            before = evaluations[0].get(key)
            after = evaluations[-1].get(key)
            if before is not None and after is not None:
                log.info("%s: %.4f before, %.4f after", key, before, after)
    return {key: value for row in rows if row["step"] == rows[-1]["step"] for key, value in row.items()}
