"""Tells which checkpoint an export in a run's folder was made from. That it exists says nothing of that."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.checkpoint.fingerprint import elements_to_sample, sampled_digests
from stillhouse.core.checkpoint.index import Checkpoint
from stillhouse.core.checkpoint.record import RunRecord
from stillhouse.core.checkpoint.tensor_files import list_tensors
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json

# Not `*.json`, which a conversion would carry along to other weights.
NOTE_NAME = ".exported-from"


@dataclass(frozen=True)
class ExportNote:
    step: int  # of the weights
    weights: str  # their checkpoint's `identity`
    data_rules: int
    run_step: int  # where the run stood. That is later than `step` if the best checkpoint was exported
    run: RunRecord  # as at `run_step`, so that a finished run is known again once its checkpoints are deleted

    def as_files(self) -> dict[str, Any]:
        origin = self.run.origin and replace(self.run.origin, path="")  # an export gets published, so it has no path
        return {NOTE_NAME: asdict(self) | {"run": replace(self.run, origin=origin).to_json()}}


def read_note(export: Path) -> ExportNote | None:
    """None for the export of a format 1 checkpoint, which has none, and for a note that is damaged."""
    try:
        stored = read_json(export / NOTE_NAME)
        stored["run"] = RunRecord.from_json(stored["run"])
        return ExportNote(**stored)
    except (UserError, KeyError, TypeError):
        return None


def is_export_of(export: Path, checkpoint: Checkpoint, dtype: torch.dtype) -> bool:
    """The note tells apart weights that differ too little for a sample. The sample notices files that were replaced."""
    note = read_note(export)
    if note is not None and note.weights != checkpoint.identity:
        return False
    exported: Tensors = {}
    try:
        for path in export.glob("*.safetensors"):
            exported |= list_tensors(path)
    except UserError:
        return False
    # Values alone, since an export may give a tensor another name, or two.
    elements = elements_to_sample(checkpoint.weights)
    exported_values = set(sampled_digests(exported, elements, dtype).values())
    return exported_values == set(sampled_digests(checkpoint.weights, elements, dtype).values())
