"""Writes a run's checkpoints and exports, with what it carries from stage to stage and from one command to the next."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from stillhouse.core.build.model_files import carried_tensors, model_files
from stillhouse.core.build.models import reference_export
from stillhouse.core.checkpoint.fingerprint import weights_digest
from stillhouse.core.checkpoint.hf.convert import to_hugging_face
from stillhouse.core.checkpoint.index import Checkpoint, open_verified, remove_old, replace_state, step_folder
from stillhouse.core.checkpoint.publishing import Files
from stillhouse.core.checkpoint.saver import Saver
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.data.tokens.text_format import TOKENIZATION_VERSION
from stillhouse.core.monitoring.metrics import Metrics, read_rows, stage_summary
from stillhouse.core.run.folder import REFERENCE, discard
from stillhouse.core.run.migration import missing_export_files
from stillhouse.core.run.record import ExportNote, RunRecord, is_export_of
from stillhouse.core.run.resume import RunRequest, StartingPoint
from stillhouse.core.run.stages import Stage
from stillhouse.core.training.state import Best, TrainState
from stillhouse.core.utils.device import DTYPES
from stillhouse.core.utils.errors import UserError, on_main_rank
from stillhouse.core.utils.logging import log


class RunHistory:
    """Tracks a run's newest checkpoint, best score and reference model, and writes its checkpoints and exports.

    Every rank has one, with the same values. All ranks must call the methods that read or write files together.

    Args:
        request: The run that is asked for.
        start: Where it starts.
        starting_weights: The weights of `model.path`.
    """

    def __init__(self, request: RunRequest, start: StartingPoint, starting_weights: Tensors) -> None:
        self.config = request.config
        self.folder = request.folder
        self.mesh = request.mesh
        self.export_dtype = DTYPES[request.config.run.export_dtype]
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
        """Returns what a checkpoint or an export says of the run at `step`."""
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
        return Saver(self.mesh, model_files(stage.inputs, stage.run_config), carried)

    def remove_old_checkpoints(self, stage: Stage, best_step: int | None) -> None:
        if self.mesh.is_main:
            remove_old(self.folder.checkpoints, stage.inputs.config.train.keep_last, best_step)

    def _run_state(self, step: int) -> dict[str, Any]:
        return {"data_rules": TOKENIZATION_VERSION, "run": asdict(self.record(step))}

    def save(self, stage: Stage, state: TrainState, saver: Saver, wait: bool) -> Path:
        """Starts to write the present step's checkpoint, and returns its folder. Older ones go once it is whole."""
        folder = step_folder(self.folder.checkpoints, state.step)
        remove_old_ones = partial(self.remove_old_checkpoints, stage, state.best.step if state.best else None)
        saver.save(folder, state.step, state.views(), state.scalars() | self._run_state(state.step), remove_old_ones)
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
                replace_state(folder, {"best": state.best} | self._run_state(state.step))

        on_main_rank(self.mesh.host, amend)

    def open_best(self) -> Checkpoint:
        """Returns the best checkpoint, or the last if no evaluation gave a finite score."""
        step = self.best.step if self.best else self.step
        log.info("The best %s was at step %d", self.config.eval.best_metric, step)
        try:
            return open_verified(step_folder(self.folder.checkpoints, step), self.mesh, model_only=True)
        except UserError as error:
            raise UserError(f"{error}. Restore it, or export the last step with eval.export_best=false") from None

    def export_stage(self, stage: Stage) -> None:
        """Writes `stages/NAME` with its summary, if the newest checkpoint is of this named stage."""
        checkpoint = self.checkpoint
        if not stage.name or checkpoint is None or checkpoint.step not in stage.steps:
            return
        target = self.folder.stage(stage.name)
        if self._is_exported(checkpoint, target):
            return
        on_main_rank(self.mesh.host, partial(discard, target))
        steps = range(stage.steps.start, checkpoint.step + 1)
        summary = stage_summary(self.folder.path, stage.name, steps, checkpoint.state.get("seconds", 0.0))
        self._export(checkpoint, target, {"summary.json": summary})

    def export_final(self, checkpoint: Checkpoint) -> None:
        """Writes `final`. An export of other weights stays there under another name."""
        if not self._is_exported(checkpoint, self.folder.final):
            on_main_rank(self.mesh.host, partial(self.folder.set_final_aside, self.export_dtype))
            self._export(checkpoint, self.folder.final, notes={})

    def _is_exported(self, checkpoint: Checkpoint, target: Path) -> bool:
        return on_main_rank(self.mesh.host, partial(is_export_of, target, checkpoint, self.export_dtype))

    def _export(self, checkpoint: Checkpoint, target: Path, notes: Files) -> None:
        note = ExportNote(
            step=checkpoint.step,
            weights=checkpoint.identity,
            data_rules=TOKENIZATION_VERSION,
            run_step=self.step,
            run=self.record(self.step),
        )
        files = {**missing_export_files(checkpoint.folder), **notes, **note.as_files()}
        family = self.config.model.family
        to_hugging_face(checkpoint, target, self.export_dtype, ranks=self.mesh.host, extra_files=files, family=family)
        log.info("Wrote %s", target)
