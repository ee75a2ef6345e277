"""Keeps a run's adapter the same in all its stages, and at every resume, whatever the defaults are by then."""

from collections.abc import Sequence
from pathlib import Path

from stillhouse.core.build.adapter import reach_of, with_lora_keys
from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.checkpoint.hf.peft_format import ADAPTER_CONFIG, PeftConfig, is_adapter
from stillhouse.core.checkpoint.index import newest_in
from stillhouse.core.config.schema import Config
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json


def _has_adapter(config: Config) -> bool:
    model = config.model
    if model.lora.rank or model.lora.path:
        return True
    return model.init != "random" and is_adapter(find_folder(model.path, model.revision, "model.path"))


def as_saved_in(config: Config, folder: Path) -> Config:
    """Returns `config`, with the reach of the adapter in a checkpoint or an export for each key that is unset."""
    if not (folder / ADAPTER_CONFIG).is_file() or not _has_adapter(config):
        return config
    saved = reach_of(read_json(folder / ADAPTER_CONFIG))
    return with_lora_keys(config, **{key: saved[key] for key in saved if getattr(config.model.lora, key) is None})


def as_begun(config: Config) -> Config:
    """Returns `config`, with the reach of the adapter that its run has saved, or of the one that it branches from."""
    for folder in filter(None, (config.run.dir, f"{config.run.dir}/final", config.run.branch_from)):
        config = as_saved_in(config, newest_in(Path(folder).expanduser()))
    return config


def shared_by_stages(config: Config, adapters: Sequence[PeftConfig | None]) -> Config:
    """Returns `config` with one reach for all stages, if their own `adapters` differ, as with other end tokens."""
    reaches = [reach_of(adapter or {}) for adapter in adapters]
    if all(reach == reaches[0] for reach in reaches):
        return config
    tokens = sorted({token for reach in reaches for token in reach["tokens"]})
    return with_lora_keys(config, experts=all(reach["experts"] for reach in reaches), tokens=tokens)


def check_same_reach(adapter: PeftConfig | None, checkpoint: Path) -> None:
    """Refuses to resume with an adapter that reaches other experts or tokens than the checkpoint's."""
    if adapter is None or not (checkpoint / ADAPTER_CONFIG).is_file():
        return
    present = reach_of(adapter)
    for key, saved in reach_of(read_json(checkpoint / ADAPTER_CONFIG)).items():
        if present[key] != saved:
            raise UserError(
                f"{checkpoint} was trained with model.lora.{key}={saved}, and a run keeps the adapter that it began "
                "with. Unset that key, or choose another run.dir"
            )
