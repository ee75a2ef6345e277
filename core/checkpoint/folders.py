"""Finds a model's files, by hub id or folder."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stillhouse.core.checkpoint.index import CARRIED, is_checkpoint, open_checkpoint
from stillhouse.core.checkpoint.tensors import Tensors, list_tensors
from stillhouse.core.errors import UserError, first_line
from stillhouse.core.files import read_json

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]


@contextmanager
def _downloading(name: str, key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client's errors, and those of whichever HTTP library it uses
        raise UserError(
            f"{key}: {name} is not a folder, and the Hugging Face Hub did not serve it ({first_line(error)}). "
            "Check the name, the revision and the network; a gated model needs `hf auth login`"
        ) from error


@dataclass(frozen=True)
class Folder:
    """A local folder, or a hub repository of which only the small files may be here yet."""

    name: str
    revision: str | None
    key: str  # the config key that named it, for messages
    path: Path

    @property
    def is_local(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    def download(self, pattern: str) -> None:
        from huggingface_hub import snapshot_download

        if not self.is_local:
            with _downloading(self.name, self.key):  # a snapshot's folder is named after its commit
                snapshot_download(self.name, revision=self.path.name, allow_patterns=[pattern])

    def _file(self, name: str) -> Path | None:
        if not (self.path / name).is_file():
            self.download(name)
        return self.path / name if (self.path / name).is_file() else None

    def tensors(self, files: Sequence[str] = WEIGHT_FILES) -> Tensors:
        """Every stored weight, under the name that it has there."""
        if is_checkpoint(self.path):
            checkpoint = open_checkpoint(self.path)
            checkpoint.verify(sorted(name for name in checkpoint.files if name.endswith(".safetensors")))
            return {name.removeprefix(CARRIED): tensor for name, tensor in checkpoint.weights.items()}
        # What is already here comes first, so that a cached model needs no network.
        found = next(filter(None, map(self._file, sorted(files, key=lambda n: not (self.path / n).is_file()))), None)
        if found is None:
            raise UserError(f"{self.key}: {self.name} has no weights. Expected one of {', '.join(files)}")
        if found.suffix != ".json":
            return list_tensors(found)
        tensors: Tensors = {}
        for name in sorted(set(read_json(found).get("weight_map", {}).values())):
            shard = self._file(name)
            if shard is None:
                raise UserError(f"{found} lists {name}, which is missing. Download or copy the model again")
            tensors |= list_tensors(shard)
        return tensors


def find_folder(name: str, revision: str | None, key: str) -> Folder:
    """Weights are downloaded later, once all else has been checked."""
    from huggingface_hub import snapshot_download

    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise UserError(f"{key}: {name} is a local folder, so it has no revision {revision}. Remove the revision")
        return Folder(name, None, key, path)
    if path.exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise UserError(f"{key}: {name} is not a folder. Give a model's folder, or a hub id such as org/model")
    with _downloading(name, key):
        found = snapshot_download(name, revision=revision, allow_patterns=SMALL_FILES, ignore_patterns=["*/*"])
    return Folder(name, revision, key, Path(found))
