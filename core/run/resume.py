"""Decides where a run starts: at step 1, at its own newest checkpoint, or at another run's."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from stillhouse.core.build.fingerprints import DESCRIPTIONS, UNKNOWN, changed_digests
from stillhouse.core.build.models import reference_export, uses_reference
from stillhouse.core.checkpoint.checksums import DamagedError
from stillhouse.core.checkpoint.fingerprint import weights_digest
from stillhouse.core.checkpoint.hf.peft_format import ADAPTER_CONFIG, stored_weights
from stillhouse.core.checkpoint.index import (
    CARRIED,
    Checkpoint,
    is_checkpoint,
    newest_in,
    open_checkpoint,
    open_verified,
    saved_steps,
)
from stillhouse.core.data.tokens.text_format import TOKENIZATION_VERSION
from stillhouse.core.evaluation.evaluator import BestMetric
from stillhouse.core.model.freezing import is_visual
from stillhouse.core.run.adapter import check_same_reach
from stillhouse.core.run.checks import branch_source, check_same_run
from stillhouse.core.run.folder import RunFolder
from stillhouse.core.run.history import RunState
from stillhouse.core.run.migration import SavedRun, has_same_work, migrated, open_saved_run
from stillhouse.core.run.record import DataPosition, Origin, RunRecord, is_export_of, read_note
from stillhouse.core.run.saved_settings import Settings, settings_of
from stillhouse.core.run.stages import Stage, resume_from
from stillhouse.core.training.state import Best
from stillhouse.core.utils.errors import UserError, on_every_rank, on_main_rank
from stillhouse.core.utils.files import read_json, writing
from stillhouse.core.utils.logging import log

LR_JUMP = 0.01  # a smaller relative change gets no warning
# The entries of an adapter's config that change what the same weights compute.
ADAPTER_SCALES = ("lora_alpha", "alpha_pattern", "use_rslora")
CORRECTED_IDS = (
    "the ids or targets of data.train differ from those that an earlier release gave it. This release has corrected "
    "how rows are tokenized, so that happens even if the files are the same"
)


def _changed_inputs(run: RunState, index: int, saved: SavedRun, saved_index: int) -> dict[str, str]:
    """Returns a phrase for each input of the stage at `index` that differs from the saved stage's.

    The keys are the names that `run.accept_changed` takes.
    """
    stage = run.stages[index]
    fingerprints = saved.record.inputs[saved_index]
    changes = {}
    for digest in changed_digests(fingerprints, run.inputs[index], stage.inputs):
        name = digest.partition("_")[0]
        phrase = f"there is a change in {DESCRIPTIONS[digest]}"
        if name == "data" and saved.tokenization < TOKENIZATION_VERSION:
            phrase = CORRECTED_IDS
        elif fingerprints.digests[digest] == UNKNOWN:
            phrase = f"there may be a change in {DESCRIPTIONS[digest]}, of which the checkpoint has no fingerprint"
        if name == "model" and uses_reference(stage.inputs):
            phrase += ", which is also the reference model"
            if "reference" in run.config.run.accept_changed:
                name = "reference"
        changes[name] = f"stage {stage.name}: {phrase}" if stage.name else phrase
    changes.pop("test", None)  # nothing is compared with an earlier score of it
    return changes


def _changed_reference(run: RunState, saved: SavedRun, owner: RunFolder) -> dict[str, str]:
    """Returns a phrase under `reference`, if steps are left that use an export of `owner` which has changed."""
    step = saved.step
    record = saved.record
    is_still_used = any(step in stage.optimizer_steps and step < stage.steps[-1] for stage in run.stages)
    if saved.had_base_as_reference and is_still_used:
        return {"reference": "the reference model was the bare base, and is now the model with its starting adapter"}
    if record.reference is None or record.reference_folder is None or not is_still_used:
        return {}
    export = owner.path / record.reference_folder
    if weights_digest(stored_weights(reference_export(export))) == record.reference:
        return {}
    return {"reference": f"there is a change in {DESCRIPTIONS['reference']} ({export})"}


def _accept(changes: dict[str, str], run: RunState, saved: SavedRun) -> list[dict[str, Any]]:
    """Refuses the changes unless the config accepts them all. Returns their entries for the record."""
    accepted = run.config.run.accept_changed
    refused = [name for name in changes if name not in accepted]
    if refused:
        reasons = "; ".join(changes[name] for name in refused)
        override = f"run.accept_changed=[{','.join(accepted + refused)}]"
        fix = f"restore it, choose another run.dir, or resume with {override}"
        if "data" in refused and saved.tokenization < TOKENIZATION_VERSION:
            fix = f"resume with {override}, which keeps the weights, the optimizer and the place in the data"
        elif "data" in refused:
            fix += f". {run.folder.resume_hint}"
        raise run.folder.refusal(f"cannot resume from step {saved.step}: {reasons}", fix)
    for phrase in changes.values():
        log.warning("After step %d %s. run.accept_changed accepts that", saved.step, phrase)
    return [{"input": name, "step": saved.step} for name in changes]


def _in_changed_data(position: DataPosition, stage: Stage) -> DataPosition:
    """Returns the position as many rows into the same epoch: the next unread row, if rows were fixed or appended."""
    epoch, offset = divmod(position.rows, position.epoch_rows)
    epoch_rows = sum(stage.order.sizes)
    return replace(position, rows=epoch * epoch_rows + min(offset, epoch_rows), epoch_rows=epoch_rows)


def _warn_about_lr_jump(run: RunState, record: RunRecord) -> None:
    if record.lr is None:
        return
    step = run.step
    following = run.stage_of(step + 1)
    is_as_planned = step < record.last_step and math.isclose(run.stage_of(step).lr(step), record.lr, rel_tol=1e-9)
    next_lr = following.lr(step + 1)
    if is_as_planned or math.isclose(next_lr, record.lr, rel_tol=LR_JUMP):
        return
    factor = f", {next_lr / record.lr:.3g} times as much" if record.lr else ""
    log.warning(
        "The learning rate jumps from %.3g at step %d to %.3g at step %d%s: the schedule is that of the present "
        "settings, over %d steps. To resume without a jump, keep the length and optim.lr, or use optim.schedule=wsd "
        "and branch from before its decay",
        *(record.lr, step, next_lr, step + 1, factor, len(following.optimizer_steps)),
    )


def _best_so_far(run: RunState, checkpoint: Checkpoint) -> Best | None:
    """Returns the best evaluation. The last one may have come after the save, so that step's metrics count too."""
    best = Best(*checkpoint.state["best"]) if checkpoint.state.get("best") else None
    metric = BestMetric.of(run.config.eval)
    if metric is None or run.best_on != run.inputs[run.index_of(run.step)].digests["val"]:
        return best
    for row in run.rows_of_step():
        if row.get(metric.name) is not None and metric.improves(row, best.value if best else None):
            best = Best(run.step, row[metric.name])
    return best


