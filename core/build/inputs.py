"""Reads and checks all that a command is given, short of the weights' values. Needs no other rank."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch

from stillhouse.core.build.adapter import with_end_token_row
from stillhouse.core.build.checks import check_length, check_models, warn_about_costs
from stillhouse.core.build.hidden_loss import HiddenLossPlan, plan_hidden_loss
from stillhouse.core.build.kind import Command, RunKind
from stillhouse.core.build.losses import Losses, plan_losses
from stillhouse.core.build.opening import Models, has_new_tokens, needs_vision, open_datasets, open_models
from stillhouse.core.build.student import warn_about_unused_vision, with_stored_weights
from stillhouse.core.build.teacher import (
    TeachersData,
    check_teacher_fits_data,
    warn_about_sparsity,
    warn_about_stop_tokens,
    with_view,
)
from stillhouse.core.build.teacher_views import ModelVocabulary
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.effects import unused_settings
from stillhouse.core.config.schema import Config, RolloutConfig
from stillhouse.core.config.teacher_rules import about_teacher
from stillhouse.core.config.validation import check_losses_have_samples, generates_on, resolve
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.data.tokens.tokenizer import token_id
from stillhouse.core.episodes.runner import EpisodeRunner
from stillhouse.core.episodes.toolbox import Toolbox
from stillhouse.core.evaluation.evaluator import held_out_metric_names, parts_by_suffix
from stillhouse.core.evaluation.scoring import Scoring
from stillhouse.core.inference.rollout_engine import Sampling
from stillhouse.core.model.layout import split_layers
from stillhouse.core.monitoring.callbacks import Callback, load_callbacks
from stillhouse.core.monitoring.metrics import EPISODE_METRICS
from stillhouse.core.optim.param_groups import OptimizerFunction, import_optimizers
from stillhouse.core.rewards.completions import CompletionGenerator
from stillhouse.core.teacher.interface import check_routes
from stillhouse.core.utils.device import DTYPES, select_device, select_precision
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log, silenced
from stillhouse.kernels.decode.draw_torch import SamplingParams


@dataclass(frozen=True)
class Inputs(Models):
    """All that a command was given, read and checked. Its config is resolved down to the device and the precision."""

    device: torch.device
    chunk_layers: list[range]  # the student's, by pipeline chunk
    generator: CompletionGenerator
    scoring: Scoring
    losses: Losses
    callbacks: list[Callback]
    optimizers: dict[str, OptimizerFunction]  # the user's, by the config's names for them
    hidden_loss: HiddenLossPlan | None  # when training with `loss.hidden_weight`
    datasets: dict[str, Dataset]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.config.run.precision]

    @property
    def generated_splits(self) -> list[str]:
        return [split for split in self.datasets if generates_on(self.config, split)]

    @property
    def teacher(self) -> Pretrained | None:
        """The model of a run's only teacher, if Stillhouse's layers run that."""
        return self.teachers[0].native if len(self.teachers) == 1 else None

    @property
    def teachers_data(self) -> TeachersData:
        return TeachersData(self.datasets, len(self.teachers), self.kind.has_rollouts)

    def sampled_length(self, split: str) -> int:
        """Returns the most tokens that one of a split's prompts may come to, with what is sampled after it."""
        generator = self.generator
        if split != "train" and self.config.eval.max_new_tokens:
            generator = replace(generator, max_new_tokens=self.config.eval.max_new_tokens)
        return generator.longest(int(self.datasets[split].prompt_lengths.max()))

    def teacher_weights(self) -> dict[str, Tensors]:
        """Downloads and returns each teacher's weights, by its name."""
        return {teacher.name: teacher.weights() for teacher in self.teachers}


def build_generator(
    config: Config, text_format: TextFormat, model_stop_ids: Collection[int], toolbox: Toolbox | None = None
) -> CompletionGenerator:
    rollout = config.rollout
    stop_ids = {*model_stop_ids, text_format.eos_id, text_format.end_of_turn_id}
    stop_ids |= {token_id(token, text_format.tokenizer, "rollout.stop_tokens") for token in rollout.stop_tokens}
    sampling = Sampling(
        SamplingParams(temperature=rollout.temperature, top_p=rollout.top_p, top_k=rollout.top_k),
        stop_ids=frozenset(stop for stop in stop_ids if stop is not None),
        read_pixels=text_format.images.pixels if text_format.images else None,
    )
    episodes = EpisodeRunner(toolbox) if toolbox else None
    return CompletionGenerator(text_format, sampling, rollout.max_new_tokens, config.model.max_seq_len, episodes)


