"""Decides whether a command builds its models' optional vision encoders: only if its data has images.

So a run on text spends no memory on an encoder, and weight decay and `all-linear` do not reach it.
"""

from collections.abc import Mapping
from contextlib import suppress

from stillhouse.core.build.data_rules import RulesChoice
from stillhouse.core.build.kind import Command, decide_kind
from stillhouse.core.build.opening import Models, open_datasets, open_models
from stillhouse.core.build.teacher import with_cached_top_k
from stillhouse.core.config.loading import stage_configs
from stillhouse.core.config.schema import SPLITS
from stillhouse.core.config.validation import resolve
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import silenced


def _has_images(datasets: Mapping[str, Dataset]) -> bool:
    return any(dataset.has_images for dataset in datasets.values())


def _any_stage_has_images(choice: RulesChoice, command: Command, scan_limit: int | None) -> bool:
    for stage_config in stage_configs(choice.run_config):
        with suppress(UserError):  # it is reported when that stage is read, if this command has any use for it
            with silenced():
                config = with_cached_top_k(resolve(stage_config))
                kind = decide_kind(config, command)
                models = open_models(config, kind, choice.rules).on_day(choice.day)
            if _has_images(open_datasets(config, kind, list(SPLITS), models, scan_limit)):
                return True
    return False


def needs_vision(
    models: Models, datasets: Mapping[str, Dataset], command: Command, choice: RulesChoice, scan_limit: int | None
) -> bool:
    """Whether `models` leave out an encoder that `datasets` need, or those of another stage: all have one model."""
    natives = [models.student, *(teacher.native for teacher in models.teachers if teacher.native is not None)]
    if models.text_format.images is None or not any(model.spec.leaves_out_vision for model in natives):
        return False
    if _has_images(datasets):
        return True
    if command in ("eval", "generate") or len(choice.run_config.stages) < 2:
        return False
    if choice.has_images is None:
        choice.has_images = _any_stage_has_images(choice, command, scan_limit)
    return choice.has_images
