"""The trackers that `run.log_to` names. Only the main rank opens them, and it hands each one every row of metrics."""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict
from numbers import Real
from pathlib import Path
from typing import Any, Protocol

from stillhouse.core.config.schema import Config
from stillhouse.core.monitoring.metrics import Metrics, MetricsFile, is_sample_table
from stillhouse.core.monitoring.mlflow_tracker import MlflowTracker, check_mlflow
from stillhouse.core.utils.errors import UserError, first_line, import_extra
from stillhouse.core.utils.files import write_text
from stillhouse.core.utils.redaction import redacted_settings


class Tracker(Protocol):
    """A tracker receives a run's rows of metrics. A row always has `step`, and one step may have several rows.

    Args:
        config: The run's config, which the tracker logs with its keys hidden.
        folder: The run's folder.
        resumed_step: The step that the run resumes from, or 0 for a new run.
    """

    def write(self, row: Metrics) -> None: ...

    def close(self, failed: bool) -> None: ...


def _verbatim(value: Any) -> str:
    """Returns `value` as an indented block of JSON, which TensorBoard's Markdown leaves as it is."""
    return "    " + json.dumps(value, indent=2, ensure_ascii=False).replace("\n", "\n    ")


class TensorBoardTracker:
    """This `Tracker` writes TensorBoard's event files into the run's folder."""

    def __init__(self, config: Config, folder: Path, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides what a killed run logged after its last checkpoint. A new run hides step 0 as well.
        first_new_step = resumed_step + 1 if resumed_step > 0 else 0
        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_new_step)
        self.writer.add_text("config", _verbatim(redacted_settings(asdict(config))))

    def write(self, row: Metrics) -> None:
        for name, value in row.items():
            if name == "step" or value is None:
                continue
            if isinstance(value, Real):
                self.writer.add_scalar(name, value, row["step"])
            else:
                self.writer.add_text(name, _verbatim(value), row["step"])
        self.writer.flush()

    def close(self, failed: bool) -> None:
        self.writer.close()


class WandbTracker:
    """This `Tracker` logs to Weights & Biases. A resumed run continues its run there."""

    def __init__(self, config: Config, folder: Path, resumed_step: int) -> None:
        import wandb

        settings = config.run.tracker
        is_resumed = resumed_step > 0
        id_file = folder / "wandb-id.txt"
        if not (is_resumed and id_file.exists()):
            write_text(id_file, uuid.uuid4().hex[:12])
        try:
            self.run = wandb.init(
                dir=folder,
                id=id_file.read_text().strip(),
                resume="allow" if is_resumed else None,
                project=settings.project or os.environ.get("WANDB_PROJECT", "stillhouse"),
                entity=settings.entity,
                name=settings.name,
                tags=settings.tags or None,
                config=redacted_settings(asdict(config)),
                allow_val_change=True,  # a resumed run may have another layout
            )
        except wandb.Error as error:
            raise UserError(
                f"W&B did not start: {first_line(error)}. Run `wandb login`, or set WANDB_MODE=offline"
            ) from error
        # W&B's own step cannot go back, as a resumed run does.
        self.run.define_metric("*", step_metric="step")

    def write(self, row: Metrics) -> None:
        import wandb

        logged = dict(row)
        for name, samples in row.items():
            if is_sample_table(samples):
                columns = list(samples[0])
                cells = [[str(sample.get(column)) for column in columns] for sample in samples]
                logged[name] = wandb.Table(columns=columns, data=cells)
        self.run.log(logged)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


TRACKERS: dict[str, Callable[[Config, Path, int], Tracker]] = {
    "tensorboard": TensorBoardTracker,
    "wandb": WandbTracker,
    "mlflow": MlflowTracker,
}


def check_trackers(config: Config) -> None:
    """Refuses a tracker that cannot work, before any weight is read."""
    for name in config.run.log_to:
        if name == "mlflow":
            check_mlflow(config)
        else:
            import_extra(name, name, f"run.log_to={name}")


def open_trackers(config: Config, folder: Path, resumed_step: int) -> Iterator[Tracker]:
    """Opens `metrics.jsonl`, and then each tracker of `run.log_to` once."""
    yield MetricsFile(folder, resumed_step)
    for name in dict.fromkeys(config.run.log_to):
        yield TRACKERS[name](config, folder, resumed_step)
