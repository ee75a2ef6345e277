"""Reads and checks all that a command is given, short of the weights' values. Needs no other rank."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from stillhouse.core.build import checks
from stillhouse.core.build.hidden_loss import HiddenLossPlan, plan_hidden_loss
from stillhouse.core.build.kind import Command, RunKind, decide_kind
from stillhouse.core.build.losses import Losses, plan_losses
from stillhouse.core.build.opening import Models, image_check, needs_vision, open_datasets, open_models
from stillhouse.core.build.student import warn_about_frozen_end_token, warn_about_unused_vision, with_stored_weights
from stillhouse.core.build.teacher import (
    TeacherInputs,
    TeachersData,
    check_teacher_fits_data,
    warn_about_sparsity,
    warn_about_stop_tokens,
    with_cached_top_k,
    with_view,
)
from stillhouse.core.build.teacher_views import ModelVocabulary
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.hf.tokenizer_files import TokenizerFiles
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.effects import unused_settings
from stillhouse.core.config.schema import Config, RolloutConfig, RunConfig
from stillhouse.core.config.teacher_rules import about_teacher, is_exact, without_alignment
from stillhouse.core.config.validation import check_losses_have_samples, resolve
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.evaluation.scoring import Scoring
from stillhouse.core.inference.rollout_engine import Sampling
from stillhouse.core.model.layout import split_layers
from stillhouse.core.monitoring.callbacks import Callback, load_callbacks
from stillhouse.core.optim.param_groups import OptimizerFunction, import_optimizers
from stillhouse.core.rewards.completions import CompletionGenerator
from stillhouse.core.teacher.cache.manifest import Manifest
from stillhouse.core.teacher.interface import check_routes
from stillhouse.core.utils.device import DTYPES, select_device, select_precision
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log, silenced
from stillhouse.kernels.decode.draw_torch import SamplingParams


@dataclass(frozen=True)
class Inputs:
    """All that a command was given, read and checked. `build/` and the commands hand each part what it needs."""

    config: Config  # resolved, down to the device and the precision
    kind: RunKind
    device: torch.device
    student: Pretrained
    tokenizer_files: TokenizerFiles | None  # those that the student's tokenizer came from
    teachers: list[TeacherInputs]
    chunk_layers: list[range]  # the student's, by pipeline chunk
    scored_rows: int  # the rows of the vocabulary that the student and its teachers all have
    text_format: TextFormat
    generator: CompletionGenerator
    scoring: Scoring
    losses: Losses
    callbacks: list[Callback]
    optimizers: dict[str, OptimizerFunction]  # the user's, by the config's names for them
    datasets: dict[str, Dataset]
    hidden_loss: HiddenLossPlan | None = None  # when training with `loss.hidden_weight`

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.config.run.precision]

    @property
    def generated_splits(self) -> list[str]:
        return [split for split in self.datasets if checks.generates_on(self.config, split)]

    @property
    def teacher(self) -> Pretrained | None:
        """The model of a run's only teacher, if Stillhouse's layers run that."""
        return self.teachers[0].native if len(self.teachers) == 1 else None

    @property
    def manifest(self) -> Manifest | None:
        """The cache's manifest, if the run's only teacher is cached."""
        return self.teachers[0].manifest if len(self.teachers) == 1 else None

    @property
    def teachers_data(self) -> TeachersData:
        return TeachersData(self.datasets, [teacher.name for teacher in self.teachers], self.kind.has_rollouts)

    def teacher_weights(self) -> dict[str, Tensors]:
        """Downloads and returns the weights of the teachers that this process runs, by the teachers' names."""
        running = (teacher for teacher in self.teachers if teacher.kind == "live")
        return {teacher.name: teacher.model.weights() for teacher in running if teacher.model is not None}


def _on_device(run: RunConfig, device: torch.device) -> RunConfig:
    precision = select_precision(run.precision, device)
    export_dtype = precision if run.export_dtype == "auto" else run.export_dtype
    return replace(run, device=device.type, precision=precision, export_dtype=export_dtype)


def _stop_token_id(token: Any, tokenizer: Any) -> int:
    """Reads an entry of `rollout.stop_tokens`: an id, a token as the vocabulary spells it, or a token's text."""
    if type(token) is int:
        return token
    ids: list[int] = []
    if tokenizer is not None:
        vocabulary = tokenizer.get_vocab()
        text = str(token)
        ids = [vocabulary[text]] if text in vocabulary else tokenizer.encode(text, add_special_tokens=False)
    if len(ids) != 1:
        raise UserError(f"rollout.stop_tokens: {token!r} is not one token. Give a token's id or its text")
    return ids[0]