def _check_branch_source(run: RunState, origin: Origin | None, saved: Settings) -> None:
    """Refuses a changed `run.branch_from` that names another checkpoint. An unchanged one may be gone by now."""
    name = run.config.run.branch_from
    if name is None or name == saved["run.branch_from"]:
        return
    source = newest_in(Path(name).expanduser())
    if origin is None or (is_checkpoint(source) and open_checkpoint(source).identity != origin.weights):
        raise run.folder.refusal(f"holds a different run: it did not branch from {name}")


def _check_resume(run: RunState, settings: list[Settings], saved: SavedRun) -> RunState:
    """Checks the run that is asked for against what it had saved, and returns where that leaves it."""
    folder = run.folder
    step = saved.step
    record = saved.record
    _check_branch_source(run, record.origin, settings[0])
    index = run.index_of(step)

    changes = _changed_reference(run, saved, folder)
    position = record.position
    for number in range(min(len(record.inputs), len(run.stages))):
        stage_changes = _changed_inputs(run, number, saved, number)
        if "data" in stage_changes and number == index:
            position = _in_changed_data(position, run.stages[index])
        changes |= stage_changes
    val_change = changes.pop("val", None)  # it changes no weight, so it is not refused
    accepted = _accept(changes, run, saved)
    if saved.split_warning:
        log.warning("%s", saved.split_warning)
    if val_change is not None:
        accepted.append({"input": "val", "step": step})
        report = log.info if "val" in run.config.run.accept_changed else log.warning
        report(
            "After step %d %s. Later scores cannot be compared with earlier ones, so any best checkpoint is chosen "
            "anew. run.accept_changed=[val] says that this is meant",
            *(step, val_change),
        )

    stages = resume_from(run.stages, index, step, position)
    order = stages[index].order
    if order.rows_read(step) > order.total_rows:
        read = f"has read {order.rows_read(step):,} rows by step {step}"
        raise folder.refusal(f"holds a run that {read}, past this one's {run.last_step} steps")
    return replace(
        run,
        stages=stages,
        has_ended=record.ended and stages[-1].steps[-1] <= record.last_step,
        best_on=record.best_on or run.inputs[index].digests["val"],
        reference=record.reference,
        accepted=record.accepted + accepted,
        origin=record.origin,
    )


