"""What the entries of `stages` may be called, and which keys they may change."""

import re
from dataclasses import asdict
from typing import Any

from stillhouse.core.config.schema import Config
from stillhouse.core.config.trees import flatten
from stillhouse.core.utils.errors import UserError

# The keys, and whole sections, that no stage can change.
RUN_WIDE_KEYS = (
    # Where the run goes, and how long it is.
    "run",
    "parallel",
    "stages",
    "train.steps",
    "train.epochs",
    "train.stage_mode",
    # Which model and adapter it trains.
    "model.path",
    "model.revision",
    "model.family",
    "model.init",
    "model.config",
    "model.quantize",
    "model.tokenizer",
    "model.add_tokens",
    "model.pad_token",
    "model.lora.rank",
    "model.lora.alpha",
    "model.lora.targets",
    "model.lora.path",
    # How its best checkpoint is chosen.
    "eval.best_metric",
    "eval.best_mode",
    "eval.export_best",
)
# These decide what state the optimizer has, so they are run-wide too when all stages share one optimizer.
OPTIMIZER_STATE_KEYS = ("model.freeze", "optim.name")


def check_stages(config: Config) -> None:
    if config.stages and (config.train.steps or config.train.epochs):
        raise UserError("With stages, each has its own steps. Set train.steps and train.epochs to null")
    run_wide = list(RUN_WIDE_KEYS)
    if config.train.stage_mode == "continuous":
        run_wide += OPTIMIZER_STATE_KEYS

    run_groups = [asdict(group) for group in config.optim.groups]
    folders = [stage.name.lower() for stage in config.stages]  # some file systems ignore case
    for stage in config.stages:
        if not re.fullmatch(r"\w[\w.-]*", stage.name) or folders.count(stage.name.lower()) > 1:
            raise UserError(f"stages: {stage.name!r} will name a folder, so it must be a plain word, used once")
        for key in flatten(stage.overrides):
            if any(key == fixed or key.startswith(f"{fixed}.") for fixed in run_wide):
                raise UserError(f"stage {stage.name}: {key} holds for the whole run. Set it outside the stages")
        groups = flatten(stage.overrides).get("optim.groups")
        if config.train.stage_mode == "continuous" and groups is not None and _named(groups) != _named(run_groups):
            raise UserError(
                f"stage {stage.name}: all stages share one optimizer, so optim.groups must name the same optimizers "
                "for the same patterns as outside the stages. Or set train.stage_mode=fresh"
            )


def _named(groups: list[dict[str, Any]]) -> list[tuple[Any, Any]]:
    return [(group.get("pattern"), group["name"]) for group in groups if group.get("name")]
