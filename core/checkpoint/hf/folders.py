"""Finds a model's files, by hub id or folder."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stillhouse.core.checkpoint.index import CARRIED, is_checkpoint, open_checkpoint
from stillhouse.core.checkpoint.tensors import Tensors, list_tensors
from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.core.utils.files import read_json
from stillhouse.core.utils.names import is_hub_id

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]  # the configs and the tokenizer
# Of a subfolder's files only chat templates count, such as one for chats with tools.
NESTED_FILES = [f"*/{pattern}" for pattern in SMALL_FILES if pattern != "*.jinja"]
# Without one of these, a model would load with other settings or ids than it has online.
NEEDED_FILES = ["config.json", "adapter_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
# In order of preference. A `.json` file is the index of a model that is split over several files.
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]


@contextmanager
def downloading(name: str, key: str) -> Iterator[None]:
    """Turns a failed download into a message."""
    try:
        yield
    except Exception as error:  # the hub client's errors, and those of whichever HTTP library it uses
        raise UserError(
            f"{key}: {name} is not a folder, and the Hugging Face Hub did not serve it ({first_line(error)}). "
            "Check the name, the revision and the network; a gated model needs `hf auth login`"
        ) from error


@contextmanager
def _without_bars() -> Iterator[None]:
    """Hides the hub client's progress bars, which it shows even for files that it has."""
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    were_shown = not are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
    if were_shown:
        disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            enable_progress_bars()


def _download_small_files(name: str, revision: str | None) -> Path:
    """Returns their folder. Without a network the cache serves, if it has the files that matter.

    transformers fetches only what it reads, so a model that it cached lacks files such as LICENSE.txt.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    download = partial(snapshot_download, name, revision=revision)
    try:
        with _without_bars():
            return Path(download(allow_patterns=SMALL_FILES, ignore_patterns=NESTED_FILES))
    except LocalEntryNotFoundError as error:
        try:
            return Path(download(allow_patterns=NEEDED_FILES, local_files_only=True))
        except LocalEntryNotFoundError:
            raise error from None  # it says why the hub was out of reach


@dataclass(frozen=True)
class Folder:
    """A model's files: a local folder, or a hub repository of which only the small files may be here yet."""

    name: str  # the path or hub id, as the user gave it
    revision: str | None
    key: str  # the config key that named it, for messages
    path: Path  # where the files are on this machine

    @property
    def is_local(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    @property
    def has_weights_here(self) -> bool:
        """Whether `tensors` would find weights with no download."""
        if is_checkpoint(self.path):
            return True
        for path in (self.path / name for name in WEIGHT_FILES):
            if path.is_file():
                shards = read_json(path).get("weight_map", {}).values() if path.suffix == ".json" else []
                return self.is_local or all((self.path / shard).is_file() for shard in shards)
        return False

    def download(self, pattern: str) -> None:
        """Downloads the hub repository's files that match `pattern` into `path`. A local folder needs nothing.

        Without a network, those that are not in the cache stay missing. Whoever needs one says so.
        """
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import LocalEntryNotFoundError

        if self.is_local:
            return
        commit = self.path.name  # a snapshot's folder is named after its commit
        is_weights = pattern.endswith((".safetensors", ".bin"))
        bars = nullcontext() if is_weights else _without_bars()
        with downloading(self.name, self.key), suppress(LocalEntryNotFoundError), bars:
            snapshot_download(self.name, revision=commit, allow_patterns=[pattern])

    def tensors(self, files: Sequence[str] = WEIGHT_FILES) -> Tensors:
        """Returns every stored weight, under its stored name. They come from the first of `files` that is there."""
        if is_checkpoint(self.path):
            checkpoint = open_checkpoint(self.path)
            checkpoint.verify(sorted(name for name in checkpoint.model_files if name.endswith(".safetensors")))
            return {name.removeprefix(CARRIED): tensor for name, tensor in checkpoint.weights.items()}
        # What is already here comes first, so that a cached model needs no network.
        present = [name for name in files if (self.path / name).is_file()]
        path = next(filter(None, map(self._fetch, present or files)), None)
        if path is None:
            where = "" if self.is_local else ", or they are not cached and the Hugging Face Hub is out of reach"
            raise UserError(f"{self.key}: {self.name} has no weights{where}. Expected one of {', '.join(files)}")
        if path.suffix == ".json":
            return self._indexed_tensors(path)
        return list_tensors(path)

    def _fetch(self, file_name: str) -> Path | None:
        """Returns a file's path, after downloading it if need be. None if the model has no such file."""
        path = self.path / file_name
        if not path.is_file():
            self.download(file_name)
        return path if path.is_file() else None

    def _indexed_tensors(self, index_path: Path) -> Tensors:
        weight_map = read_json(index_path).get("weight_map", {})  # each tensor's file
        tensors: Tensors = {}
        for file_name in sorted(set(weight_map.values())):
            shard = self._fetch(file_name)
            if shard is None:
                raise UserError(f"{index_path} lists {file_name}, which is missing. Download or copy the model again")
            tensors |= list_tensors(shard)
        return tensors


def is_on_this_machine(name: str, revision: str | None) -> bool:
    """Returns whether a path is a folder, or a hub id has weights in the Hugging Face cache. It asks no server."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).expanduser().is_dir():
        return True
    config = try_to_load_from_cache(name, "config.json", revision=revision) if is_hub_id(name) else None
    return isinstance(config, str) and Folder(name, revision, "", Path(config).parent).has_weights_here


def find_folder(name: str, revision: str | None, key: str) -> Folder:
    """Returns the folder that a path or hub id names. `key` is the config key that gave it, for messages.

    Only a hub repository's small files are downloaded now. Its weights come later, once all else has been checked.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise UserError(f"{key}: {name} is a local folder, so it has no revision {revision}. Remove the revision")
        return Folder(name, revision=None, key=key, path=path)
    if not is_hub_id(name):
        raise UserError(f"{key}: {name} is not a folder. Give a model's folder, or a hub id such as org/model")
    with downloading(name, key):
        snapshot = _download_small_files(name, revision)
    return Folder(name, revision=revision, key=key, path=snapshot)