def build_generator(config: Config, text_format: TextFormat, model_stop_ids: Collection[int]) -> CompletionGenerator:
    rollout = config.rollout
    stop_ids = {*model_stop_ids, text_format.eos_id, text_format.end_of_turn_id}
    stop_ids |= {_stop_token_id(token, text_format.tokenizer) for token in rollout.stop_tokens}
    sampling = Sampling(
        SamplingParams(temperature=rollout.temperature, top_p=rollout.top_p, top_k=rollout.top_k),
        stop_ids=frozenset(stop for stop in stop_ids if stop is not None),
        read_pixels=text_format.images.pixels if text_format.images else None,
    )
    return CompletionGenerator(text_format, sampling, rollout.max_new_tokens, config.model.max_seq_len)


def _check_has_data(config: Config, splits: list[str]) -> None:
    if splits and all(getattr(config.data, split) is None for split in splits) and not config.data.val_fraction:
        raise UserError(f"There is no data for this command. Set {' or '.join(f'data.{split}' for split in splits)}")


def _check_models(config: Config, kind: RunKind, device: torch.device, models: Models) -> None:
    student = models.student
    teachers = [teacher for teacher in models.teachers if teacher.kind == "live" and teacher.has_own_layers]
    checks.check_layouts(config, student.spec, teachers, kind.is_dry_run)
    if kind.is_dry_run and device.type == "cpu":  # the run itself may have a GPU, and other attention paths with it
        return
    precision = config.run.precision
    checks.check_attention(student.spec, device, precision, config.model.attention, "model.attention")
    for teacher in teachers:
        assert teacher.native is not None
        wanted = teacher.settings.attention
        with about_teacher(teacher.name):
            checks.check_attention(teacher.native.spec, device, precision, wanted, "teacher.attention")


def _with_views(teachers: list[TeacherInputs], student: ModelVocabulary) -> list[TeacherInputs]:
    viewed = []
    for teacher in teachers:
        with about_teacher(teacher.name):
            viewed.append(with_view(teacher, student))
    return viewed


def _fitted_to_data(inputs: Inputs) -> list[TeacherInputs]:
    if inputs.kind.command == "generate":  # it asks no teacher
        return inputs.teachers
    if inputs.config.teachers:
        for dataset in inputs.datasets.values():
            check_routes(dataset, inputs.config.teachers)
    fitted = []
    for teacher in inputs.teachers:
        with about_teacher(teacher.name):
            longest = check_teacher_fits_data(teacher, inputs.student, inputs.teachers_data)
        fitted.append(replace(teacher, longest=longest))
    return fitted


def _load_scoring(config: Config, kind: RunKind, splits: list[str]) -> Scoring:
    """Imports only the functions that this command may call."""
    has_held_out = [split for split in splits if getattr(config.data, split) or config.data.val_fraction]
    evaluates = any(checks.generates_on(config, split) for split in has_held_out)
    calls_rewards = kind.command != "cache" and (kind.command != "eval" or evaluates)
    if not calls_rewards:
        config = replace(config, rollout=replace(config.rollout, rewards=[]))
    if not calls_rewards or kind.command == "actor":
        config = replace(config, eval=replace(config.eval, metrics=[]))
    return Scoring.of(config)


def _check_data(inputs: Inputs) -> None:
    config = inputs.config
    longest = 0
    for split, dataset in inputs.datasets.items():
        longest = max(
            longest, checks.check_split(config, inputs.kind, split, dataset, inputs.generator, inputs.scoring)
        )
    checks.check_length(inputs.student, longest)
    if inputs.kind.command == "train" and "train" in inputs.datasets:
        val = inputs.datasets.get("val")
        compares = inputs.kind.runs_teacher and all(teacher.may_give_states for teacher in inputs.teachers)
        checks.check_best_metric(config, val, inputs.losses.evaluation, inputs.scoring, compares)


