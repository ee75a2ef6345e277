"""Writes a run's exports, unless they already hold the weights that they should. All ranks call together."""

from functools import partial
from pathlib import Path
from typing import Any

from stillhouse.core.checkpoint.hf.convert import to_hugging_face
from stillhouse.core.checkpoint.index import Checkpoint, open_verified, step_folder
from stillhouse.core.data.tokens.text_format import TOKENIZATION_VERSION
from stillhouse.core.monitoring.metrics import stage_summary
from stillhouse.core.run.history import RunHistory
from stillhouse.core.run.migration import missing_export_files
from stillhouse.core.run.record import ExportNote, is_export_of
from stillhouse.core.run.stages import Stage
from stillhouse.core.utils.device import DTYPES
from stillhouse.core.utils.errors import UserError, on_main_rank
from stillhouse.core.utils.files import remove_folder, writing
from stillhouse.core.utils.logging import log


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
