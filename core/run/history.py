"""Writes a run's checkpoints and exports, with what it carries from stage to stage and from one command to the next."""

from functools import partial
from pathlib import Path
from typing import Any

from stillhouse.core.build.fingerprints import combined_data_digest
from stillhouse.core.build.model_files import carried_tensors, describe_model
from stillhouse.core.build.models import reference_export
from stillhouse.core.checkpoint.fingerprint import weights_digest
from stillhouse.core.checkpoint.hf.convert import to_hugging_face
from stillhouse.core.checkpoint.index import Checkpoint, open_verified, remove_old, replace_state, step_folder
from stillhouse.core.checkpoint.saver import Saver
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.data.tokens.text_format import TOKENIZATION_VERSION
from stillhouse.core.monitoring.metrics import Metrics, read_rows, stage_summary
from stillhouse.core.run.folder import REFERENCE
from stillhouse.core.run.migration import missing_export_files
from stillhouse.core.run.record import ExportNote, RunRecord, is_export_of
from stillhouse.core.run.resume import RunRequest, StartingPoint
from stillhouse.core.run.stages import Stage
from stillhouse.core.training.state import Best, TrainState
from stillhouse.core.utils.device import DTYPES
from stillhouse.core.utils.errors import UserError, on_main_rank
from stillhouse.core.utils.files import remove_folder, writing
from stillhouse.core.utils.logging import log


class RunHistory:
    """Tracks a run's newest checkpoint, best score and reference model. Every rank has one, with the same values.

    Args:
        request: The run that is asked for.
        start: Where it starts.
        starting_weights: The weights of `model.path`.
    """

    def __init__(self, request: RunRequest, start: StartingPoint, starting_weights: Tensors) -> None:
        self.config = request.config
        self.folder = request.folder
        self.mesh = request.mesh
        self.start = start
        self.stages = start.stages
        self.last_step = start.stages[-1].steps[-1]
        self.starting_weights = starting_weights
        self.checkpoint = start.checkpoint  # the newest, as of the last stage's end
        self.has_ended = start.has_ended
        self.best = start.best
        self.reference_digest = start.reference
        self._best_on = start.best_on
        self._fingerprints = request.inputs

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def is_branching(self) -> bool:
        """Whether the newest checkpoint is still that of `run.branch_from`."""
        return self.start.is_branching and self.checkpoint is self.start.checkpoint

    def stage_of(self, step: int) -> Stage:
        return next(stage for stage in self.stages if step in stage.steps)

    def _index_of(self, stage: Stage) -> int:
        return [other.name for other in self.stages].index(stage.name)

    def rows_of_step(self) -> list[Metrics]:
        """Returns the rows of metrics that have been written at the checkpoint's step."""
        if self.step == 0 or self.is_branching:
            return []
        path = self.folder.path
        return on_main_rank(self.mesh.host, lambda: [row for row in read_rows(path) if row["step"] == self.step])

    def best_for(self, stage: Stage) -> Best | None:
        """Returns the best evaluation so far. It is forgotten if `stage` has another validation set."""
        val = self._fingerprints[self._index_of(stage)].digests["val"]
        if val is not None and val != self._best_on:
            if self.best is not None:
                log.info("The best was scored on another validation set, so it is chosen anew from here")
            self.best = None
            self._best_on = val
        return self.best

    def _reference_folder(self, stage: Stage) -> str | None:
        """Returns the export in the run's folder from which a stage's optimizer started, or None for `model.path`."""
        origin = self.start.origin
        if origin is not None and origin.step in stage.optimizer_steps:
            return REFERENCE if origin.has_reference else None
        for earlier in self.stages:
            if earlier.steps.stop == stage.optimizer_steps.start:
                return f"stages/{earlier.name}"
        return None

    def reference_weights(self, stage: Stage) -> Tensors:
        """Returns the weights of the stage's reference model, and notes their digest for the record."""
        name = self._reference_folder(stage)
        if name is None:
            return self.starting_weights
        source = self.start.source_reference if self.is_branching else None
        weights = reference_export(source or self.folder.path / name)
        self.reference_digest = weights_digest(weights)
        return weights

    def record(self, step: int) -> RunRecord:
        stage = self.stage_of(step)
        return RunRecord(
            stage=self._index_of(stage),
            last_step=self.last_step,
            ended=self.has_ended,
            lr=stage.lr(step),
            position=stage.position_after(step),
            inputs=self._fingerprints,
            best_on=self._best_on,
            reference_folder=self._reference_folder(stage),
            reference=self.reference_digest,
            accepted=self.start.accepted,
            origin=self.start.origin,
        )

    def saver(self, stage: Stage) -> Saver:
        carried = carried_tensors(stage.inputs.student, self.starting_weights)
        return Saver(self.mesh, partial(describe_model, stage.inputs, run_config=stage.run_config), carried)

    def remove_old_checkpoints(self, stage: Stage, best_step: int | None) -> None:
        if self.mesh.is_main:
            remove_old(self.folder.checkpoints, stage.inputs.config.train.keep_last, best_step)

    def save(self, stage: Stage, state: TrainState, saver: Saver, wait: bool) -> Path:
        folder = step_folder(self.folder.checkpoints, state.step)
        scalars = state.scalars() | {
            "data_fingerprint": combined_data_digest([each.fingerprint for each in self.stages]),
            "data_rules": TOKENIZATION_VERSION,
            "run": self.record(state.step).to_json(),
        }
        remove_old_ones = partial(self.remove_old_checkpoints, stage, state.best.step if state.best else None)
        saver.save(folder, state.step, state.views(), scalars, remove_old_ones)
        if wait:
            saver.wait()
        return folder

    def note_end(self, state: TrainState) -> None:
        """Records that a callback has ended the run, so that a kill during the last evaluation cannot undo that."""
        self.has_ended = True
        self.amend_checkpoint(state)

    def amend_checkpoint(self, state: TrainState) -> None:
        """Adds the end of the run and the best score to the present step's checkpoint, if it has been saved."""
        folder = step_folder(self.folder.checkpoints, state.step)

        def amend() -> None:
            if folder.exists():
                record = self.record(state.step).to_json()
                replace_state(folder, {"best": state.best, "data_rules": TOKENIZATION_VERSION, "run": record})

        on_main_rank(self.mesh.host, amend)


