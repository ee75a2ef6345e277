"""Checks a configuration, and fills in the defaults that depend on other keys.

A single key's range or choices are on its field in schema.py. The rules here involve several keys.
"""

import copy
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any, TypeVar

from omegaconf import MISSING

from stillhouse.core.config.data_sources import sources_of
from stillhouse.core.config.schema import (
    BUILT_IN_OPTIMIZERS,
    MAX_BLOCKS,
    SPLITS,
    Config,
    RewardConfig,
    RowConfig,
    TermConfig,
)
from stillhouse.core.config.server_rules import check_servers
from stillhouse.core.config.settings import all_keys, as_list, as_single_teachers_key, parse_sizes
from stillhouse.core.config.teacher_rules import check_hidden_loss, check_teachers, fill_in_top_k, teachers_of
from stillhouse.core.config.trees import flatten, is_within
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.user_code import is_object_name

NON_EMPTY_KEYS = (
    "run.dir",
    "model.path",
    "model.tokenizer",
    "teacher",
    "teachers",
    "data.store_dir",
    "rollout.environment",
)
TEACHER_KEYS = ("teacher", "loss.divergence", "loss.jsd_beta", "loss.temperature", "loss.tail")
PIPELINE_KEYS = ("parallel.virtual_stages", "parallel.first_stage_layers", "parallel.last_stage_layers")
BLOCK_COUNTS = ("depth", "num_hidden_layers", "n_layer", "experts", "num_experts", "num_local_experts")

WeightedEntry = TypeVar("WeightedEntry", RewardConfig, TermConfig)


def resolve(config: Config) -> Config:
    """Returns a checked copy of `config` with concrete loss weights and top-k. Nothing may change it later."""
    config = copy.deepcopy(config)
    parse_sizes(config)
    _check_each_key(config)
    _check_prerequisites(config)
    check_teachers(config)
    check_servers(config)
    _check_training(config)
    _check_data(config)
    _check_model(config)
    _check_rollouts(config)

    _fill_in_loss_weights(config)
    fill_in_top_k(config)
    check_hidden_loss(config)
    _check_something_is_learned(config)
    return config


def changed_keys(config: Config) -> list[str]:
    """Returns the dotted keys whose values are not their defaults."""
    defaults = flatten(asdict(Config()))
    values = flatten(asdict(config))
    return [key for key, value in values.items() if value != defaults.get(as_single_teachers_key(key))]


def generates(config: Config) -> bool:
    """Returns whether evaluation samples answers."""
    rollout = config.rollout
    return bool(config.eval.metrics or rollout.rewards or rollout.environment or config.eval.show_samples)


def generates_on(config: Config, split: str) -> bool:
    return generates(config) and split in config.eval.splits


def rewards_of(config: Config) -> list[RewardConfig]:
    """Returns the entries of `rollout.rewards`, each with its name and weight."""
    name_forms = "built in or as package.module:function"
    return _weighted_entries(config.rollout.rewards, RewardConfig, "rollout.rewards", name_forms)


def terms_of(config: Config) -> list[TermConfig]:
    """Returns the entries of `loss.terms`, each with its name and weight."""
    name_forms = "as file.py:function or package.module:function"
    return _weighted_entries(config.loss.terms, TermConfig, "loss.terms", name_forms)


def _weighted_entries(
    given: Sequence[Any], entry_type: type[WeightedEntry], key: str, name_forms: str
) -> list[WeightedEntry]:
    """Reads a list whose items are each a name or `{name, weight}`."""
    entries = []
    for item in given:
        entry = entry_type(**item) if isinstance(item, dict) else entry_type(name=item)
        if not isinstance(entry.name, str) or entry.name == MISSING:
            raise UserError(f"{key}: each needs a name, {name_forms}")
        # Not `isinstance`, to which a bool is an int.
        if type(entry.weight) not in (int, float) or not math.isfinite(entry.weight):
            raise UserError(f"{key}: the weight of {entry.name} must be a number, not {entry.weight!r}")
        entries.append(entry)
    return entries


def _has_weighted_term(config: Config) -> bool:
    return any(term.weight for term in terms_of(config))