def _load_scoring(config: Config, kind: RunKind, splits: list[str], toolbox: Toolbox | None) -> Scoring:
    """Imports only the functions that this command may call."""
    has_held_out = [split for split in splits if getattr(config.data, split) or config.data.val_fraction]
    evaluates = any(generates_on(config, split) for split in has_held_out)
    calls_rewards = kind.command != "cache" and (kind.command != "eval" or evaluates)
    if not calls_rewards:
        config = replace(config, rollout=replace(config.rollout, rewards=[]))
    if not calls_rewards or kind.command == "actor":
        config = replace(config, eval=replace(config.eval, metrics=[]))
    return Scoring.of(config, toolbox)


def _read_without_data(
    given: Config, splits: list[str], command: Command, for_images: bool = False, for_new_tokens: bool = False
) -> Inputs:
    """Opens and checks the models, and imports the user's functions."""
    lacks_gpu = command == "inspect" and not torch.cuda.is_available()
    device = select_device("cpu" if lacks_gpu else given.run.device)
    precision = select_precision(given.run.precision, device)
    export_dtype = precision if given.run.export_dtype == "auto" else given.run.export_dtype
    run = replace(given.run, device=device.type, precision=precision, export_dtype=export_dtype)

    models = open_models(replace(given, run=run), command, for_images, for_new_tokens)
    config = models.config
    kind = models.kind
    student = models.student
    warn_about_sparsity(config, kind)
    warn_about_costs(config, kind, student.spec, runs_on_cpu=device.type == "cpu" and given.run.device != "cuda")
    check_models(config, kind, device, student.spec, models.teachers)
    hidden_loss = None
    if config.loss.hidden_weight and kind.trains:
        hidden_loss = plan_hidden_loss(config, student, models.teachers[0])
        student = hidden_loss.student

    stop_ids = student.stop_ids
    for teacher in models.teachers:
        warn_about_stop_tokens(student, teacher, models.text_format)
        stop_ids = stop_ids + teacher.stop_ids
    generator = build_generator(config, models.text_format, stop_ids, models.toolbox)
    if generator.episodes and command != "engine":  # a script may still choose another template
        generator.episodes.reader(models.text_format)
    vocabulary = ModelVocabulary(models.text_format.tokenizer, sorted(generator.sampling.stop_ids), models.scored_rows)
    teachers = []
    for teacher in models.teachers:
        with about_teacher(teacher.name):
            teachers.append(with_view(teacher, vocabulary))
    models = replace(models, student=student, teachers=teachers)

    parallel = config.parallel
    chunks = parallel.pp * parallel.virtual_stages
    return Inputs(
        **vars(models),
        device=device,
        chunk_layers=split_layers(student.spec, chunks, parallel.first_stage_layers, parallel.last_stage_layers),
        generator=generator,
        scoring=_load_scoring(config, kind, splits, models.toolbox),
        losses=plan_losses(models, device),
        callbacks=load_callbacks(config.train.callbacks) if kind.command == "train" else [],
        optimizers=import_optimizers(config.optim) if kind.trains else {},
        hidden_loss=hidden_loss,
        datasets={},
    )


def _check_split(inputs: Inputs, split: str, dataset: Dataset) -> int:
    """Checks a split, and returns the length of its longest sample, with the answer that may be generated."""
    config = inputs.config
    longest = int(dataset.lengths.max())
    is_train = split == "train"
    if generates_on(config, split) or (is_train and inputs.kind.rows_are_prompts):
        max_length = config.model.max_seq_len
        longest = max(longest, inputs.sampled_length(split))
        if dataset.prompt_lengths[dataset.row_starts[:-1]].min() >= max_length:
            raise UserError(f"Every prompt of data.{split} fills model.max_seq_len. Raise it")
        with_metrics = not is_train or inputs.kind.command == "generate"
        inputs.scoring.check_fit(split, dataset, inputs.generator, with_metrics=with_metrics)
    elif not is_train and not dataset.target_counts.any():
        raise UserError(f"data.{split} has prompts but no answers, so nothing can be measured. Set eval.metrics")
    if is_train and config.loss.gold_ce_weight and not dataset.target_counts.any():
        raise UserError("loss.gold_ce_weight needs rows with an answer, and data.train has only prompts")
    return longest


