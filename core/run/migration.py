"""Opens what a run has stored, whichever release wrote it, and gives it today's form.

This is the only module that knows format 1 of a checkpoint, which has no `state.run`, no model card, and exports with
no note. The rest of its record is worked out here, from the settings that it was saved under. It is also the only one
that knows which rows earlier releases held out, and which reference model they gave an adapter.
"""

import hashlib
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from stillhouse.core.build.fingerprints import UNKNOWN, Fingerprints, dataset_digest, model_digests, training_data_at
from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.models import uses_reference
from stillhouse.core.build.opening import open_datasets
from stillhouse.core.checkpoint.checksums import DamagedError
from stillhouse.core.checkpoint.hf.card import CARD_FILE, model_card
from stillhouse.core.checkpoint.hf.models import has_weights
from stillhouse.core.checkpoint.hf.peft_format import ADAPTER_CONFIG
from stillhouse.core.checkpoint.hf.tokenizer_files import portable_settings
from stillhouse.core.checkpoint.index import CARRIED, Checkpoint, is_checkpoint, newest_in, open_checkpoint, saved_steps
from stillhouse.core.config.fragments import file_fragments
from stillhouse.core.config.loading import checked_config, save_config
from stillhouse.core.config.schema import Config
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.data.tokens.tokenizer import SETTINGS_FILE
from stillhouse.core.monitoring.metrics import read_rows
from stillhouse.core.run.folder import HEADER, RunFolder
from stillhouse.core.run.record import RunRecord, is_export_of, read_note
from stillhouse.core.run.saved_settings import (
    LENGTH_KEYS,
    LOCATION_KEYS,
    Settings,
    changed_settings,
    read_settings,
    settings_of,
    stage_ends,
)
from stillhouse.core.run.stages import Stage, data_position
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json, read_text, write_text
from stillhouse.core.utils.logging import silenced

FORMAT_1_CONFIG = "format-1-config.yaml"  # in `checkpoints/`: the config.yaml that a resume has replaced
SPLIT_BY_PROMPT = 3  # the `TOKENIZATION_VERSION` of the first release that held out rows by their prompts
VAL_KEYS = ("data.val", "model.max_seq_len")  # as prefixes, so with data.val_fraction


class SavedRun(NamedTuple):
    """Where a run stood when it saved."""

    step: int
    record: RunRecord
    tokenization: int  # the `TOKENIZATION_VERSION` of the data that it had trained on
    split_warning: str | None = None  # set if rows that it has trained on are held out now
    had_base_as_reference: bool = False  # where its present reference model has an adapter


@dataclass(frozen=True)
class TrainedModel:
    """A checkpoint or an export of a run, with what it takes to evaluate it. `RunRecord` describes the fields."""

    step: int
    stage: int
    reference_folder: str | None
    reference: str | None
    digests: dict[str, str | None]  # of that stage's inputs, as far as they were recorded
    tokenization: int


def load_saved_config(path: Path) -> Config:
    """Returns the checked config in a run's `config.yaml`."""
    fragments = file_fragments(str(path))
    for fragment in fragments:
        _replace_flex_attention(fragment.tree)
    return checked_config(fragments, origin=str(path))


def _replace_flex_attention(tree: Any) -> None:
    """Replaces `attention: flex`, a path that no longer exists, with `auto`: for models, teachers and stages alike."""
    if isinstance(tree, list):
        for item in tree:
            _replace_flex_attention(item)
    elif isinstance(tree, dict):
        for key, value in tree.items():
            if value == "flex" and str(key).rpartition(".")[2] == "attention":
                tree[key] = "auto"
            _replace_flex_attention(value)


def _is_format_1(checkpoint: Checkpoint) -> bool:
    """Returns whether the first release's `train` saved it. What `Engine.save` writes has neither of these keys."""
    return "data_fingerprint" in checkpoint.state and "run" not in checkpoint.state


def is_of_run(checkpoint: Checkpoint) -> bool:
    """Returns whether `train` saved the checkpoint. An import, or a user's own loop, records no run."""
    return "run" in checkpoint.state or _is_format_1(checkpoint)


def open_saved_run(checkpoint: Checkpoint, folder: RunFolder, config: Config, stages: list[Stage]) -> SavedRun:
    """Returns the state of the run in `folder` at its `checkpoint`. `config` and `stages` are of the run to resume."""
    if not is_of_run(checkpoint):
        raise UserError(f"{checkpoint.folder} was not saved by a training run. Give it as model.path of a new run")
    if _is_format_1(checkpoint):
        record = _format_1_record(checkpoint, folder, settings_of(config), stages)
    else:
        record = RunRecord.from_json(checkpoint.state["run"])
    return migrated(SavedRun(checkpoint.step, record, checkpoint.state.get("data_rules", 1)), stages)