def _resolve_and_open(given: Config, command: Command, device: torch.device) -> tuple[Config, RunKind, Models]:
    config = resolve(given)
    config = with_cached_top_k(replace(config, run=_on_device(config.run, device)))
    kind = decide_kind(config, command)
    models = open_models(config, kind)

    # `teacher.align` rules out the exact loss as a default. Only the tokenizers tell whether it had to.
    unaligned = without_alignment(given, [teacher.name for teacher in models.teachers if not teacher.is_aligned])
    if is_exact(config) or not is_exact(resolve(unaligned)):
        return config, kind, models
    with silenced():
        return _resolve_and_open(unaligned, command, device)


def _with_hidden_loss(config: Config, kind: RunKind, models: Models) -> tuple[Pretrained, HiddenLossPlan | None]:
    if not config.loss.hidden_weight or not kind.trains:
        return models.student, None
    plan = plan_hidden_loss(config, models.student, models.teachers[0])
    return plan.student, plan


def read_inputs(
    config: Config,
    splits: list[str],
    command: Command = "train",
    scan_limit: int | None = None,
    run_has_images: Callable[[], bool] | None = None,
    has_trained_weights: bool = False,
) -> Inputs:
    """Opens the models, imports the user's functions, and tokenizes those of `splits` that the config provides.

    The stages of a run share one `run_has_images`.
    With `has_trained_weights`, the caller evaluates a run, and loads that run's weights itself.
    With `scan_limit`, a dry run tokenizes only so many rows of each source.
    """
    if command != "engine":
        check_losses_have_samples(config)
    if command != "generate":
        # A script samples when it chooses to, so its sampling keys always have an effect.
        for sentence in unused_settings(replace(config, rollout=RolloutConfig()) if command == "engine" else config):
            log.warning("%s", sentence)
    if command in ("eval", "generate") and not has_trained_weights:
        config = with_stored_weights(config)
    run_has_images = run_has_images or image_check(config, command, scan_limit)
    _check_has_data(resolve(config), splits)
    lacks_gpu = command == "inspect" and not torch.cuda.is_available()
    device = select_device("cpu" if lacks_gpu else config.run.device)
    config, kind, models = _resolve_and_open(config, command, device)
    student = models.student
    text_format = models.text_format
    checks.check_adapters(config, kind, student.spec)
    warn_about_sparsity(config, kind)
    _check_models(config, kind, device, models)
    student, hidden_loss = _with_hidden_loss(config, kind, models)
    parallel = config.parallel
    chunks = parallel.pp * parallel.virtual_stages
    chunk_layers = split_layers(student.spec, chunks, parallel.first_stage_layers, parallel.last_stage_layers)
    stop_ids = student.stop_ids
    for teacher in models.teachers:
        warn_about_stop_tokens(student, teacher.chat_format, text_format)
        stop_ids = stop_ids + teacher.chat_format.stop_ids

    # The user's functions are imported before the data is tokenized, which may take long.
    generator = build_generator(config, text_format, stop_ids)
    student_side = ModelVocabulary(text_format.tokenizer, sorted(generator.sampling.stop_ids), models.scored_rows)
    teachers = _with_views(models.teachers, student_side)
    scoring = _load_scoring(config, kind, splits)
    losses = plan_losses(config, kind, teachers, models.scored_rows, device)
    callbacks = load_callbacks(config.train.callbacks) if command == "train" else []
    optimizers = import_optimizers(config.optim) if kind.trains else {}
    scorers = [reward.function for reward in scoring.metrics]
    datasets = open_datasets(config, kind, splits, models, scan_limit, scorers)
    if needs_vision(models, datasets, run_has_images):
        with silenced():
            models = open_models(config, kind, for_images=True)
            _check_models(config, kind, device, models)
            student, hidden_loss = _with_hidden_loss(config, kind, models)
            teachers = _with_views(models.teachers, student_side)
    warn_about_unused_vision(config, student.spec)
    inputs = Inputs(
        config=config,
        kind=kind,
        device=device,
        student=student,
        tokenizer_files=models.tokenizer_files,
        teachers=teachers,
        chunk_layers=chunk_layers,
        scored_rows=models.scored_rows,
        text_format=text_format,
        generator=generator,
        scoring=scoring,
        losses=losses,
        callbacks=callbacks,
        optimizers=optimizers,
        datasets=datasets,
        hidden_loss=hidden_loss,
    )
    _check_data(inputs)
    inputs = replace(inputs, teachers=_fitted_to_data(inputs))
    if kind.trains:
        warn_about_frozen_end_token(student, text_format, kind.is_dry_run)
    return inputs