def _check_each_key(config: Config) -> None:
    """Holds each key to the range or the choices on its field."""
    # A source may replace these, so `sources_of` checks them as each source has them.
    row_keys = {f"data.{row_field.name}" for row_field in fields(RowConfig)}
    for key in all_keys(config):
        if key.dotted not in row_keys:
            key.setting.check(key.dotted, key.value)
        if key.value == "" and is_within(key.dotted, NON_EMPTY_KEYS):
            raise UserError(f"{key.dotted} is empty. Give it a value, or leave it out")


def _check_prerequisites(config: Config) -> None:
    """Refuses the keys of a teacher or a pipeline that the run does not have."""
    for key in changed_keys(config):
        asks_for_distillation = key == "loss.kd_weight" and config.loss.kd_weight
        if not teachers_of(config) and (is_within(key, TEACHER_KEYS) or asks_for_distillation):
            raise UserError(f"{key} needs a teacher. Set teacher.path, or remove {key}")
        if config.parallel.pp == 1 and key in PIPELINE_KEYS:
            raise UserError(f"{key} needs a pipeline. Set parallel.pp to 2 or more, or remove the key")


def _check_training(config: Config) -> None:
    train = config.train
    optim = config.optim
    if train.steps is not None and train.epochs is not None:
        raise UserError("train.steps and train.epochs are both set. Set one of them to null")
    if not all(train.callbacks):
        raise UserError("train.callbacks: each needs a name, as file.py:function or package.module:function")
    if optim.warmup_steps and optim.warmup_ratio is not None:
        raise UserError("Both warmups are set. Set optim.warmup_steps=0 or optim.warmup_ratio=null")
    for key, name in [("optim.name", optim.name), *(("optim.groups.name", group.name) for group in optim.groups)]:
        if name is not None and name not in BUILT_IN_OPTIMIZERS and ":" not in name:
            raise UserError(
                f"{key} cannot be {name!r}. Choose from: {', '.join(BUILT_IN_OPTIMIZERS)}, "
                "or name a function that returns an optimizer, as file.py:function"
            )
    if len(optim.betas) != 2:
        raise UserError(f"optim.betas must be two numbers, not {optim.betas}")
    if config.eval.export_best and config.eval.best_metric is None:
        raise UserError("eval.export_best needs eval.best_metric, such as val_loss")


def _check_data(config: Config) -> None:
    data = config.data
    if data.val_fraction and data.val is not None:
        raise UserError("data.val and data.val_fraction are both set. Set data.val=null or data.val_fraction=0")
    for split in SPLITS:
        sources_of(data, split)  # refuses a bad source


def _check_model(config: Config) -> None:
    model = config.model
    if model.config and model.init != "random":
        raise UserError("model.config changes the model's shape, so it needs model.init=random")
    if model.quantize and model.quantize_aware:
        raise UserError("model.quantize freezes the projections, and model.quantize_aware trains them. Remove one")
    for name in BLOCK_COUNTS:
        count = model.config.get(name)
        if isinstance(count, int) and count > MAX_BLOCKS:
            raise UserError(f"model.config.{name} must be at most {MAX_BLOCKS:,}, not {count}")
    targets = model.lora.targets
    if not targets or not all(isinstance(target, str) for target in as_list(targets)):
        raise UserError("model.lora.targets must be all-linear or a list of names, such as [q_proj, v_proj]")


def check_losses_have_samples(config: Config) -> None:
    """Refuses a loss for which a command would make no samples. The caller of an `Engine` brings their own."""
    has_environment = config.rollout.is_on_policy and config.rollout.environment
    if config.loss.policy_weight and not (config.rollout.rewards or has_environment):
        raise UserError("loss.policy_weight needs rewards. Set rollout.rewards, or remove the weight")
    if config.loss.gold_ce_weight and not config.rollout.is_on_policy:
        raise UserError("loss.gold_ce_weight needs rollouts. Set rollout.mode=colocated, or remove loss.gold_ce_weight")


def _learns_without_rewards(config: Config) -> bool:
    loss = config.loss
    return bool(teachers_of(config) or loss.ce_weight or loss.gold_ce_weight or _has_weighted_term(config))


def _defaults_to_grpo(config: Config) -> bool:
    """Returns whether there are rewards to learn from. Beside a teacher, an environment's needs a group to compare."""
    rollout = config.rollout
    if rollout.environment and rollout.is_on_policy and not rollout.rewards:
        return rollout.samples_per_prompt > 1 or not _learns_without_rewards(config)
    return bool(rollout.rewards)


