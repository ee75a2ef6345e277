"""Checks a configuration's values, and fills in the defaults that depend on other keys."""

import copy
import math
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from omegaconf import MISSING

from stillhouse.core.config.schema import AUTO, SPLITS, Config, RewardConfig, flatten
from stillhouse.core.config.sources import sources_of
from stillhouse.core.errors import UserError
from stillhouse.kernels.head.divergence import DIVERGENCES, TAILS

RECOMPUTE_PARTS = ("norm", "attn_up_proj", "attn", "attn_down_proj", "mlp", "mlp_act", "layer")
OTHER_RECOMPUTE_PARTS = ("dispatch", "visual")  # of experts, and of the vision encoder
ATTENTION_PATHS = ("auto", "flash-attn-4", "flash-attn-3", "flash-attn-2", "varlen", "sdpa", "flex", "maths")
DEFAULT_TOP_K = 64
TEACHER_LOSS_KEYS = ("loss.divergence", "loss.jsd_beta", "loss.temperature", "loss.tail")
# What a stage cannot change: the run's model, its place and its length.
RUN_WIDE_KEYS = (
    "run", "parallel", "stages", "model.path", "model.revision", "model.tokenizer", "model.lora.rank",
    "model.lora.alpha", "model.lora.targets", "model.lora.path", "train.steps", "train.epochs", "train.stage_mode",
    "eval.best_metric", "eval.best_mode", "eval.export_best", "model.init", "model.config", "model.add_tokens",
    "model.pad_token", "model.quantize",
)  # fmt: skip

CHOICES = {
    "run.device": ("auto", "cpu", "cuda"),
    "run.precision": ("auto", "bf16", "fp16", "fp32"),
    "run.export_dtype": ("auto", "bf16", "fp16", "fp32"),
    "run.log_to": ("tensorboard", "wandb"),
    "model.recompute": RECOMPUTE_PARTS + OTHER_RECOMPUTE_PARTS,
    "model.init": ("pretrained", "random"),
    "model.quantize": ("nf4",),
    "model.attention": ATTENTION_PATHS,
    "teacher.attention": ATTENTION_PATHS,
    "teacher.init": ("pretrained", "random"),
    "teacher.quantize": ("nf4",),
    "parallel.token_dispatch": ("alltoall", "allgather"),
    "loss.divergence": DIVERGENCES,
    "loss.tail": TAILS,
    "optim.name": ("adamw", "sgd", "none"),
    "optim.schedule": ("cosine", "linear", "constant", "wsd"),
    "train.stage_mode": ("fresh", "continuous"),
    "rollout.mode": ("none", "colocated", "async"),
    "eval.splits": SPLITS[1:],
    "eval.best_mode": ("auto", "min", "max"),
}

RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "positive": (
        lambda value: 0 < value < math.inf,
        "loss.temperature data.workers parallel.tp parallel.pp parallel.virtual_stages parallel.timeout_seconds "
        "optim.eps train.steps train.epochs train.batch_size train.keep_last "
        "teacher.parallel.tp model.lora.alpha loss.grpo.clip "
        "rollout.max_new_tokens rollout.samples_per_prompt rollout.expected_actors "
        "rollout.publish_every rollout.max_backlog rollout.timeout_seconds eval.max_samples eval.max_new_tokens "
        "parallel.ep teacher.parallel.ep run.peak_tflops run.profile_steps",
    ),
    "zero or more": (
        lambda value: 0 <= value < math.inf,
        "model.freeze.all_but_last_n_layers teacher.top_k loss.ce_weight loss.kd_weight parallel.first_stage_layers "
        "parallel.last_stage_layers optim.lr optim.weight_decay optim.max_grad_norm optim.warmup_steps "
        "optim.groups.lr optim.groups.weight_decay train.eval_every train.save_every model.lora.rank "
        "loss.policy_weight loss.gold_ce_weight loss.grpo.kl_weight rollout.temperature rollout.top_k rollout.actors "
        "rollout.max_staleness rollout.drain_threshold eval.temperature eval.show_samples optim.visual_lr "
        "loss.router_z_weight loss.router_balance_weight",
    ),
    "from 0 to 1": (
        lambda value: 0 <= value <= 1,
        "optim.warmup_ratio optim.warmup_start_ratio optim.min_lr_ratio optim.decay_ratio",
    ),
    "above 0 and at most 1": (lambda value: 0 < value <= 1, "rollout.top_p"),
    "at least 1": (lambda value: value >= 1, "loss.grpo.importance_cap"),
    "at least 2": (lambda value: value >= 2, "model.max_seq_len"),
    "from 0 to 4294967295": (lambda value: 0 <= value < 2**32, "run.seed"),
    "at least 0 and below 1": (
        lambda value: 0 <= value < 1,
        "optim.betas teacher.min_prob data.val_fraction model.lora.dropout model.dropout.embedding "
        "model.dropout.attention model.dropout.residual",
    ),
    "strictly between 0 and 1 (the limits are forward_kl and reverse_kl)": (lambda v: 0 < v < 1, "loss.jsd_beta"),
}


