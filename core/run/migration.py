"""Works out the record that a format 1 checkpoint lacks, from the settings that it was saved under."""

import math
from dataclasses import replace
from pathlib import Path

from stillhouse.core.build.fingerprints import Fingerprints, combined_data_digest, training_data_at
from stillhouse.core.checkpoint.index import Checkpoint
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.monitoring.metrics import read_rows
from stillhouse.core.run.folder import RunFolder
from stillhouse.core.run.record import RunRecord
from stillhouse.core.run.saved_settings import LOCATION_KEYS, Settings, changed_settings, stage_ends, stage_holding
from stillhouse.core.run.stages import Stage, data_position

UNKNOWN = "unknown"  # a digest that equals no input's
VAL_KEYS = ("data.val", "model.max_seq_len")  # as prefixes, so with data.val_fraction


def reference_folder(saved: list[Settings], step: int) -> str | None:
    index = stage_holding(saved, step)
    if index == 0 or saved[index]["train.stage_mode"] == "continuous":
        return None
    return f"stages/{saved[index - 1]['stage']}"


def _batch_rows(settings: Settings) -> int:
    samples_per_row = 1 if settings["rollout.mode"] == "none" else settings["rollout.samples_per_prompt"]
    return settings["train.batch_size"] // samples_per_row


def _is_same_place(old: object, new: object) -> bool:
    if not isinstance(old, str) or not isinstance(new, str):
        return old == new
    return Path(old).expanduser().resolve() == Path(new).expanduser().resolve()


def _moved_inputs(old: Settings, new: Settings) -> list[str]:
    """No content was recorded, so an input is the same only where its place is."""
    moved = [name for key, name in LOCATION_KEYS.items() if not _is_same_place(old[key], new[key])]
    if any(key.startswith(VAL_KEYS) for key in changed_settings(old, new)):
        moved.append("val")
    return moved


def _has_ended_early(folder: RunFolder, settings: Settings, step: int) -> bool:
    """Format 1 left only the export to show it. A run that was lengthened may have one too, beside the earlier one."""
    can_end_early = bool(settings["train.callbacks"]) or settings["rollout.mode"] == "async"
    return can_end_early and folder.final.exists() and not folder.earlier_final(step).exists()


def upgraded_record(
    checkpoint: Checkpoint, folder: RunFolder, stages: list[Stage], present: list[Settings]
) -> RunRecord:
    """`folder` is that of the checkpoint's run. `stages` and `present` are of the run that goes on from it."""
    saved = folder.format_1_settings()
    step = checkpoint.step
    index = stage_holding(saved, step)
    counterparts = [min(number, len(stages) - 1) for number in range(len(saved))]

    datasets = []
    digests = []
    for old, number in zip(saved, counterparts, strict=True):
        datasets.append(training_data_at(stages[number].inputs, old["model.max_seq_len"], old["data.window"]))
        digests.append(datasets[-1].fingerprint(with_prompts=old["rollout.mode"] != "none"))
    is_same_data = combined_data_digest(digests) == checkpoint.state["data_fingerprint"]

    inputs = []
    for old, number, digest in zip(saved, counterparts, digests, strict=True):
        known: dict[str, str | None] = dict.fromkeys(_moved_inputs(old, present[number]), UNKNOWN)
        known["data"] = digest if is_same_data else UNKNOWN
        inputs.append(Fingerprints(known, old["model.max_seq_len"], old["data.window"]))

    # The stream of rows went on through the stages that had the same tokens and batch size.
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
        reference_folder=reference_folder(saved, step),
        reference=None,
        accepted=[],
        origin=None,
    )
