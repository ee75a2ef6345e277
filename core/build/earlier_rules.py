"""What going on under data rules of version 1 takes: the day that was in the samples, and a word to the user."""

import datetime
import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stillhouse.core.build.data_rules import Stored
from stillhouse.core.build.kind import RunKind, decide_kind
from stillhouse.core.build.opening import Models, open_datasets, open_models
from stillhouse.core.build.teacher import with_cached_top_k
from stillhouse.core.config.loading import stage_configs
from stillhouse.core.config.schema import Config
from stillhouse.core.config.validation import resolve
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rules import CURRENT_RULES, DataRules
from stillhouse.core.teacher.cache.manifest import read_manifest
from stillhouse.core.teacher.cache.shards import ShardSet, shard_paths
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import silenced

SMALL_DATA_TOKENS = 10**6  # data up to this size is tokenized again to answer a question about it
DAYS_BEFORE = 7  # a run may have reused a token store that was built so many days before it began


def _is_small(datasets: Iterable[Dataset]) -> bool:
    stores = [part.store for dataset in datasets for part in dataset.parts]
    is_whole = not any(store.scan for store in stores)
    return is_whole and sum(store.samples["length"].sum() for store in stores) <= SMALL_DATA_TOKENS


def _contents(datasets: dict[str, Dataset], kind: RunKind) -> dict[str, Any]:
    """Equal for datasets with the same samples in the same order."""
    contents = {}
    for split, dataset in datasets.items():
        prompts = None
        if kind.has_rollouts:
            prompts = [list(dataset.prompt(index).ids) for index in range(len(dataset))]
        contents[split] = (dataset.keys.tobytes(), prompts)
    return contents


def differs_under_current_rules(config: Config, kind: RunKind, datasets: dict[str, Dataset]) -> bool | None:
    """None if there is too much data to find out."""
    if not _is_small(datasets.values()):
        return None
    with silenced():
        try:
            current = open_datasets(config, kind, list(datasets), open_models(config, kind, CURRENT_RULES))
        except UserError:
            return True
    return _contents(current, kind) != _contents(datasets, kind)


class _Stage(NamedTuple):
    config: Config
    kind: RunKind
    models: Models

    def train_data(self, day: datetime.date | None) -> Dataset:
        return open_datasets(self.config, self.kind, ["train"], self.models.on_day(day))["train"]


def _open_stages(run_config: Config) -> list[_Stage]:
    stages = []
    for stage_config in stage_configs(run_config):
        config = with_cached_top_k(resolve(stage_config))
        kind = decide_kind(config, "train")
        if config.data.train is not None:
            stages.append(_Stage(config, kind, open_models(config, kind, DataRules.V1)))
    return stages


def _was_made_from(stored: Stored, stages: list[_Stage], datasets: list[Dataset]) -> bool:
    """Whether a run has the fingerprint of `datasets`, or a cache has any of their samples."""
    if stored.data_fingerprint is None:
        manifest = read_manifest(stored.folder)
        assert manifest is not None
        shards = ShardSet(shard_paths(stored.folder), manifest.identity)
        return any(shards.holds(dataset.keys).any() for dataset in datasets)
    parts = [dataset.fingerprint(stage.kind.has_rollouts) for stage, dataset in zip(stages, datasets, strict=True)]
    whole = parts[0] if len(parts) == 1 else hashlib.sha256(" ".join(parts).encode()).hexdigest()
    return whole == stored.data_fingerprint


def _days_of_files(folder: Path) -> list[datetime.date]:
    """The earliest first. A folder's lock file is never written, so it dates from the first start."""
    paths = [folder, *folder.iterdir()]
    return sorted({datetime.date.fromtimestamp(path.lstat().st_mtime) for path in paths})


def day_of_samples(stored: Stored, run_config: Config) -> datetime.date | None:
    """The day that a chat template printed into the samples of a run or a cache, which recorded none.

    Likely days are tried until the samples fit. None if they fit as they are: from the token store, or as of today.
    """
    file_days = _days_of_files(stored.folder)
    earlier_days = [file_days[0] - datetime.timedelta(days=count) for count in range(1, DAYS_BEFORE + 1)]
    with silenced(), suppress(UserError):  # such as training data that an evaluation no longer has
        stages = _open_stages(run_config)
        for day in [None, *file_days, *earlier_days]:
            datasets = [stage.train_data(day) for stage in stages]
            if _was_made_from(stored, stages, datasets):
                return day
            if day == earlier_days[0] and not _is_small(datasets):
                break
    return file_days[0]