def _is_exported(run: RunState, checkpoint: Checkpoint) -> bool:
    """Returns whether the last stage's export and `final` hold the weights that they should."""
    folder = run.folder
    name = run.stage_of(checkpoint.step).name
    if name and not is_export_of(folder.stage(name), checkpoint, run.export_dtype):
        return False
    if run.config.eval.export_best and run.best is not None:
        best = folder.checkpoint(run.best.step)
        if not best.exists():  # deleted since, so the note is all that there is to go by
            note = read_note(folder.final)
            return folder.final.exists() and (note is None or note.step == run.best.step)
        checkpoint = open_checkpoint(best)
    return is_export_of(folder.final, checkpoint, run.export_dtype)


def _check_keeps_vision(run: RunState, checkpoint: Checkpoint) -> None:
    """Refuses to drop a trained vision encoder, since the export would carry that of `model.path` in its place."""
    student = run.stages[0].inputs.student
    if not student.spec.leaves_out_vision:
        return
    whole = student.spec.with_vision()
    if any(is_visual(whole, name) and not name.startswith(CARRIED) for name in checkpoint.weights):
        raise UserError(
            f"{checkpoint.folder} was trained with its vision encoder, and the data now has no images. "
            "To continue on text alone, start a new run with it as model.path"
        )


def _newest_whole_checkpoint(run: RunState, steps: list[int]) -> Checkpoint:
    """Returns the checkpoint to resume from. Newer ones that are damaged are reported, and kept under another name."""
    damage_by_folder: dict[Path, str] = {}
    for step in reversed(steps):
        try:
            checkpoint = open_verified(run.folder.checkpoint(step), run.mesh)
            break
        except DamagedError as error:
            damage_by_folder[run.folder.checkpoint(step)] = str(error)
    else:
        reasons = "; ".join(damage_by_folder.values())
        raise UserError(f"No checkpoint can be resumed: {reasons}. Restore one, or choose another run.dir")
    for damaged, damage in damage_by_folder.items():
        log.warning("%s. Setting that checkpoint aside and using %s", damage, checkpoint.folder)
        if run.mesh.is_main:
            earlier_copies = len(list(damaged.parent.glob(f"damaged-{damaged.name}-*")))
            with writing(damaged.parent):
                damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{earlier_copies + 1}"))
    return checkpoint


def _resume(run: RunState, settings: list[Settings], checkpoint: Checkpoint) -> RunState | None:
    host = run.mesh.host
    _check_keeps_vision(run, checkpoint)
    check_same_reach(run.stages[0].inputs.student.adapter_config, checkpoint.folder)
    saved = on_every_rank(host, lambda: open_saved_run(checkpoint, run.folder, run.config, run.stages))
    resumed = on_every_rank(host, lambda: _check_resume(run, settings, saved))
    resumed.checkpoint = checkpoint
    resumed.best = _best_so_far(resumed, checkpoint)
    if resumed.has_steps_left:
        _warn_about_lr_jump(resumed, saved.record)
    elif on_main_rank(host, lambda: _is_exported(resumed, checkpoint)):
        return None
    return resumed


