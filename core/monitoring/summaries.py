"""What is said of a stage, and of a run, when it ends."""

import statistics
from pathlib import Path

from stillhouse.core.monitoring.metrics import Metrics, read_rows
from stillhouse.core.utils.logging import log

COMPARED_METRICS = ("val_loss", "val_kl", "val_reward", "val_exact_match", "val_dpo_accuracy")


def stage_summary(run_dir: Path, name: str, steps: range, wall_seconds: float) -> Metrics:
    """`steps` are those that the stage took."""
    rows = [row for row in read_rows(run_dir) if row["step"] in steps and "loss" in row]
    summary: Metrics = {"name": name, "first_step": steps[0], "last_step": steps[-1], "wall_seconds": wall_seconds}
    for key in dict.fromkeys(key for row in rows for key in row):
        if key in ("loss", "reward") or key.startswith("reward/"):
            values = [row[key] for row in rows if row.get(key) is not None]
            if values:
                summary[f"mean_{key}"] = statistics.fmean(values)
    return summary


def last_metrics(run_dir: Path) -> Metrics:
    """All the rows of the last step, as one. Also logs how the held-out metrics moved."""
    rows = read_rows(run_dir)
    evaluations = [row for row in rows if any(key in row for key in COMPARED_METRICS)]
    if len(evaluations) > 1 and evaluations[0]["step"] == 0:
        for key in COMPARED_METRICS:
            before = evaluations[0].get(key)
            after = evaluations[-1].get(key)
            if before is not None and after is not None:
                log.info("%s: %.4f before, %.4f after", key, before, after)
    return {key: value for row in rows if row["step"] == rows[-1]["step"] for key, value in row.items()}
