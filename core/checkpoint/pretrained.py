"""Finds a model by hub id or folder, and checks its stored tensors against its config."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.checkpoint.index import is_checkpoint, open_checkpoint
from stillhouse.core.checkpoint.tensors import Tensors, list_tensors, load_boxes
from stillhouse.core.errors import UserError, first_line
from stillhouse.core.files import read_json
from stillhouse.core.logs import log
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import Transformer, weight_shapes

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
# Masks and frequencies that older transformers releases stored beside the weights.
BUFFER_NAMES = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$")


@contextmanager
def _downloading(name: str, key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client's errors, and those of whichever HTTP library it uses
        raise UserError(
            f"{key}: {name} is not a folder, and the Hugging Face Hub did not serve it ({first_line(error)}). "
            "Check the name, the revision and the network; a gated model needs `hf auth login`"
        ) from error


def find_folder(name: str, revision: str | None, key: str, with_code: bool = False) -> Path:
    """A local folder, or a hub repository's small files. Weights are downloaded later, once all else is checked."""
    from huggingface_hub import snapshot_download

    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise UserError(f"{key}: {name} is a local folder, so it has no revision {revision}. Remove the revision")
        return path
    if path.exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise UserError(f"{key}: {name} is not a folder. Give a model's folder, or a hub id such as org/model")
    patterns = SMALL_FILES + ["*.py"] * with_code
    with _downloading(name, key):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))


@dataclass(frozen=True)
class Pretrained:
    """A Hugging Face model or a Stillhouse checkpoint, of which only the small files have been read."""

    name: str
    key: str  # the config key that named it, for messages
    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    spec: ModelSpec

    @property
    def stop_ids(self) -> list[int]:
        ids = self.generation_config.get("eos_token_id", self.config.get("eos_token_id"))
        return [] if ids is None else ids if isinstance(ids, list) else [ids]

    def _weight_file(self, file: str) -> Path | None:
        from huggingface_hub import snapshot_download

        if not (self.folder / file).is_file() and not Path(self.name).expanduser().is_dir():
            with _downloading(self.name, self.key):  # a snapshot's folder is named after its commit
                snapshot_download(self.name, revision=self.folder.name, allow_patterns=[file])
        return self.folder / file if (self.folder / file).is_file() else None

    def stored_tensors(self) -> Tensors:
        """Every stored tensor, under the name that it has there."""
        if is_checkpoint(self.folder):
            checkpoint = open_checkpoint(self.folder)
            needed = {piece.file.name for tensor in checkpoint.weights.values() for piece in tensor.pieces}
            checkpoint.verify(sorted(needed))
            return checkpoint.weights
        # What is already here comes first, so that a cached model needs no network.
        candidates = sorted(WEIGHT_FILES, key=lambda file: not (self.folder / file).is_file())
        found = next(filter(None, map(self._weight_file, candidates)), None)
        if found is None:
            raise UserError(f"{self.key}: {self.name} has no weights. Expected one of {', '.join(WEIGHT_FILES)}")
        if found.suffix != ".json":
            return list_tensors(found)
        tensors: Tensors = {}
        for file in sorted(set(read_json(found).get("weight_map", {}).values())):
            shard = self._weight_file(file)
            if shard is None:
                raise UserError(f"{found} lists {file}, which is missing. Download or copy the model again")
            tensors |= list_tensors(shard)
        return tensors

    def weights(self) -> Tensors:
        """The tensors that the model needs, under its own names, each with the right shape."""
        spec, stored, weights = self.spec, self.stored_tensors(), {}
        for name, shape in weight_shapes(spec).items():
            # GPT-2 was published without the body's prefix, and a tied weight may have either of its names.
            spellings = [name, name.removeprefix(f"{spec.names.body}.")]
            spellings += [alias for alias, target in spec.aliases.items() if target == name]
            found = next((spelling for spelling in spellings if spelling in stored), None)
            if found is None:
                raise UserError(f"{self.key}: {self.name} has no tensor {name}, which its config.json calls for")
            weights[name] = stored.pop(found)
            if weights[name].shape != shape or not weights[name].dtype.is_floating_point:
                raise UserError(
                    f"{self.key}: {found} in {self.name} is {weights[name].dtype} {list(weights[name].shape)}, "
                    f"but its config.json calls for floating-point {list(shape)}"
                )
        for alias, target in spec.aliases.items():
            if (copy := stored.pop(alias, None)) is not None:
                pairs = zip(copy.blocks(torch.float32), weights[target].blocks(torch.float32), strict=False)
                if not all(torch.equal(*pair) for pair in pairs):
                    raise UserError(
                        f"{self.key}: {self.name} ties {alias} to {target}, yet stores different values for them. "
                        "Set tie_word_embeddings to false in its config.json"
                    )
        if unused := [name for name in stored if not BUFFER_NAMES.search(name)]:
            log.warning(
                "%s holds %d tensors that its model does not use, such as %s", self.name, len(unused), unused[0]
            )
        return weights


def find_pretrained(name: str, revision: str | None, key: str) -> Pretrained:
    folder = find_folder(name, revision, key)
    if not (folder / "config.json").is_file():
        hint = f"Use {folder / 'final'}" if (folder / "final").is_dir() else "Give a Hugging Face model's folder"
        raise UserError(f"{key}: {name} has no config.json. {hint}")
    config, generation = read_json(folder / "config.json"), folder / "generation_config.json"
    spec = read_spec(config, f"{name}/config.json")
    return Pretrained(name, key, folder, config, read_json(generation) if generation.is_file() else {}, spec)


def load_weights(model: Transformer, tensors: Tensors) -> None:
    """Reads this rank's boxes and nothing else."""
    model.allocate()
    for weight in model.weights:
        load_boxes(tensors, weight.views(weight.data))