def _check_finished(run: RunState, settings: list[Settings]) -> None:
    """Refuses a run that has only its export left, unless that is of all that is asked for."""
    note = read_note(run.folder.final)
    if note is None:
        is_finished = has_same_work(settings, settings_of(run.config))
    else:
        resumed = _check_resume(run, settings, migrated(SavedRun(note.run_step, note.run, note.data_rules), run.stages))
        is_finished = resumed.has_ended or note.run_step == resumed.last_step
    if not is_finished:
        raise run.folder.refusal("holds a finished run, and no checkpoint to resume from")


def _check_same_shape(checkpoint: Checkpoint, stage: Stage) -> None:
    student = stage.inputs.student
    adapter = student.adapter_config
    wanted = {name: t.shape for name, t in student.weights().items() if not adapter or student.spec.in_adapter(name)}
    found = {name: tensor.shape for name, tensor in checkpoint.weights.items()}
    fits = all(wanted.get(name) == found.get(name) for name in wanted | found if not name.startswith(CARRIED))
    if fits and adapter:
        saved = read_json(checkpoint.folder / ADAPTER_CONFIG)
        fits = all(saved.get(key) == adapter.get(key) for key in ADAPTER_SCALES)
    if not fits:
        raise UserError(
            f"run.branch_from: {checkpoint.folder} holds another model or adapter than this config describes. "
            "Use the model.path and model.lora of its run, or start a new run with it as model.path"
        )


def _branch(run: RunState, checkpoint: Checkpoint) -> RunState:
    step = checkpoint.step
    source = RunFolder.of_checkpoint(checkpoint.folder)
    index = run.index_of(step)
    _check_same_shape(checkpoint, run.stages[index])
    check_same_reach(run.stages[index].inputs.student.adapter_config, checkpoint.folder)
    saved = open_saved_run(checkpoint, source, run.config, run.stages)
    record = saved.record
    changes = _changed_inputs(run, index, saved, record.stage)

    position: DataPosition | None = record.position
    if "data" in changes and "data" in run.config.run.accept_changed:
        position = _in_changed_data(record.position, run.stages[index])
    elif "data" in changes:
        position = None
        log.warning(
            "data.train is not what %s was trained on, so it is read from its start: %s. "
            "With run.accept_changed=[data] it resumes from the same position",
            *(checkpoint.folder, changes["data"]),
        )
    branch = replace(run, stages=resume_from(run.stages, index, step, position), checkpoint=checkpoint)
    if branch.stages[-1].steps.stop <= step + 1:
        raise UserError(
            f"run.branch_from is at step {step}, which leaves this run no step to take. "
            "Step numbers continue, so raise train.steps or train.epochs"
        )

    reference = None
    needs_reference = any(step in stage.optimizer_steps and uses_reference(stage.inputs) for stage in branch.stages)
    if needs_reference and record.reference_folder is not None:
        reference = source.path / record.reference_folder
        changes |= _changed_reference(branch, saved, source)
    # Another teacher or validation set is a changed setting. Another base changes what the weights mean.
    accepted = _accept({name: changes[name] for name in ("model", "reference") if name in changes}, run, saved)
    if saved.split_warning:
        log.warning("%s", saved.split_warning)
    origin = Origin(str(checkpoint.folder.resolve()), step, checkpoint.identity, has_reference=reference is not None)
    branch = replace(branch, accepted=accepted, origin=origin, source_reference=reference)
    _warn_about_lr_jump(branch, record)
    return branch


def resume_run(run: RunState) -> RunState | None:
    """Takes a `run` at step 0 to where it starts, and returns None if it has finished. All ranks call it together.

    A folder that holds a different run is refused.
    """
    folder = run.folder
    host = run.mesh.host
    settings = on_main_rank(host, folder.saved_settings)
    if settings is None and run.config.run.branch_from is None:
        return run
    if settings is None:
        source = open_verified(on_main_rank(host, lambda: branch_source(run.config, folder)), run.mesh)
        return on_every_rank(host, lambda: _branch(run, source))

    steps = on_main_rank(host, lambda: saved_steps(folder.checkpoints))
    on_main_rank(host, lambda: check_same_run(run.config, folder, settings))
    if not steps:
        on_every_rank(host, lambda: _check_finished(run, settings))
        return None
    return _resume(run, settings, _newest_whole_checkpoint(run, steps))
