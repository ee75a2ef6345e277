"""A run's state from stage to stage and from one command to the next, and the checkpoints and exports that keep it."""

import itertools
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.build.fingerprints import Fingerprints
from stillhouse.core.build.models import reference_export, trained_weights
from stillhouse.core.checkpoint.fingerprint import weights_digest
from stillhouse.core.checkpoint.hf.card import CARD_FILE, with_results
from stillhouse.core.checkpoint.hf.convert import to_hugging_face
from stillhouse.core.checkpoint.hf.peft_format import stored_weights
from stillhouse.core.checkpoint.index import Checkpoint, open_verified, replace_state, saved_steps
from stillhouse.core.checkpoint.publishing import Files
from stillhouse.core.checkpoint.saver import Saver
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.schema import Config
from stillhouse.core.data.tokens.text_format import TOKENIZATION_VERSION
from stillhouse.core.monitoring.metrics import Metrics, read_rows, stage_summary
from stillhouse.core.run.folder import RunFolder
from stillhouse.core.run.migration import missing_export_files, replace_config, step_of_final
from stillhouse.core.run.record import ExportNote, Origin, RunRecord, is_export_of, read_note
from stillhouse.core.run.stages import Stage
from stillhouse.core.training.state import Best, TrainState
from stillhouse.core.utils.device import DTYPES
from stillhouse.core.utils.errors import UserError, on_main_rank
from stillhouse.core.utils.files import partial_path, publish, read_text, remove_folder, writing
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import Mesh

REFERENCE = "reference"  # a branch's copy of the export that was its source's reference model


