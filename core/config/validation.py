"""Checks a configuration's values, and fills in the defaults that depend on other keys."""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from stillhouse.core.config.schema import SPLITS, Config, flatten
from stillhouse.core.config.sources import sources_of
from stillhouse.core.errors import UserError
from stillhouse.kernels.divergence import DIVERGENCES, TAILS

RECOMPUTE_PARTS = ("norm", "attn_up_proj", "attn", "attn_down_proj", "mlp", "mlp_act", "layer")
DEFAULT_TOP_K = 64

CHOICES = {
    "run.device": ("auto", "cpu", "cuda"),
    "run.precision": ("auto", "bf16", "fp16", "fp32"),
    "run.export_dtype": ("auto", "bf16", "fp16", "fp32"),
    "run.log_to": ("tensorboard", "wandb"),
    "model.recompute": RECOMPUTE_PARTS,
    "loss.divergence": DIVERGENCES,
    "loss.tail": TAILS,
    "optim.name": ("adamw", "sgd", "none"),
    "optim.schedule": ("cosine", "linear", "constant", "wsd"),
}

RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "positive": (
        lambda value: 0 < value < math.inf,
        "loss.temperature data.workers parallel.tp parallel.pp parallel.virtual_stages parallel.timeout_seconds "
        "optim.eps train.steps train.epochs train.batch_size train.micro_batch_tokens train.keep_last "
        "teacher.parallel.tp teacher.parallel.micro_batch_tokens",
    ),
    "zero or more": (
        lambda value: 0 <= value < math.inf,
        "model.freeze.all_but_last_n_layers teacher.top_k loss.ce_weight loss.kd_weight parallel.first_stage_layers "
        "parallel.last_stage_layers optim.lr optim.weight_decay optim.max_grad_norm optim.warmup_steps "
        "optim.groups.lr optim.groups.weight_decay train.eval_every train.save_every",
    ),
    "from 0 to 1": (
        lambda value: 0 <= value <= 1,
        "optim.warmup_ratio optim.warmup_start_ratio optim.min_lr_ratio optim.decay_ratio",
    ),
    "at least 2": (lambda value: value >= 2, "model.max_seq_len"),
    "from 0 to 4294967295": (lambda value: 0 <= value < 2**32, "run.seed"),
    "at least 0 and below 1": (lambda value: 0 <= value < 1, "optim.betas teacher.min_prob data.val_fraction"),
    "strictly between 0 and 1 (the limits are forward_kl and reverse_kl)": (lambda v: 0 < v < 1, "loss.jsd_beta"),
}


def _changed(config: Config) -> list[str]:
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
        for key in _changed(config):
            harmless = key == "loss.ce_weight" or (key == "loss.kd_weight" and not loss.kd_weight)
            if key.startswith(("teacher.", "loss.")) and not harmless:
                raise UserError(f"{key} needs a teacher. Set teacher.path, or remove {key}")
    if config.teacher.cache is not None and config.teacher.top_k == 0:
        raise UserError("teacher.top_k=0 needs a live teacher: a cache holds only the top k. Unset one of them")
    if config.parallel.pp == 1:
        for key in ("virtual_stages", "first_stage_layers", "last_stage_layers"):
            if f"parallel.{key}" in _changed(config):
                raise UserError(f"parallel.{key} needs a pipeline. Set parallel.pp to 2 or more, or remove the key")
    if train.steps is not None and train.epochs is not None:
        raise UserError("train.steps and train.epochs are both set. Set one of them to null")
    if optim.warmup_steps and optim.warmup_ratio is not None:
        raise UserError("Both warmups are set. Set optim.warmup_steps=0 or optim.warmup_ratio=null")
    if len(optim.betas) != 2:
        raise UserError(f"optim.betas must be two numbers, not {optim.betas}")
    if data.val_fraction and data.val is not None:
        raise UserError("data.val and data.val_fraction are both set. Set data.val=null or data.val_fraction=0")
    for split in SPLITS:
        sources_of(data, split)


def unused_settings(config: Config) -> list[str]:
    """A sentence for each key that was set but has no effect beside the others."""
    optim, has_val = config.optim, config.data.val is not None or config.data.val_fraction > 0
    needs = {
        "teacher.min_prob": (config.teacher.cache is not None, "teacher.cache"),
        "loss.jsd_beta": (config.loss.divergence == "jsd", "loss.divergence=jsd"),
        "optim.betas": (optim.name == "adamw", "optim.name=adamw"),
        "optim.eps": (optim.name == "adamw", "optim.name=adamw"),
        "optim.decay_ratio": (optim.schedule == "wsd", "optim.schedule=wsd"),
        "optim.min_lr_ratio": (optim.schedule != "constant", "a schedule that decays"),
        "optim.warmup_start_ratio": (bool(optim.warmup_steps or optim.warmup_ratio), "a warmup"),
        "train.eval_every": (has_val, "data.val"),
        "train.eval_first": (has_val, "data.val"),
    }
    for name in ("project", "entity", "name", "tags"):
        needs[f"run.tracker.{name}"] = ("wandb" in config.run.log_to, "wandb in run.log_to")
    changed = _changed(config)
    return [f"{key} has no effect without {what}" for key, (met, what) in needs.items() if key in changed and not met]


def resolve(config: Config) -> Config:
    """A checked copy in which the loss weights, top-k and micro-batch size are concrete."""
    _check_values(config)
    _check_combinations(config)
    config = copy.deepcopy(config)
    loss, teacher = config.loss, config.teacher
    distilling = teacher.path is not None or teacher.cache is not None
    if loss.kd_weight is None:
        loss.kd_weight = float(distilling)
    if loss.ce_weight is None:
        loss.ce_weight = float(not distilling)
    if loss.kd_weight == loss.ce_weight == 0:
        raise UserError("loss.kd_weight and loss.ce_weight are both 0, so nothing would be learned. Raise one")
    if distilling and teacher.top_k is None and teacher.cache is None:  # a cache knows its own
        teacher.top_k = DEFAULT_TOP_K if loss.divergence == "forward_kl" else 0
    if teacher.top_k == 1 and loss.tail == "renormalize" and not loss.ce_weight:
        raise UserError("teacher.top_k=1 with loss.tail=renormalize is a loss of 0. Raise top_k, or use tail=bucket")
    if config.train.micro_batch_tokens is None:
        config.train.micro_batch_tokens = config.model.max_seq_len
    return config
