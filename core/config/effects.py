"""Finds keys that were set, but that the other settings leave without effect."""

from dataclasses import asdict

from stillhouse.core.config.schema import Config
from stillhouse.core.config.validation import changed_keys, generates

SAMPLER_KEYS = ("max_new_tokens", "top_p", "top_k", "stop_tokens", "max_batch", "cache_gib")
ASYNC_KEYS = (
    "actors", "actor_devices", "expected_actors", "publish_every", "max_staleness", "strict_versions", "max_backlog",
    "timeout_seconds",
)  # fmt: skip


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
    rollout, sampling = config.rollout, config.rollout.mode != "none"
    for name in SAMPLER_KEYS:
        needs[f"rollout.{name}"] = (sampling or generates(config), "rollout.mode or eval.metrics")
    for name in ("temperature", "samples_per_prompt"):
        needs[f"rollout.{name}"] = (sampling, "rollout.mode")
    for name in ASYNC_KEYS:
        needs[f"rollout.{name}"] = (rollout.mode == "async", "rollout.mode=async")
    needs["rollout.drain_threshold"] = (rollout.strict_versions, "rollout.strict_versions")
    for name in asdict(config.loss.grpo):
        needs[f"loss.grpo.{name}"] = (bool(rollout.rewards) and config.loss.policy_weight != 0, "a policy loss")
    for name in ("splits", "max_samples", "max_new_tokens", "temperature"):
        needs[f"eval.{name}"] = (generates(config), "eval.metrics")
    needs["eval.bertscore_model"] = ("bertscore" in config.eval.metrics, "bertscore in eval.metrics")
    needs["eval.best_mode"] = (config.eval.best_metric is not None, "eval.best_metric")
    needs["data.prompt_tokens"] = (sampling or generates(config), "rollout.mode or eval.metrics")
    needs["parallel.token_dispatch"] = (max(config.parallel.ep, config.teacher.parallel.ep or 1) > 1, "an ep above 1")
    changed = changed_keys(config)
    return [f"{key} has no effect without {what}" for key, (met, what) in needs.items() if key in changed and not met]