def without_environment_reward(config: Config) -> Config:
    """Returns the config of a run whose environment has turned out to have no `get_reward`."""
    if config.rollout.rewards or not (config.rollout.is_on_policy and resolve(config).loss.policy_weight):
        return config
    if config.loss.policy_weight or not _learns_without_rewards(config):
        raise UserError(
            f"Nothing rewards the episodes: {config.rollout.environment} has no method get_reward. "
            "Add that, or set rollout.rewards"
        )
    return replace(config, loss=replace(config.loss, policy_weight=0.0))


def _check_rollouts(config: Config) -> None:
    rollout = config.rollout
    loss = config.loss
    rewards = rewards_of(config)
    if not rollout.is_on_policy:
        if loss.dpo_weight and (loss.policy_weight or loss.gold_ce_weight):
            raise UserError("DPO learns from pairs, so it cannot go with loss.policy_weight or loss.gold_ce_weight")
        if rewards:
            raise UserError("rollout.rewards needs rollouts. Set rollout.mode=colocated, or remove rollout.rewards")
        return

    functions = {"rewards": [reward.name for reward in rewards], "tools": rollout.tools}
    for key, names in (functions | {"environment": [rollout.environment or ""]}).items():
        if rollout.has_actors and (name := next(filter(is_object_name, names), None)):
            raise UserError(
                f"rollout.{key}: the actors are other processes, and cannot import {name}. Define it at the "
                "top level of a module that the script imports, or name it as file.py:function"
            )
    if loss.dpo_weight:
        raise UserError("DPO learns from the data's own pairs of answers. Set rollout.mode=none, or loss.dpo_weight=0")
    if config.train.batch_size % rollout.samples_per_prompt:
        raise UserError("train.batch_size counts completions, so rollout.samples_per_prompt must divide it")
    if not (rewards or rollout.environment or _learns_without_rewards(config)):
        raise UserError("Nothing scores the rollouts. Set teacher.path or rollout.rewards")

    uses_grpo = _defaults_to_grpo(config) if loss.policy_weight is None else bool(loss.policy_weight)
    uses_grpo &= bool(rewards or rollout.environment)
    answers_can_differ = rollout.samples_per_prompt >= 2 and rollout.temperature > 0
    if uses_grpo and not answers_can_differ:
        raise UserError(
            "GRPO compares different answers to one prompt. "
            "Set rollout.samples_per_prompt to 2 or more, and rollout.temperature above 0"
        )
    are_devices = all(re.fullmatch(r"cpu|cuda:\d+", device) for device in rollout.actor_devices)
    if rollout.actor_devices and (len(rollout.actor_devices) != rollout.actors or not are_devices):
        raise UserError(f"rollout.actor_devices must name cpu or cuda:N for each of rollout.actors={rollout.actors}")


def _fill_in_loss_weights(config: Config) -> None:
    loss = config.loss
    if loss.kd_weight is None:
        loss.kd_weight = 1.0 if teachers_of(config) else 0.0
    if loss.policy_weight is None and _defaults_to_grpo(config):
        loss.policy_weight = 1.0
    if loss.ce_weight is None:
        has_other_weight = loss.dpo_weight or loss.policy_weight or loss.gold_ce_weight
        has_other_objective = has_other_weight or teachers_of(config) or config.rollout.is_on_policy
        loss.ce_weight = 0.0 if has_other_objective else 1.0


def _check_something_is_learned(config: Config) -> None:
    loss = config.loss
    learns_from_data = _has_weighted_term(config) or loss.ce_weight or loss.dpo_weight
    if not (learns_from_data or loss.kd_weight or loss.hidden_weight or loss.policy_weight or loss.gold_ce_weight):
        raise UserError("loss.kd_weight and loss.ce_weight are both 0, so nothing would be learned. Raise one")
    # Rescaled over a single token, both sides give it probability 1.
    has_single_token = any(teacher.top_k == 1 for teacher in teachers_of(config).values())
    if has_single_token and loss.tail == "renormalize" and not learns_from_data:
        raise UserError("teacher.top_k=1 with loss.tail=renormalize is a loss of 0. Raise top_k, or use tail=bucket")