def migrated(saved: SavedRun, stages: list[Stage]) -> SavedRun:
    """Returns a saved run with what has changed for it since its release. `stages` are those of the run to resume."""
    if saved.tokenization >= SPLIT_BY_PROMPT:
        return saved
    record = _without_carried_head(saved.record, stages[0].inputs)
    inputs = stages[min(record.stage, len(stages) - 1)].inputs
    student = inputs.student
    started_trained = student.has_stored_adapter or record.reference_folder is not None
    saved = saved._replace(had_base_as_reference=bool(student.base) and started_trained and uses_reference(inputs))

    fingerprints = list(record.inputs)
    trained_keys: list[np.ndarray] = []  # the split keys of the rows that it has read
    is_known = True
    for index, (stage, old) in enumerate(zip(stages, record.inputs, strict=False)):
        if not stage.inputs.config.data.val_fraction:
            continue
        earlier = _earlier_training_data(stage.inputs, old.max_seq_len, old.window)
        if dataset_digest(earlier, stage.inputs) != old.digests["data"]:
            is_known &= index > record.stage
            continue
        # The rows are the same, so another split of them needs no consent.
        present = dataset_digest(training_data_at(stage.inputs, old.max_seq_len, old.window), stage.inputs)
        fingerprints[index] = replace(old, digests=old.digests | {"data": present})
        if index <= record.stage:
            order = SampleOrder.for_run(stage.inputs.config, earlier)
            rows = record.position.rows if index == record.stage else stage.order.rows_read(stage.steps[-1])
            trained_keys.append(earlier.split_keys[order.at(range(min(rows, sum(order.sizes))))])
    saved = saved._replace(record=replace(record, inputs=fingerprints))
    if not inputs.config.data.val_fraction:
        return saved
    val = inputs.datasets.get("val")
    count = np.isin(val.split_keys, np.concatenate(trained_keys)).sum() if val and trained_keys else 0
    if is_known and not count:
        return saved
    which = (
        f"the prompts of {count // val.samples_per_row:,} rows" if is_known and val else "most likely some of the rows"
    )
    return saved._replace(
        split_warning=f"data.val_fraction now splits by each row's prompt, and this run has trained on {which} that "
        "are now held out, so its validation scores will look too good. For clean ones, set data.val to other rows"
    )


def _without_carried_head(record: RunRecord, inputs: Inputs) -> RunRecord:
    """Returns the record with today's digest of a model that stores its tied head twice. It once covered both."""
    student = inputs.student
    if not (student.spec.tied and student.spec.carries_others):
        return record
    weights = student.weights()
    with_head = weights | {f"{CARRIED}lm_head.weight": weights[student.spec.embedding_name]}
    earlier = model_digests(replace(inputs, student=replace(student, weights=lambda: with_head)))["model"]
    present = {"model": model_digests(inputs)["model"]}
    fingerprints = [
        replace(old, digests=old.digests | present) if old.digests.get("model") == earlier else old
        for old in record.inputs
    ]
    return replace(record, inputs=fingerprints)


def _earlier_training_data(inputs: Inputs, max_seq_len: int, window: int | None) -> Dataset:
    """Returns the rows that earlier releases trained on. They held out each source's samples with the lowest hashes."""
    config = inputs.config
    undivided = replace(config, data=replace(config.data, val_fraction=0.0, window=window))
    undivided = replace(undivided, model=replace(config.model, max_seq_len=max_seq_len))
    with silenced():
        whole = open_datasets(replace(inputs, config=undivided), ["train"])["train"]
    keys = whole.split_keys if inputs.kind.has_pairs else whole.keys
    is_usable = (whole.target_counts > 0) | inputs.kind.has_rollouts
    held_out = []
    for span in whole.spans:
        usable = keys[span.start : span.stop][is_usable[span.start : span.stop]][:: whole.samples_per_row]
        held_out.append(np.sort(usable)[: max(1, round(config.data.val_fraction * len(usable)))])
    return whole.subset(~np.isin(keys, np.concatenate(held_out)))