def _check_best_metric(inputs: Inputs, wanted: str) -> None:
    """Refuses an `eval.best_metric` that evaluation will not report."""
    val = inputs.datasets.get("val")
    if val is None:
        raise UserError("eval.best_metric needs data.val or data.val_fraction")
    names = [*inputs.scoring.names, "truncated_share"] if "val" in inputs.generated_splits else []
    if "val" in inputs.generated_splits and inputs.toolbox:
        names += EPISODE_METRICS
    if val.target_counts.any():
        compares = inputs.kind.runs_teacher and all(teacher.may_give_states for teacher in inputs.teachers)
        names += held_out_metric_names(inputs.losses.evaluation, compares)
    known = [f"val_{name}{suffix}" for suffix in parts_by_suffix(val) for name in names]
    if wanted not in known:
        raise UserError(f"eval.best_metric cannot be {wanted!r}. Evaluation gives: {', '.join(known)}")


def _with_data(inputs: Inputs, datasets: dict[str, Dataset]) -> Inputs:
    """Returns `inputs` with its datasets, after it has checked them against the settings and the models."""
    inputs = replace(inputs, datasets=datasets)
    config = inputs.config
    lengths = [_check_split(inputs, split, dataset) for split, dataset in datasets.items()]
    check_length(inputs.student, max(lengths, default=0))
    if inputs.kind.command == "train" and "train" in datasets and config.eval.best_metric is not None:
        _check_best_metric(inputs, config.eval.best_metric)
    if inputs.kind.command == "generate":  # it asks no teacher
        return inputs

    if config.teachers:
        for dataset in datasets.values():
            check_routes(dataset, config.teachers)
    teachers = []
    for teacher in inputs.teachers:
        with about_teacher(teacher.name):
            longest = check_teacher_fits_data(teacher, inputs.student, inputs.teachers_data)
        teachers.append(replace(teacher, longest=longest))
    return replace(inputs, teachers=teachers)


def read_inputs(
    config: Config,
    splits: list[str],
    command: Command = "train",
    scan_limit: int | None = None,
    run_has_images: Callable[[], bool] = lambda: False,
    has_trained_weights: bool = False,
    text_format: TextFormat | None = None,
) -> Inputs:
    """Opens the models, imports the user's functions, and tokenizes those of `splits` that the config provides.

    The stages of a run share one `run_has_images`.
    With `has_trained_weights`, the caller evaluates a run, and loads that run's weights itself.
    `text_format` is the one in which a script has read its samples.
    With `scan_limit`, a dry run tokenizes only so many rows of each source.
    """
    if command != "engine":
        check_losses_have_samples(config)
    resolve(config)  # a script may have changed it since it was loaded
    if command != "generate":
        # A script samples when it chooses to, so its sampling keys always have an effect.
        for sentence in unused_settings(replace(config, rollout=RolloutConfig()) if command == "engine" else config):
            log.warning("%s", sentence)
    if splits and all(getattr(config.data, split) is None for split in splits) and not config.data.val_fraction:
        raise UserError(f"There is no data for this command. Set {' or '.join(f'data.{split}' for split in splits)}")
    if command in ("eval", "generate") and not has_trained_weights:
        config = with_stored_weights(config)

    # Tokenizing may take long, so all else is checked first.
    inputs = _read_without_data(config, splits, command)
    datasets = open_datasets(inputs, splits, scan_limit, [reward.function for reward in inputs.scoring.metrics])
    for_images = needs_vision(inputs, datasets, run_has_images)
    for_new_tokens = has_new_tokens(inputs, datasets)
    given = config
    if inputs.kind.trains or command == "actor":
        config = with_end_token_row(config, inputs.student, text_format or inputs.text_format, inputs.kind)
    if for_images or for_new_tokens or config is not given:
        with silenced():
            inputs = _read_without_data(config, splits, command, for_images, for_new_tokens)
    warn_about_unused_vision(inputs.config, inputs.student.spec)
    return _with_data(inputs, datasets)