def _size(key: str, value: Any, kind: type[int] | type[float]) -> Any:
    """A positive number or `auto`, for which null also stands. From `${oc.env:...}` a number comes as text."""
    if value is None or value == AUTO:
        return AUTO
    try:
        number = kind(str(value))
    except ValueError:
        raise UserError(f"{key} must be auto or a {'whole ' if kind is int else ''}number, not {value!r}") from None
    if not 0 < number < math.inf:
        raise UserError(f"{key} must be positive, not {value}")
    return number


def settle_sizes(config: Config) -> None:
    """Checks and converts the keys that the schema cannot give one type."""
    train = config.train
    teacher = config.teacher.parallel
    rollout = config.rollout
    train.micro_batch_tokens = _size("train.micro_batch_tokens", train.micro_batch_tokens, int)
    teacher.micro_batch_tokens = _size("teacher.parallel.micro_batch_tokens", teacher.micro_batch_tokens, int)
    rollout.max_batch = _size("rollout.max_batch", rollout.max_batch, int)
    rollout.cache_gib = _size("rollout.cache_gib", rollout.cache_gib, float)


def changed_keys(config: Config) -> list[str]:
    defaults = flatten(asdict(Config()))
    return [key for key, value in flatten(asdict(config)).items() if value != defaults.get(key)]


def _check_values(config: Config) -> None:
    values = flatten(asdict(config))
    for name in ("lr", "weight_decay"):
        values[f"optim.groups.{name}"] = [getattr(group, name) for group in config.optim.groups]

    def given(key: str) -> list[Any]:
        return [item for item in (values[key] if isinstance(values[key], list) else [values[key]]) if item is not None]

    for key, choices in CHOICES.items():
        for value in given(key):
            if value not in choices:
                raise UserError(f"{key} cannot be {value!r}. Choose from: {', '.join(choices)}")
    for wording, (allowed, keys) in RANGES.items():
        for key in keys.split():
            for value in given(key):
                if not allowed(value):
                    raise UserError(f"{key} must be {wording}, not {value}")
    for key in ("run.dir", "model.path", "model.tokenizer", "teacher.path", "teacher.cache", "data.store_dir"):
        if values[key] == "":
            raise UserError(f"{key} is empty. Give it a path, or leave it out")


def _check_combinations(config: Config) -> None:
    loss, optim, train, data = config.loss, config.optim, config.train, config.data
    if config.teacher.path is None and config.teacher.cache is None:
        for key in changed_keys(config):
            if key.startswith(("teacher.", *TEACHER_LOSS_KEYS)) or (key == "loss.kd_weight" and loss.kd_weight):
                raise UserError(f"{key} needs a teacher. Set teacher.path, or remove {key}")
    if config.teacher.cache is not None and config.teacher.top_k == 0:
        raise UserError("teacher.top_k=0 needs a live teacher: a cache holds only the top k. Unset one of them")
    if config.parallel.pp == 1:
        for key in ("virtual_stages", "first_stage_layers", "last_stage_layers"):
            if f"parallel.{key}" in changed_keys(config):
                raise UserError(f"parallel.{key} needs a pipeline. Set parallel.pp to 2 or more, or remove the key")
    if train.steps is not None and train.epochs is not None:
        raise UserError("train.steps and train.epochs are both set. Set one of them to null")
    if optim.warmup_steps and optim.warmup_ratio is not None:
        raise UserError("Both warmups are set. Set optim.warmup_steps=0 or optim.warmup_ratio=null")
    if len(optim.betas) != 2:
        raise UserError(f"optim.betas must be two numbers, not {optim.betas}")
    if data.val_fraction and data.val is not None:
        raise UserError("data.val and data.val_fraction are both set. Set data.val=null or data.val_fraction=0")
    if config.model.config and config.model.init != "random":
        raise UserError("model.config changes the model's shape, so it needs model.init=random")
    if config.eval.export_best and config.eval.best_metric is None:
        raise UserError("eval.export_best needs eval.best_metric, such as val_loss")
    targets = config.model.lora.targets
    if not targets or not all(isinstance(name, str) for name in (targets if isinstance(targets, list) else [targets])):
        raise UserError("model.lora.targets must be all-linear or a list of names, such as [q_proj, v_proj]")
    for split in SPLITS:
        sources_of(data, split)