def open_trained_model(path: Path, folder: RunFolder, config: Config) -> TrainedModel:
    """Describes the checkpoint or export at `path`. `folder` and `config` are those of its run."""
    record = None
    tokenization = 1
    if is_checkpoint(path):
        checkpoint = open_checkpoint(path)
        step = checkpoint.step
        tokenization = checkpoint.state.get("data_rules", 1)
        if "run" in checkpoint.state:
            record = RunRecord.from_json(checkpoint.state["run"])
    elif note := read_note(path):
        step = note.step
        record = note.run
        tokenization = note.data_rules
    else:
        step = _step_of_export(path, folder, config)
    if record is None:
        saved = settings_of(config)
        return TrainedModel(step, _stage_index(saved, step), _reference_folder(saved, step), None, {}, tokenization)
    digests = record.inputs[record.stage].digests
    return TrainedModel(step, record.stage, record.reference_folder, record.reference, digests, tokenization)


def replace_config(folder: RunFolder, config: Config) -> None:
    """Writes the run's `config.yaml`. If a format 1 checkpoint depends on the old one, a copy of that is kept."""
    newest = newest_in(folder.checkpoints)
    copy = folder.checkpoints / FORMAT_1_CONFIG
    if is_checkpoint(newest) and _is_format_1(open_checkpoint(newest)) and not copy.exists():
        write_text(copy, read_text(folder.config))
    save_config(config, folder.config, HEADER)


def missing_export_files(path: Path) -> dict[str, Any]:
    """Returns the files, by name, that an export of the checkpoint at `path` needs and format 1 lacks.

    These are the model card, and tokenizer settings that transformers 4 can read. Any other folder needs none.
    """
    if not is_checkpoint(path) or (path / CARD_FILE).is_file() or not is_of_run(open_checkpoint(path)):
        return {}
    files: dict[str, Any] = {}
    if (path / SETTINGS_FILE).is_file():
        files[SETTINGS_FILE] = portable_settings(read_json(path / SETTINGS_FILE))
    adapter_base = None
    if (path / ADAPTER_CONFIG).is_file():
        adapter_base = read_json(path / ADAPTER_CONFIG)["base_model_name_or_path"]
    with suppress(UserError):  # the checkpoint may have left its run's folder, and then nothing is known of the run
        files[CARD_FILE] = model_card(load_saved_config(RunFolder.of_checkpoint(path).config), adapter_base)
    return files


def step_of_final(folder: RunFolder, dtype: torch.dtype) -> int | None:
    """Returns the step whose weights `final` holds, if it is known. Without a note, each checkpoint is compared."""
    if note := read_note(folder.final):
        return note.step
    for step in reversed(saved_steps(folder.checkpoints)):
        with suppress(DamagedError, OSError, ValueError):  # an older checkpoint has not been verified
            if is_export_of(folder.final, open_checkpoint(folder.checkpoint(step)), dtype):
                return step
    return None


def has_same_work(saved: list[Settings], present: list[Settings]) -> bool:
    """Returns whether both name the same inputs and length. It stands in for the note that an export lacks."""
    keys = [key for old, new in zip(saved, present, strict=False) for key in changed_settings(old, new)]
    work_keys = ("data.", "run.branch_from", *LENGTH_KEYS, *LOCATION_KEYS)
    return len(saved) == len(present) and not any(key.startswith(work_keys) for key in keys)


def _step_of_export(export: Path, folder: RunFolder, config: Config) -> int:
    """Returns the step at which the run stood when it wrote an export that has no note."""
    number = export.name.removeprefix("final-step-")
    if export.name.startswith("final-step-") and number.isdecimal():
        return int(number)
    last_step = max((row["step"] for row in read_rows(folder.path)), default=0)
    names = [stage.name for stage in config.stages]
    if export.parent.name == "stages" and export.name in names:
        return min(last_step, sum(stage.steps for stage in config.stages[: names.index(export.name) + 1]))
    return last_step


def _stage_index(saved: list[Settings], step: int) -> int:
    """Returns the index of the stage that took this step."""
    return min(sum(end < step for end in stage_ends(saved)), len(saved) - 1)


def _reference_folder(saved: list[Settings], step: int) -> str | None:
    """Returns the `RunRecord.reference_folder` of a run that did not record it, and so was no branch."""
    index = _stage_index(saved, step)
    if index == 0 or saved[index]["train.stage_mode"] == "continuous":
        return None
    return f"stages/{saved[index - 1]['stage']}"