@dataclass
class RunState:
    """A run, and how far it has come. The defaults are those of a new one, and `RunRecord` describes what it shares.

    Every rank has one, with the same values. All ranks must call the methods that read or write files together.
    """

    config: Config
    folder: RunFolder
    mesh: Mesh
    stages: list[Stage]  # with the data's position, and the length that follows from it
    inputs: list[Fingerprints]  # by stage
    starting_weights: Tensors  # those of `model.path`
    checkpoint: Checkpoint | None = None  # the newest, as of the last stage's end
    has_ended: bool = False  # early, and it has not been lengthened since
    best: Best | None = None
    best_on: str | None = None
    reference: str | None = None
    accepted: list[dict[str, Any]] = field(default_factory=list)
    origin: Origin | None = None
    source_reference: Path | None = None  # the export that a run which is branching takes as its reference model

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def last_step(self) -> int:
        return self.stages[-1].steps[-1]

    @property
    def has_steps_left(self) -> bool:
        return self.step < self.last_step and not self.has_ended

    @property
    def export_dtype(self) -> torch.dtype:
        return DTYPES[self.config.run.export_dtype]

    @property
    def is_branching(self) -> bool:
        """Whether the newest checkpoint is still that of `run.branch_from`."""
        return self.checkpoint is not None and self.checkpoint.folder != self.folder.checkpoint(self.step)

    @property
    def own_step(self) -> int:
        """The last step of which the run's folder has rows and exports. A new branch has none."""
        return 0 if self.is_branching else self.step

    def index_of(self, step: int) -> int:
        """Returns the index of the stage that takes `step`. The last stage stands for any step past the end."""
        return sum(stage.steps.stop <= step for stage in self.stages[:-1])

    def stage_of(self, step: int) -> Stage:
        return self.stages[self.index_of(step)]

    def rows_of_step(self) -> list[Metrics]:
        """Returns the rows of metrics that have been written at the checkpoint's step."""
        if self.own_step == 0:
            return []
        path = self.folder.path
        return on_main_rank(self.mesh.host, lambda: [row for row in read_rows(path) if row["step"] == self.step])

    def best_for(self, stage: Stage) -> Best | None:
        """Returns the best evaluation so far. It is forgotten if `stage` has another validation set."""
        val = self.inputs[self.index_of(stage.steps.start)].digests["val"]
        if val is not None and val != self.best_on:
            if self.best is not None:
                log.info("The best was scored on another validation set, so it is chosen anew from here")
            self.best = None
            self.best_on = val
        return self.best

    def _reference_folder(self, stage: Stage) -> str | None:
        """Returns the export in the run's folder from which a stage's optimizer started, or None for `model.path`."""
        if self.origin is not None and self.origin.step in stage.optimizer_steps:
            return REFERENCE if self.origin.has_reference else None
        for earlier in self.stages:
            if earlier.steps.stop == stage.optimizer_steps.start:
                return f"stages/{earlier.name}"
        return None

    def reference_weights(self, stage: Stage) -> Tensors:
        """Returns the weights of the stage's reference model, and notes their digest for the record."""
        name = self._reference_folder(stage)
        if name is None:
            return self.starting_weights
        source = self.source_reference if self.is_branching else None
        export = reference_export(source or self.folder.path / name)
        self.reference = weights_digest(stored_weights(export))
        return trained_weights(export, stage.inputs)

    def record(self, step: int) -> RunRecord:
        """Returns what a checkpoint or an export says of the run at `step`."""
        stage = self.stage_of(step)
        return RunRecord(
            stage=self.index_of(step),
            last_step=self.last_step,
            ended=self.has_ended,
            lr=stage.lr(step),
            position=stage.position_after(step),
            inputs=self.inputs,
            best_on=self.best_on,
            reference_folder=self._reference_folder(stage),
            reference=self.reference,
            accepted=self.accepted,
            origin=self.origin,
        )

    def prepare_folder(self) -> None:
        """Clears the way for the steps that are left, and writes the config. Only the main rank calls it."""
        folder = self.folder
        for leftover in folder.checkpoints.glob(".step-*.partial"):  # of a run that was killed while it saved
            shutil.rmtree(leftover)
        if self.has_steps_left:
            self._set_final_aside()
            finished = [stage.name for stage in self.stages if stage.steps[-1] <= self.own_step]
            for export in list(folder.path.glob("stages/[!.]*/")):
                if export.name not in finished:  # its steps will be taken again, or its checkpoints are gone
                    log.info("Removing %s, which this run will write anew", export)
                    remove_folder(export)
        replace_config(folder, self.config)
        if self.source_reference is not None:  # the source run may be deleted
            copy = folder.path / REFERENCE
            remove_folder(copy)
            shutil.copytree(self.source_reference, partial_path(copy))
            publish(copy)

    def _set_final_aside(self) -> None:
        """Renames `final` after the step whose weights it holds."""
        final = self.folder.final
        if not final.exists():
            return
        note = read_note(final)
        step = step_of_final(self.folder, self.export_dtype)
        name = "final-earlier" if step is None else self.folder.earlier_final(step).name
        for number in itertools.count(1):
            kept = final.with_name(name if number == 1 else f"{name}-{number}")
            kept_note = read_note(kept)
            if note is not None and kept_note is not None and kept_note.weights == note.weights:
                remove_folder(kept)  # the same export, from an earlier request
            if not kept.exists():
                log.info("The earlier export stays as %s", kept)
                final.rename(kept)
                return

    def remove_old_checkpoints(self, stage: Stage, best_step: int | None) -> None:
        """Removes every checkpoint but the newest `train.keep_last` and the best. Only the main rank calls it."""
        with writing(self.folder.checkpoints):
            for step in saved_steps(self.folder.checkpoints)[: -stage.inputs.config.train.keep_last]:
                if step != best_step:
                    remove_folder(self.folder.checkpoint(step))

    def _run_state(self, step: int) -> dict[str, Any]:
        return {"data_rules": TOKENIZATION_VERSION, "run": asdict(self.record(step))}

    def save(self, stage: Stage, state: TrainState, saver: Saver, wait: bool) -> Path:
        """Starts to write the present step's checkpoint, and returns its folder. Older ones go once it is whole."""
        folder = self.folder.checkpoint(state.step)
        remove_old_ones = partial(self.remove_old_checkpoints, stage, state.best.step if state.best else None)
        saver.save(folder, state.step, state.views(), state.scalars() | self._run_state(state.step), remove_old_ones)
        if wait:
            saver.wait()
        return folder

    def amend_checkpoint(self, state: TrainState, ends_run: bool) -> None:
        """Adds the best score and any early end to the present step's checkpoint, so that no kill can undo them."""
        self.has_ended |= ends_run
        folder = self.folder.checkpoint(state.step)

        def amend() -> None:
            if folder.exists():
                replace_state(folder, {"best": state.best} | self._run_state(state.step))

        on_main_rank(self.mesh.host, amend)

    def open_best(self) -> Checkpoint:
        """Returns the best checkpoint, or the last if no evaluation gave a finite score."""
        step = self.best.step if self.best else self.step
        log.info("The best %s was at step %d", self.config.eval.best_metric, step)
        try:
            return open_verified(self.folder.checkpoint(step), self.mesh, model_only=True)
        except UserError as error:
            raise UserError(f"{error}. Restore it, or export the last step with eval.export_best=false") from None

    def export_stage(self, stage: Stage) -> None:
        """Writes `stages/NAME` with its summary, if the newest checkpoint is of this named stage."""
        checkpoint = self.checkpoint
        if not stage.name or checkpoint is None or checkpoint.step not in stage.steps:
            return
        target = self.folder.stage(stage.name)
        steps = range(stage.steps.start, checkpoint.step + 1)
        summary = stage_summary(self.folder.path, stage.name, steps, checkpoint.state.get("seconds", 0.0))
        self._export(checkpoint, target, partial(remove_folder, target), {"summary.json": summary})

    def export_final(self, checkpoint: Checkpoint) -> None:
        """Writes `final`. An export of other weights stays there under another name."""
        self._export(checkpoint, self.folder.final, self._set_final_aside, notes={})

    def _results(self, step: int) -> Metrics:
        """Returns the metrics of the weights of `step`. The best checkpoint is tested at the run's last step."""
        rows = [row for row in read_rows(self.folder.path) if row.get("best_step", row["step"]) == step]
        return {name: value for row in rows for name, value in row.items()}

    def _export(self, checkpoint: Checkpoint, target: Path, clear_target: Callable[[], None], notes: Files) -> None:
        """Exports the checkpoint, unless `target` holds its weights already."""
        host = self.mesh.host
        if on_main_rank(host, partial(is_export_of, target, checkpoint, self.export_dtype)):
            return
        on_main_rank(host, writing(target)(clear_target))
        note = ExportNote(checkpoint.step, checkpoint.identity, TOKENIZATION_VERSION, self.step, self.record(self.step))
        files = {**missing_export_files(checkpoint.folder), **notes, **note.as_files()}
        if (card := checkpoint.folder / CARD_FILE).is_file():
            files[CARD_FILE] = on_main_rank(
                host, lambda: with_results(read_text(card), checkpoint.step, self._results(checkpoint.step))
            )
        log.info("Writing %s", target)
        family = self.config.model.family
        to_hugging_face(checkpoint, target, self.export_dtype, ranks=host, extra_files=files, family=family)
        log.info("Wrote %s", target)
