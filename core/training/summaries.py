"""What is said of a stage, and of a run, when it ends."""

import statistics
from pathlib import Path

from stillhouse.core.checkpoint.index import Checkpoint
from stillhouse.core.logs import log
from stillhouse.core.training.metrics import Row, read_rows
from stillhouse.core.training.stages import Stage


def stage_summary(folder: Path, stage: Stage, checkpoint: Checkpoint) -> Row:
    rows = [row for row in read_rows(folder) if row["step"] in stage.steps and "loss" in row]
    keys = dict.fromkeys(key for row in rows for key in row if key.partition("/")[0] in ("loss", "reward"))
    known = {key: [row[key] for row in rows if row.get(key) is not None] for key in keys}
    span = {"first_step": stage.steps[0], "last_step": checkpoint.step, "wall_seconds": checkpoint.state["seconds"]}
    return {"name": stage.name} | span | {f"mean_{k}": statistics.fmean(v) for k, v in known.items() if v}


def last_figures(folder: Path) -> Row:
    """Also logs how the held-out figures moved."""
    rows = read_rows(folder)
    evaluations = [row for row in rows if any(key.startswith("val_") for key in row)]
    if len(evaluations) > 1 and evaluations[0]["step"] == 0:
        for key in ("val_loss", "val_kl", "val_reward", "val_exact_match"):
            if None not in (values := (evaluations[0].get(key), evaluations[-1].get(key))):
                log.info("%s: %.4f before, %.4f after", key, *values)
    return {key: value for row in rows if row["step"] == rows[-1]["step"] for key, value in row.items()}
