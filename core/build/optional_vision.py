"""Decides whether a command builds its models' optional vision encoders: only if its data has images.

So a run on text spends no memory on an encoder, and weight decay and `all-linear` do not reach it.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial

from stillhouse.core.build.kind import Command, decide_kind
from stillhouse.core.build.opening import Models, open_datasets, open_models
from stillhouse.core.build.teacher import with_cached_top_k
from stillhouse.core.config.loading import stage_configs
from stillhouse.core.config.schema import SPLITS, Config
from stillhouse.core.config.validation import resolve
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import silenced


def _has_images(datasets: Mapping[str, Dataset]) -> bool:
    return any(dataset.has_images for dataset in datasets.values())


def _any_stage_has_images(run_config: Config, command: Command, scan_limit: int | None) -> bool:
    if command in ("eval", "generate") or len(run_config.stages) < 2:
        return False
    for stage_config in stage_configs(run_config):
        with suppress(UserError):  # it is reported when that stage is read, if this command has any use for it
            with silenced():
                config = with_cached_top_k(resolve(stage_config))
                kind = decide_kind(config, command)
                models = open_models(config, kind)
            if _has_images(open_datasets(config, kind, list(SPLITS), models, scan_limit)):
                return True
    return False


def image_check(run_config: Config, command: Command, scan_limit: int | None = None) -> Callable[[], bool]:
    """Returns a function that says whether any of a run's stages has images. Only its first call reads the data."""
    return cache(partial(_any_stage_has_images, run_config, command, scan_limit))


def needs_vision(models: Models, datasets: Mapping[str, Dataset], run_has_images: Callable[[], bool]) -> bool:
    """Whether `models` leave out an encoder that `datasets` need, or those of another stage: all have one model."""
    natives = [models.student, *(teacher.native for teacher in models.teachers if teacher.native is not None)]
    if models.text_format.images is None or not any(model.spec.leaves_out_vision for model in natives):
        return False
    return _has_images(datasets) or run_has_images()