def _format_1_settings(folder: RunFolder) -> list[Settings]:
    for path in (folder.checkpoints / FORMAT_1_CONFIG, folder.config):
        if path.exists():
            return read_settings(path)
    raise UserError(f"A checkpoint of format 1 needs its run's {folder.config}. Put it back in its run's folder")


def _batch_rows(settings: Settings) -> int:
    samples_per_row = 1 if settings["rollout.mode"] == "none" else settings["rollout.samples_per_prompt"]
    return settings["train.batch_size"] // samples_per_row


def _place(path: str | None) -> Path | None:
    return None if path is None else Path(path).expanduser().resolve()


def _doubtful_inputs(old: Settings, new: Settings, is_same_data: bool) -> list[str]:
    """Returns the inputs that may have changed. No content was recorded, so only the settings can tell."""
    names = [name for key, name in LOCATION_KEYS.items() if _place(old[key]) != _place(new[key])]
    has_val = bool(old["data.val"] or old["data.val_fraction"])
    # What corrected the training data's ids will have corrected those of the validation set.
    if (has_val and not is_same_data) or any(key.startswith(VAL_KEYS) for key in changed_settings(old, new)):
        names.append("val")
    # Format 1 gave such a teacher random weights. Today it gets the stored ones.
    is_random = old["teacher.init"] == "random" and new["teacher.path"] and not new["teacher.cache"]
    if is_random and has_weights(new["teacher.path"], new["teacher.revision"], "teacher.path"):
        names.append("teacher")
    return names


def _has_ended_early(folder: RunFolder, settings: Settings, step: int) -> bool:
    """Returns whether an export shows that the run ended. One that was lengthened also has the earlier export."""
    can_end_early = bool(settings["train.callbacks"]) or settings["rollout.mode"] == "async"
    return can_end_early and folder.final.exists() and not folder.earlier_final(step).exists()


def _format_1_record(
    checkpoint: Checkpoint, folder: RunFolder, present: list[Settings], stages: list[Stage]
) -> RunRecord:
    """Works out the record that the checkpoint lacks. `present` and `stages` are those of the run to resume."""
    saved = _format_1_settings(folder)
    step = checkpoint.step
    index = _stage_index(saved, step)
    counterparts = [min(number, len(stages) - 1) for number in range(len(saved))]  # of each saved stage, in `stages`

    datasets = []
    digests = []
    for old, number in zip(saved, counterparts, strict=True):
        read = _earlier_training_data if stages[number].inputs.config.data.val_fraction else training_data_at
        datasets.append(read(stages[number].inputs, old["model.max_seq_len"], old["data.window"]))
        digests.append(datasets[-1].fingerprint(with_prompts=old["rollout.mode"] != "none"))
    of_all_stages = digests[0] if len(digests) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()
    is_same_data = of_all_stages == checkpoint.state["data_fingerprint"]

    inputs = []
    for old, number, digest in zip(saved, counterparts, digests, strict=True):
        known: dict[str, str | None] = dict.fromkeys(_doubtful_inputs(old, present[number], is_same_data), UNKNOWN)
        known["data"] = digest if is_same_data else UNKNOWN
        inputs.append(Fingerprints(known, old["model.max_seq_len"], old["data.window"]))

    # The stream of rows continued through the stages that had the same tokens and batch size.
    settings = saved[index]
    batch_rows = _batch_rows(settings)
    first = index
    while first > 0 and (digests[first - 1], _batch_rows(saved[first - 1])) == (digests[index], batch_rows):
        first -= 1
    rows = (step - [0, *stage_ends(saved)][first]) * batch_rows
    order = SampleOrder.for_run(stages[counterparts[index]].inputs.config, datasets[index])
    order = replace(order, seed=settings["run.seed"] if settings["data.shuffle"] else None)
    if settings["train.steps"]:
        last_step = stage_ends(saved)[-1]
    else:
        total_rows = max(1, round((settings["train.epochs"] or 1) * sum(order.sizes)))
        rows = min(rows, total_rows)
        last_step = math.ceil(total_rows / batch_rows)

    rates = [row["lr"] for row in read_rows(folder.path) if row["step"] == step and "lr" in row]
    return RunRecord(
        stage=index,
        last_step=last_step,
        ended=step < last_step and _has_ended_early(folder, settings, step),
        lr=rates[0] if rates else None,
        position=data_position(order, datasets[index], rows),
        inputs=inputs,
        best_on=inputs[index].digests.get("val"),
        reference_folder=_reference_folder(saved, step),
        reference=None,
        accepted=[],
        origin=None,
    )
