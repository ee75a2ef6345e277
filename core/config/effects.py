"""Finds keys that were set, but that the other settings leave without effect."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import NamedTuple

from stillhouse.core.config.data_sources import sources_of
from stillhouse.core.config.schema import SPLITS, Config, RowConfig, SourceConfig
from stillhouse.core.config.settings import as_list
from stillhouse.core.config.teacher_rules import is_exact, section_of, teachers_of
from stillhouse.core.config.trees import is_within
from stillhouse.core.config.validation import changed_keys, generates, resolve

# Keys of the `rollout` section: those that evaluation samples by too, those of episodes, and those of actors.
SAMPLER_KEYS = ("max_new_tokens", "top_p", "top_k", "stop_tokens", "max_batch", "cache_gib")
CALL_KEYS = ("tool_timeout_seconds", "max_result_chars", "max_concurrent_calls")
EPISODE_KEYS = ("tools", "environment", "max_turns", *CALL_KEYS)
ASYNC_KEYS = (
    "actors",
    "actor_devices",
    "expected_actors",
    "publish_every",
    "max_staleness",
    "strict_versions",
    "max_backlog",
    "timeout_seconds",
)
# The keys and sections that `generate` and `chat` have no use for, and the exceptions within them.
TRAINING_KEYS = (
    "optim", "loss", "train", "stages", "model.freeze", "model.recompute", "data.val", "data.test",
    "model.quantize_aware", "model.calibration_samples",
    "run.dir", "run.log_to", "run.tracker", "run.export_dtype", "run.profile_steps", "run.branch_from",
    "rollout.log_episodes",
)  # fmt: skip
NEEDS_EPISODES = "rollout.tools or rollout.environment"
SAMPLING_TOO = ("train.micro_batch_tokens", "train.compile")


class Requirement(NamedTuple):
    """What some keys of one section need in order to have an effect."""

    section: str
    names: Sequence[str]
    needs: str  # completes "KEY has no effect without …"
    met: bool


def unused_settings(config: Config) -> list[str]:
    """Returns a sentence for each key that was set but has no effect beside the others."""
    changed = changed_keys(config)
    config = resolve(config)
    sources = _sources(config)
    requirements = [
        *_teacher_requirements(config),
        *_loss_requirements(config),
        *_optimizer_requirements(config),
        *_run_requirements(config),
        *_layout_requirements(config),
        *_sampling_requirements(config),
        *_row_requirements(config, sources),
    ]
    needs: dict[str, str] = {}  # by key, the first thing that it lacks
    for requirement in requirements:
        for name in requirement.names:
            key = f"{requirement.section}.{name}"
            if not requirement.met and any(is_within(given, [key]) for given in changed):
                needs.setdefault(key, requirement.needs)
    defaults = SourceConfig()
    for source in sources:
        for name in source.own_keys:
            if name in source.unmet_needs and getattr(source.settings, name) != getattr(defaults, name):
                needs[f"data.{source.split}.{name} of {source.settings.path}"] = source.unmet_needs[name]
    return [f"{key} has no effect without {what}" for key, what in needs.items()]


def unused_when_sampling(config: Config) -> list[str]:
    """Returns a sentence for each training key that was given to a command that only samples."""
    changed = changed_keys(config)
    needs = {key: "training" for key in changed if is_within(key, TRAINING_KEYS) and key not in SAMPLING_TOO}
    if not config.rollout.has_episodes:
        needs |= {key: NEEDS_EPISODES for key in changed if key.removeprefix("rollout.") in EPISODE_KEYS}
    return [f"{key} has no effect without {what}" for key, what in needs.items()]


def _teacher_requirements(config: Config) -> list[Requirement]:
    # With a cache, `stillhouse cache` runs the teacher by these keys, if the config names one.
    running_keys = ["family", "init", "quantize", "attention", "parallel", "engine", "trust_remote_code"]
    requirements = []
    for name, teacher in teachers_of(config).items():
        section = section_of(name)
        requirements += [
            Requirement(section, ["min_prob"], needs=f"{section}.cache", met=teacher.cache is not None),
            Requirement(section, running_keys, needs=f"{section}.path", met=teacher.path is not None),
            Requirement(f"{section}.parallel", ["micro_batch_tokens"], needs="data.packing", met=config.data.packing),
        ]
    return requirements


def _loss_requirements(config: Config) -> list[Requirement]:
    loss = config.loss
    has_tail = not is_exact(config)
    return [
        Requirement("loss", ["tail"], needs="a teacher.top_k above 0: the exact loss has no tail", met=has_tail),
        Requirement("loss", ["jsd_beta"], needs="loss.divergence=jsd", met=loss.divergence == "jsd"),
        Requirement("loss.grpo", list(asdict(loss.grpo)), needs="a policy loss", met=bool(loss.policy_weight)),
        Requirement("loss.dpo", ["beta"], needs="loss.dpo_weight", met=loss.dpo_weight > 0),
    ]


def _optimizer_requirements(config: Config) -> list[Requirement]:
    optim = config.optim
    has_warmup = bool(optim.warmup_steps or optim.warmup_ratio)
    decays = optim.schedule != "constant" and not (optim.schedule == "wsd" and optim.decay_ratio == 0)
    update_keys = [name for name in asdict(optim) if name != "name"]
    names = {optim.name, *(group.name for group in optim.groups if group.name)}
    return [
        Requirement("optim", ["betas", "eps"], needs="optim.name=adamw or muon", met=bool(names & {"adamw", "muon"})),
        Requirement("optim", update_keys, needs="an optim.name other than none", met=names != {"none"}),
        Requirement("optim", ["decay_ratio"], needs="optim.schedule=wsd", met=optim.schedule == "wsd"),
        Requirement("optim", ["min_lr_ratio"], needs="a schedule that decays", met=decays),
        Requirement("optim", ["warmup_start_ratio"], needs="a warmup", met=has_warmup),
    ]


def _has_split(config: Config, split: str) -> bool:
    return getattr(config.data, split) is not None or (split == "val" and config.data.val_fraction > 0)


def _evaluation_samples(config: Config) -> bool:
    return generates(config) and any(_has_split(config, split) for split in config.eval.splits)


def _samples_at_all(config: Config) -> bool:
    return config.rollout.is_on_policy or _evaluation_samples(config)


def _run_requirements(config: Config) -> list[Requirement]:
    has_val = _has_split(config, "val")
    evaluates = has_val or _has_split(config, "test")
    has_wandb = "wandb" in config.run.log_to
    names_runs = has_wandb or "mlflow" in config.run.log_to
    freeze = config.model.freeze
    trains_vision = not (freeze.visual_encoder and freeze.visual_aligner)
    is_rounded = config.model.quantize_aware is not None
    return [
        Requirement("model", ["calibration_samples"], needs="model.quantize_aware", met=is_rounded),
        Requirement("train", ["eval_every", "eval_first"], needs="data.val", met=has_val),
        Requirement("train", ["stage_mode"], needs="stages", met=bool(config.stages)),
        Requirement("eval", ["best_mode"], needs="eval.best_metric", met=config.eval.best_metric is not None),
        Requirement("eval", ["metrics", "show_samples", "adapters"], needs="data.val or data.test", met=evaluates),
        Requirement("run.tracker", ["project", "name", "tags"], needs="wandb or mlflow in run.log_to", met=names_runs),
        Requirement("run.tracker", ["entity"], needs="wandb in run.log_to", met=has_wandb),
        Requirement("optim", ["visual_lr"], needs="a vision encoder or aligner that is not frozen", met=trains_vision),
    ]


def _layout_requirements(config: Config) -> list[Requirement]:
    parallel = config.parallel
    layouts = [teacher.parallel for teacher in teachers_of(config).values()]
    shares_out_experts = parallel.ep > 1 or any((layout.ep or 1) > 1 for layout in layouts)
    splits_tensors = parallel.tp > 1 or any((layout.tp or 1) > 1 for layout in layouts)
    packs = config.data.packing
    return [
        Requirement("parallel", ["token_dispatch"], needs="an ep above 1", met=shares_out_experts),
        Requirement("parallel", ["sequence_parallel"], needs="a tp above 1", met=splits_tensors),
        Requirement("parallel", ["distributed_dataloading"], needs="a pp above 1", met=parallel.pp > 1),
        # The sampler packs its prefills whatever `data.packing` says.
        Requirement("train", ["micro_batch_tokens"], needs="data.packing", met=packs or _samples_at_all(config)),
        Requirement("data", ["share_prefixes"], needs="data.packing", met=packs or _samples_at_all(config)),
    ]


def _sampling_requirements(config: Config) -> list[Requirement]:
    rollout = config.rollout
    evaluation = config.eval
    has_rollouts = rollout.is_on_policy
    evaluation_samples = _evaluation_samples(config)
    draws = (has_rollouts and rollout.temperature > 0) or (evaluation_samples and evaluation.temperature > 0)
    async_keys = [key for key in ASYNC_KEYS if key != "timeout_seconds" or rollout.url is None]
    samples_here = rollout.url is None or evaluation_samples
    limits_answers = has_rollouts or evaluation.max_new_tokens is None
    has_bertscore = "bertscore" in evaluation.metrics
    waits_for_more = rollout.expected_actors >= rollout.actors
    generation_keys = ["splits", "max_samples", "max_new_tokens", "temperature"]
    return [
        Requirement("rollout", SAMPLER_KEYS, needs="rollout.mode or eval.metrics", met=_samples_at_all(config)),
        Requirement("rollout", EPISODE_KEYS, needs="rollout.mode or eval.metrics", met=_samples_at_all(config)),
        Requirement("rollout", EPISODE_KEYS, needs=NEEDS_EPISODES, met=rollout.has_episodes),
        Requirement("rollout", ["log_episodes"], needs="rollout.mode", met=has_rollouts),
        Requirement("rollout", ["top_p", "top_k"], needs="a sampling temperature above 0", met=draws),
        Requirement(
            "rollout", ["max_new_tokens"], needs="rollout.mode, beside eval.max_new_tokens", met=limits_answers
        ),
        Requirement("rollout", ["temperature", "samples_per_prompt", "url"], needs="rollout.mode", met=has_rollouts),
        Requirement("rollout", ["max_batch", "cache_gib"], needs="eval.metrics, beside rollout.url", met=samples_here),
        Requirement("rollout", async_keys, needs="rollout.mode=async", met=rollout.has_actors),
        Requirement("rollout", ["expected_actors"], needs="a value above rollout.actors", met=waits_for_more),
        Requirement("rollout", ["drain_threshold"], needs="rollout.strict_versions", met=rollout.strict_versions),
        Requirement("eval", generation_keys, needs="eval.metrics", met=generates(config)),
        Requirement("eval", ["metrics", *generation_keys], needs="data for one of eval.splits", met=evaluation_samples),
        Requirement("eval", ["bertscore_model"], needs="bertscore in eval.metrics", met=has_bertscore),
    ]


def _unmet_needs(config: Config, split: str, source: SourceConfig) -> dict[str, str]:
    """Returns the names of the keys that do nothing for this source, each with what it would need."""
    is_task = source.path.startswith("task:")
    is_cut = source.cut != "none"
    needs = {}
    if not _samples_at_all(config):
        needs["prompt_tokens"] = "rollout.mode or eval.metrics"
    elif is_cut:
        needs["prompt_tokens"] = "cut=none"
    if not is_task and not is_cut:
        needs["seed"] = "a cut or a built-in task"
    if not source.shots:
        needs["shots_from"] = "shots"
    if is_task or source.format in ("parquet", "arrow", "hub") or source.path.endswith((".parquet", ".arrow")):
        needs["encoding"] = "a text file"
    if is_task:
        needs |= dict.fromkeys(["format", "subset", "split", "revision"], "a file or a hub dataset")
    if config.loss.dpo_weight and source.train_on == "last":
        needs["train_on"] = "SFT rows: a pair's only target is its last answer"
    if len(as_list(getattr(config.data, split))) == 1:
        needs["weight"] = "a second source"
    return needs


class _Source(NamedTuple):
    split: str
    own_keys: dict[str, object]  # those that it sets itself
    settings: SourceConfig
    unmet_needs: dict[str, str]


def _sources(config: Config) -> list[_Source]:
    sources = []
    for split in SPLITS:
        entries = as_list(getattr(config.data, split) or [])
        for entry, source in zip(entries, sources_of(config.data, split), strict=False):
            own_keys = entry if isinstance(entry, dict) else {}
            sources.append(_Source(split, own_keys, source, _unmet_needs(config, split, source)))
    return sources


def _row_requirements(config: Config, sources: list[_Source]) -> list[Requirement]:
    """Returns the requirements that a row setting under `data` must reach a source, and do something there."""
    if not sources:
        return []
    requirements = []
    for name in (row_field.name for row_field in fields(RowConfig)):
        inheriting = [source for source in sources if getattr(source.settings, name) == getattr(config.data, name)]
        if not inheriting:
            is_exported = name == "chat_template"  # whatever the sources use
            requirements.append(Requirement("data", [name], needs="a source that takes it over", met=is_exported))
        elif all(name in source.unmet_needs for source in inheriting):
            requirements.append(Requirement("data", [name], needs=inheriting[0].unmet_needs[name], met=False))
    return requirements