def _is_exported(history: RunHistory, checkpoint: Checkpoint, target: Path) -> bool:
    dtype = DTYPES[history.config.run.export_dtype]
    return on_main_rank(history.mesh.host, partial(is_export_of, target, checkpoint, dtype))


def _export(history: RunHistory, checkpoint: Checkpoint, target: Path, notes: dict[str, Any]) -> None:
    note = ExportNote(
        step=checkpoint.step,
        weights=checkpoint.identity,
        data_rules=TOKENIZATION_VERSION,
        run_step=history.step,
        run=history.record(history.step),
    )
    dtype = DTYPES[history.config.run.export_dtype]
    files = missing_export_files(checkpoint.folder) | notes | note.as_files()
    to_hugging_face(checkpoint, target, dtype, ranks=history.mesh.host, files=files)
    log.info("Wrote %s", target)


def export_stage(history: RunHistory, stage: Stage) -> None:
    """Writes `stages/NAME` with its summary, if the newest checkpoint is of this named stage."""
    checkpoint = history.checkpoint
    if not stage.name or checkpoint is None or checkpoint.step not in stage.steps:
        return
    target = history.folder.stage(stage.name)
    if _is_exported(history, checkpoint, target):
        return

    def make_way() -> None:
        if target.exists():
            with writing(target):
                remove_folder(target)

    on_main_rank(history.mesh.host, make_way)
    steps = range(stage.steps.start, checkpoint.step + 1)
    summary = stage_summary(history.folder.path, stage.name, steps, checkpoint.state.get("seconds", 0.0))
    _export(history, checkpoint, target, {"summary.json": summary})


def export_final(history: RunHistory, checkpoint: Checkpoint) -> None:
    """Writes `final`. An export of other weights stays there under another name."""
    folder = history.folder
    if not _is_exported(history, checkpoint, folder.final):
        on_main_rank(history.mesh.host, partial(folder.set_final_aside, DTYPES[history.config.run.export_dtype]))
        _export(history, checkpoint, folder.final, notes={})


def open_best(history: RunHistory) -> Checkpoint:
    """Returns the best checkpoint, or the last if no evaluation gave a finite score."""
    step = history.best.step if history.best else history.step
    log.info("The best %s was at step %d", history.config.eval.best_metric, step)
    try:
        return open_verified(step_folder(history.folder.checkpoints, step), history.mesh, model_only=True)
    except UserError as error:
        raise UserError(f"{error}. Restore it, or export the last step with eval.export_best=false") from None
