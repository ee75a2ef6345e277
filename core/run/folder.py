"""A run's folder: who may write to it, what is where, and what makes way when a run resumes."""

import itertools
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch

from stillhouse.core.checkpoint.checksums import DamagedError
from stillhouse.core.checkpoint.index import open_checkpoint, saved_steps, step_folder
from stillhouse.core.run.record import is_export_of, read_note
from stillhouse.core.run.saved_settings import Settings, read_settings
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import partial_path, publish, read_text, remove_folder, writing
from stillhouse.core.utils.logging import log

HEADER = "# The resolved configuration of this Stillhouse run.\n"
OUTPUTS = ("config.yaml", "metrics.jsonl", "checkpoints", "final", "stages")
REFERENCE = "reference"  # a branch's copy of the export that was its source's reference model


def discard(folder: Path) -> None:
    """Removes a folder, if it is there."""
    if folder.exists():
        with writing(folder):
            remove_folder(folder)


@dataclass(frozen=True)
class RunFolder:
    """The folder that `run.dir` names."""

    path: Path

    @staticmethod
    def of_checkpoint(checkpoint: Path) -> "RunFolder":
        return RunFolder(checkpoint.resolve().parent.parent)

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def final(self) -> Path:
        return self.path / "final"

    def checkpoint(self, step: int) -> Path:
        return step_folder(self.checkpoints, step)

    def earlier_final(self, step: int) -> Path:
        return self.path / f"final-step-{step}"

    def stage(self, name: str) -> Path:
        return self.path / "stages" / name

    def refusal(self, reason: str, fix: str = "choose another run.dir") -> UserError:
        return UserError(f"run.dir {self.path} {reason}. Nothing was changed; {fix}")

    def saved_settings(self) -> list[Settings] | None:
        """Returns the settings of the run that has results here, or None. Refuses a folder with others' files."""
        present = [name for name in OUTPUTS if (self.path / name).exists()]
        if present and not (self.config.exists() and read_text(self.config).startswith(HEADER)):
            raise self.refusal(f"holds a {present[0]} that no Stillhouse run wrote")
        if not self.final.exists() and not saved_steps(self.checkpoints):
            return None
        return read_settings(self.config)

    # The methods below are for the main rank, once nothing can refuse the run.

    def remove_partial_checkpoints(self) -> None:
        """Removes what a run left that was killed while it saved."""
        with writing(self.checkpoints):
            for leftover in self.checkpoints.glob(".step-*.partial"):
                shutil.rmtree(leftover)

    def remove_stages_but(self, names: Collection[str]) -> None:
        """Removes the other stages' exports. Their steps will be taken again, or their checkpoints are gone."""
        for export in list(self.path.glob("stages/[!.]*/")):
            if export.name not in names:
                log.info("Removing %s, which this run will write anew", export)
                discard(export)

    def set_final_aside(self, dtype: torch.dtype) -> None:
        """Renames `final` after the step whose weights it holds."""
        if not self.final.exists():
            return
        note = read_note(self.final)
        step = note.step if note else self._step_of_final(dtype)
        name = "final-earlier" if step is None else self.earlier_final(step).name
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        with writing(self.final):
            for kept in (self.path / name for name in names):
                kept_note = read_note(kept)
                if note is not None and kept_note is not None and kept_note.weights == note.weights:
                    remove_folder(kept)  # the same export, from an earlier request
                if not kept.exists():
                    log.info("The earlier export stays as %s", kept)
                    self.final.rename(kept)
                    return

    def _step_of_final(self, dtype: torch.dtype) -> int | None:
        """Returns the step of an export that has no note, by comparing its weights with each checkpoint's."""
        for step in reversed(saved_steps(self.checkpoints)):
            try:
                if is_export_of(self.final, open_checkpoint(self.checkpoint(step)), dtype):
                    return step
            except (DamagedError, OSError, ValueError):  # an older checkpoint has not been verified
                continue
        return None

    def keep_reference(self, export: Path) -> None:
        """Copies a branch's reference model into this folder, since the source run may be deleted."""
        copy = self.path / REFERENCE
        discard(copy)
        with writing(copy):
            shutil.rmtree(partial_path(copy), ignore_errors=True)
            shutil.copytree(export, partial_path(copy))
            publish(copy)