def rewards_of(config: Config) -> list[RewardConfig]:
    rewards = [RewardConfig(**(item if isinstance(item, dict) else {"name": item})) for item in config.rollout.rewards]
    for reward in rewards:
        if not isinstance(reward.name, str) or reward.name == MISSING:
            raise UserError("rollout.rewards: each needs a name, built in or as package.module:function")
        if type(reward.weight) not in (int, float) or not math.isfinite(reward.weight):
            raise UserError(f"rollout.rewards: the weight of {reward.name} must be a number, not {reward.weight!r}")
    return rewards


def generates(config: Config) -> bool:
    """Whether evaluation samples answers."""
    return bool(config.eval.metrics or config.rollout.rewards or config.eval.show_samples)


def _check_rollouts(config: Config) -> None:
    rollout, loss, rewards = config.rollout, config.loss, rewards_of(config)
    if loss.policy_weight and not rewards:
        raise UserError("loss.policy_weight needs rewards. Set rollout.rewards, or remove the weight")
    if rollout.mode == "none":
        for key, value in (("rollout.rewards", rewards), ("loss.gold_ce_weight", loss.gold_ce_weight)):
            if value:
                raise UserError(f"{key} needs rollouts. Set rollout.mode=colocated, or remove {key}")
        return
    if config.teacher.cache is not None:
        raise UserError("A cache cannot score new samples. Unset teacher.cache, or set rollout.mode=none")
    if config.train.batch_size % rollout.samples_per_prompt:
        raise UserError("train.batch_size counts completions, so rollout.samples_per_prompt must divide it")
    if not (rewards or config.teacher.path or loss.ce_weight or loss.gold_ce_weight):
        raise UserError("Nothing scores the rollouts. Set teacher.path or rollout.rewards")
    if rewards and loss.policy_weight != 0 and (rollout.samples_per_prompt < 2 or rollout.temperature == 0):
        raise UserError(
            "GRPO compares different answers to one prompt. "
            "Set rollout.samples_per_prompt to 2 or more, and rollout.temperature above 0"
        )
    devices = rollout.actor_devices
    if devices and (len(devices) != rollout.actors or not all(re.fullmatch(r"cpu|cuda:\d+", d) for d in devices)):
        raise UserError(f"rollout.actor_devices must name cpu or cuda:N for each of rollout.actors={rollout.actors}")


def check_stages(config: Config) -> None:
    if config.stages and (config.train.steps or config.train.epochs):
        raise UserError("With stages, each has its own steps. Set train.steps and train.epochs to null")
    fixed = RUN_WIDE_KEYS + (("model.freeze", "optim.name") if config.train.stage_mode == "continuous" else ())
    names = [stage.name.lower() for stage in config.stages]
    for stage in config.stages:
        if not re.fullmatch(r"\w[\w.-]*", stage.name) or names.count(stage.name.lower()) > 1:
            raise UserError(f"stages: {stage.name!r} will name a folder, so it must be a plain word, used once")
        for key in flatten(stage.overrides):
            if f"{key}.".startswith(tuple(f"{prefix}." for prefix in fixed)):
                raise UserError(f"stage {stage.name}: {key} holds for the whole run. Set it outside the stages")


def resolve(config: Config) -> Config:
    """A checked copy in which the loss weights and top-k are concrete."""
    config = copy.deepcopy(config)
    settle_sizes(config)
    _check_values(config)
    _check_combinations(config)
    _check_rollouts(config)
    loss, teacher = config.loss, config.teacher
    distilling = teacher.path is not None or teacher.cache is not None
    if loss.kd_weight is None:
        loss.kd_weight = float(distilling)
    if loss.policy_weight is None and config.rollout.rewards:
        loss.policy_weight = 1.0
    if loss.ce_weight is None:
        loss.ce_weight = float(not distilling and config.rollout.mode == "none")
    if not (loss.kd_weight or loss.ce_weight or loss.policy_weight or loss.gold_ce_weight):
        raise UserError("loss.kd_weight and loss.ce_weight are both 0, so nothing would be learned. Raise one")
    if distilling and teacher.top_k is None and teacher.cache is None:  # a cache knows its own
        teacher.top_k = DEFAULT_TOP_K if loss.divergence == "forward_kl" else 0
    if teacher.top_k == 1 and loss.tail == "renormalize" and not loss.ce_weight:
        raise UserError("teacher.top_k=1 with loss.tail=renormalize is a loss of 0. Raise top_k, or use tail=bucket")
    return config
