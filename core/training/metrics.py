"""Where a run's figures go: `metrics.jsonl`, and the trackers that were asked for."""

import json
import math
import os
import uuid
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from stillhouse.core.config.schema import Config
from stillhouse.core.errors import UserError, first_line, import_extra
from stillhouse.core.files import write_text, writing

Row = dict[str, Any]


class Tracker(Protocol):
    def write(self, row: Row) -> None: ...

    def close(self, failed: bool) -> None: ...


def read_rows(folder: Path) -> list[Row]:
    """A line that a kill cut short is left out."""
    path = folder / "metrics.jsonl"
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return [row for row in rows if isinstance(row, dict) and type(row.get("step")) is int]


class _JsonLines:
    def __init__(self, folder: Path, resumed_step: int) -> None:
        self.path = folder / "metrics.jsonl"
        kept = [row for row in read_rows(folder) if resumed_step and row["step"] <= resumed_step]
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in kept))

    def write(self, row: Row) -> None:
        # JSON has no NaN.
        plain = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
        }
        with writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(plain) + "\n")

    def close(self, failed: bool) -> None:
        pass


def _verbatim(value: Any) -> str:
    """TensorBoard reads text as Markdown, and leaves an indented block as it is."""
    return "    " + json.dumps(value, indent=2, ensure_ascii=False).replace("\n", "\n    ")


class _TensorBoard:
    def __init__(self, config: Config, folder: Path, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides what a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=resumed_step + bool(resumed_step))
        self.writer.add_text("config", _verbatim(asdict(config)))

    def write(self, row: Row) -> None:
        for key, value in row.items():
            if isinstance(value, list):
                self.writer.add_text(key, _verbatim(value), row["step"])
            elif key != "step":
                self.writer.add_scalar(key, value, row["step"])
        self.writer.flush()

    def close(self, failed: bool) -> None:
        self.writer.close()


class _WandB:
    def __init__(self, config: Config, folder: Path, resumed_step: int) -> None:
        import wandb

        saved_id, tracker = folder / "wandb-id.txt", config.run.tracker
        if not (resumed_step and saved_id.exists()):
            write_text(saved_id, uuid.uuid4().hex[:12])
        try:
            self.run = wandb.init(
                dir=folder,
                id=saved_id.read_text().strip(),
                resume="allow" if resumed_step else None,
                project=tracker.project or os.environ.get("WANDB_PROJECT", "stillhouse"),
                entity=tracker.entity,
                name=tracker.name,
                tags=tracker.tags or None,
                config=asdict(config),
                allow_val_change=True,  # a resumed run may have another layout
            )
        except wandb.Error as error:
            raise UserError(
                f"W&B did not start: {first_line(error)}. Run `wandb login`, or set WANDB_MODE=offline"
            ) from error
        # W&B's own step cannot go back, as a resumed run does.
        self.run.define_metric("*", step_metric="step")

    def write(self, row: Row) -> None:
        import wandb

        tables = {
            key: wandb.Table(columns=list(value[0]), data=[list(map(str, sample.values())) for sample in value])
            for key, value in row.items()
            if isinstance(value, list)
        }
        self.run.log(row | tables)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


TRACKERS: dict[str, Callable[[Config, Path, int], Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WandB}


def check_trackers(config: Config) -> None:
    for name in config.run.log_to:
        import_extra(name, name, f"run.log_to={name}")


def open_trackers(config: Config, folder: Path, resumed_step: int) -> list[Tracker]:
    kinds = (TRACKERS[name] for name in dict.fromkeys(config.run.log_to))
    return [_JsonLines(folder, resumed_step), *(kind(config, folder, resumed_step) for kind in kinds)]
