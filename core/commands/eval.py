"""`stillhouse eval`: scores the model that a config names, or one that a run has trained, under its settings."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from stillhouse.core.build.engine import Engine
from stillhouse.core.build.fingerprints import DESCRIPTIONS, check_ranks_agree, fingerprint_stages
from stillhouse.core.build.inputs import Inputs, read_inputs
from stillhouse.core.build.mesh import meet_ranks
from stillhouse.core.build.models import join_mesh, reference_export, trained_weights
from stillhouse.core.build.parts import StartingWeights
from stillhouse.core.build.teacher_models import evaluated_teacher_weights
from stillhouse.core.checkpoint.fingerprint import weights_digest
from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.checkpoint.hf.peft_format import ADAPTER_CONFIG, stored_weights
from stillhouse.core.checkpoint.index import is_checkpoint, open_checkpoint, saved_steps
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.loading import Overrides, make_config, stage_configs
from stillhouse.core.config.schema import Config, ParallelConfig, TeacherParallelConfig
from stillhouse.core.config.settings import AUTO
from stillhouse.core.config.teacher_rules import SELF, map_teachers, teachers_of
from stillhouse.core.config.trees import as_plain_data
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.run.adapter import as_saved_in
from stillhouse.core.run.folder import RunFolder
from stillhouse.core.run.migration import SPLIT_BY_PROMPT, TrainedModel, load_saved_config, open_trained_model
from stillhouse.core.run.saved_settings import with_paths_of_run
from stillhouse.core.utils.errors import UserError, explain_failures
from stillhouse.core.utils.logging import log, log_to_console
from stillhouse.parallel.mesh import launched_world_size

SPLITS = ["val", "test"]


def _evaluate(inputs: Inputs, weights: StartingWeights, step: int) -> Metrics:
    digests = (
        [stage.digests for stage in fingerprint_stages([inputs], reads_model=False)]
        if launched_world_size() > 1
        else []
    )
    with join_mesh(inputs) as mesh:
        check_ranks_agree(digests, mesh.host)
        with Engine.from_inputs(inputs, mesh, weights) as engine:
            return {name: value for split in inputs.datasets for name, value in engine.evaluate(split, step).items()}


@explain_failures()
def evaluate(config: Config) -> Metrics:
    """Evaluates `model.path` on `data.val` and `data.test`. Writes nothing."""
    log_to_console()
    config = as_plain_data(config)  # the caller may have put callables in it
    if config.model.quantize_aware:
        log.warning("model.quantize_aware has no effect without training. `stillhouse eval RUN_DIR` scores the result")
    with meet_ranks(config):
        inputs = read_inputs(config, SPLITS, "eval")
        return _evaluate(inputs, StartingWeights(inputs.student.weights(), inputs.teacher_weights()), step=0)


def _find_checkpoint(run: RunFolder, name: str) -> Path:
    """Returns the folder that `--checkpoint` names: `last`, `best`, a step, or a path."""
    steps = saved_steps(run.checkpoints)
    number = name.removeprefix("step-")
    if steps and name in ("last", "best"):
        last = run.checkpoint(steps[-1])
        if name == "last":
            return last
        best = open_checkpoint(last).state.get("best")
        if not best:
            raise UserError(f"--checkpoint: {run.path} has no best checkpoint. Only eval.best_metric keeps one")
        number = str(best[0])
    candidates = [run.checkpoint(int(number))] if number.isdecimal() else []
    for folder in (*candidates, run.path / name, Path(name).expanduser()):
        is_export = any((folder / file_name).is_file() for file_name in ("config.json", ADAPTER_CONFIG))
        if is_checkpoint(folder) or is_export:
            if not folder.resolve().is_relative_to(run.path.resolve()):
                log.warning("%s is not in %s, whose settings it is evaluated with", folder, run.path)
            return folder
    saved = ", ".join(map(str, steps)) or "none"
    raise UserError(f"--checkpoint: {run.path} has no {name}. The steps that it has saved are: {saved}")


def _for_this_machine(config: Config) -> Config:
    """Returns `config` with a device, a layout and sampler sizes that this machine has. They change no score."""
    world = launched_world_size()
    parallel = config.parallel
    layouts = [teacher.parallel for teacher in teachers_of(config).values()]
    student_ranks = [parallel.tp * parallel.ep, parallel.tp * parallel.cp]
    teacher_ranks = [(layout.tp or parallel.tp) * (layout.ep or 1) for layout in layouts]
    if any(world % (parallel.pp * ranks) for ranks in (*student_ranks, *teacher_ranks)):
        log.info("The run's layout does not fit %d processes, so each holds the whole model", world)
        config = map_teachers(config, lambda alone: replace(alone.teacher, parallel=TeacherParallelConfig()))
        config = replace(config, parallel=ParallelConfig())
    if config.run.device == "cuda" and not torch.cuda.is_available():
        config = replace(config, run=replace(config.run, device="cpu"))
    return replace(config, rollout=replace(config.rollout, max_batch=AUTO, cache_gib=AUTO))


def _with_model_from(config: Config, folder: Path) -> Config:
    """Returns `config` with the whole model in `folder`, which has its own shape and tokenizer, as its model."""
    model = replace(
        config.model,
        path=str(folder),
        revision=None,
        init="pretrained",
        config={},
        tokenizer=None,
        add_tokens=[],
        pad_token=None,
    )
    return replace(config, model=model)


def _check_inputs(inputs: Inputs, saved: dict[str, str | None], uses_base: bool) -> None:
    """Refuses a base model that has changed since the run, and warns about a changed teacher. Data may differ."""
    (present,) = fingerprint_stages([inputs], reads_model=uses_base)
    accepted = inputs.config.run.accept_changed
    for name, digest in present.digests.items():
        if saved.get(name, digest) == digest:
            continue
        if name.startswith("model") and uses_base and not {"model", "reference"} & set(accepted):
            raise UserError(
                f"Since the run there is a change in {DESCRIPTIONS[name]}, which its scores depend on. "
                "Give the run's own as model.path=…, or accept this one with run.accept_changed=[model]"
            )
        if name.startswith(("teacher", "cache")) and digest is not None and saved[name] is not None:
            log.warning("Since the run there is a change in %s, so its scores are not comparable", DESCRIPTIONS[name])


def _reference_weights(run: RunFolder, trained: TrainedModel, inputs: Inputs) -> Tensors:
    name = trained.reference_folder
    if name is None:
        return inputs.student.weights()
    export = reference_export(run.path / name)
    is_changed = trained.reference not in (None, weights_digest(stored_weights(export)))
    if is_changed and "reference" not in inputs.config.run.accept_changed:
        raise UserError(
            f"The reference model in {run.path / name} has changed since the run. "
            "Restore it, or accept it with run.accept_changed=[reference]"
        )
    return trained_weights(export, inputs)


@explain_failures()
def evaluate_run(run_dir: str | Path, overrides: Overrides = (), checkpoint: str | Path | None = None) -> Metrics:
    """Evaluates a run's model on its `data.val` and `data.test`, and returns the metrics. It writes nothing.

    Args:
        run_dir: The run's folder.
        overrides: Changes to the run's settings, as `load_config` takes them.
        checkpoint: `last`, `best`, a step or a path. By default the run's final model is evaluated.
    """
    log_to_console()
    run = RunFolder(Path(run_dir).expanduser())
    if not run.config.is_file():
        raise UserError(f"{run_dir} is not a run's folder: it has no config.yaml. Give a run.dir, or a config")
    run_config = load_saved_config(run.config)
    if checkpoint is None and not run.final.is_dir():
        raise UserError(f"{run.path} has no final model yet. Finish the run, or pass --checkpoint last")
    folder = run.final if checkpoint is None else _find_checkpoint(run, str(checkpoint))
    trained = open_trained_model(folder, run, run_config)
    config = _for_this_machine(with_paths_of_run(stage_configs(run_config)[trained.stage], run.path))
    base_path = config.model.path
    # What an earlier command accepted is in the record by now.
    config = replace(config, run=replace(config.run, dir=str(run.path), accept_changed=[]))
    config = as_saved_in(make_config(asdict(config), overrides), folder)

    may_use_reference = bool(config.loss.dpo_weight or config.loss.terms)
    teaches_itself = any(teacher.path == SELF for teacher in teachers_of(config).values())
    uses_base = may_use_reference or teaches_itself or (folder / ADAPTER_CONFIG).is_file()
    if not uses_base:
        if config.model.path != base_path:
            raise UserError(
                f"model.path has no effect here, since the model is {folder}. "
                f"To evaluate another with these settings, give {run.config} in place of the folder"
            )
        config = _with_model_from(config, folder)
    log.info("Evaluating %s, of step %d", folder, trained.step)
    if config.data.val_fraction and trained.tokenization < SPLIT_BY_PROMPT:
        log.warning("An earlier release held out other rows, so this model may have been trained on the present ones")
    with meet_ranks(config):
        inputs = read_inputs(config, SPLITS, "eval", has_trained_weights=True)
        _check_inputs(inputs, trained.digests, uses_base)
        weights = (
            trained_weights(find_folder(str(folder), None, "RUN_DIR"), inputs)
            if uses_base
            else inputs.student.weights()
        )
        saved = folder if is_checkpoint(folder) else run.checkpoint(trained.step)
        teacher_weights = evaluated_teacher_weights(inputs, weights, saved)
        reference = partial(_reference_weights, run, trained, inputs)
        return _evaluate(inputs, StartingWeights(weights, teacher_weights, reference), trained.step)
