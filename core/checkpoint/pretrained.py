"""A Hugging Face model or a Stillhouse checkpoint, with its stored tensors checked against its config."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from stillhouse.core.checkpoint.folders import Folder
from stillhouse.core.checkpoint.index import CARRIED
from stillhouse.core.checkpoint.spellings import dequantize, split_experts
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors, load_boxes
from stillhouse.core.device import release_memory
from stillhouse.core.errors import UserError
from stillhouse.core.files import read_json
from stillhouse.core.logs import log
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.quantize import store_quantized
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import Transformer, weight_shapes
from stillhouse.parallel.boxes import Shape

# Masks and frequencies that older transformers releases stored beside the weights.
BUFFER_NAMES = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$")


@dataclass(frozen=True)
class Pretrained:
    """Only the small files have been read. `weights` gives the tensors that the model needs, under its own names,
    and any that only pass through it, under `CARRIED`.
    """

    name: str
    folder: Folder | None  # where its tokenizer is; a named size has none
    config: dict[str, Any]
    generation_config: dict[str, Any]
    spec: ModelSpec
    weights: Callable[[], Tensors]
    adapter_config: dict[str, Any] | None = None  # PEFT's
    base: "Pretrained | None" = None  # an adapter's

    @property
    def stop_ids(self) -> list[int]:
        ids = self.generation_config.get(
            "eos_token_id", (self.config.get("text_config") or self.config).get("eos_token_id")
        )
        return [] if ids is None else ids if isinstance(ids, list) else [ids]


def check_tensor(owner: str, name: str, tensor: StoredTensor, shape: Shape) -> StoredTensor:
    if tensor.shape != shape or not tensor.dtype.is_floating_point:
        raise UserError(
            f"{name} in {owner} is {tensor.dtype} {list(tensor.shape)}, "
            f"but the model's config.json calls for floating-point {list(shape)}"
        )
    return tensor


def _weights(folder: Folder, spec: ModelSpec, fp8_block: list[int] | None) -> Tensors:
    stored, weights = split_experts(dequantize(folder.tensors(), fp8_block), spec), {}
    for name, shape in weight_shapes(spec).items():
        # GPT-2 was published without the body's prefix, and a tied weight may have either of its names.
        spellings = [name, name.removeprefix(f"{spec.names.body}."), spec.names.module_name(name)]
        spellings += [alias for alias, target in spec.aliases.items() if target == name]
        found = next((spelling for spelling in spellings if spelling in stored), None)
        if found is None:
            raise UserError(f"{folder.key}: {folder.name} has no tensor {name}, which its config.json calls for")
        weights[name] = check_tensor(folder.name, found, stored.pop(found), shape)
    for alias, target in spec.aliases.items():
        if (copy := stored.pop(alias, None)) is not None:
            pairs = zip(copy.blocks(torch.float32), weights[target].blocks(torch.float32), strict=False)
            if not all(torch.equal(*pair) for pair in pairs):
                raise UserError(
                    f"{folder.key}: {folder.name} ties {alias} to {target}, yet stores different values for them. "
                    "Set tie_word_embeddings to false in its config.json"
                )
    if spec.carries_others:
        return weights | {CARRIED + name: tensor for name, tensor in stored.items()}
    if unused := [name for name in stored if not BUFFER_NAMES.search(name)]:
        log.warning("%s holds %d tensors that its model does not use, such as %s", folder.name, len(unused), unused[0])
    return weights


def read_generation_config(folder: Folder) -> dict[str, Any]:
    path = folder.path / "generation_config.json"
    return read_json(path) if path.is_file() else {}


def read_pretrained(folder: Folder) -> Pretrained:
    if not (folder.path / "config.json").is_file():
        final = folder.path / "final"
        hint = f"Use {final}" if final.is_dir() else "Give a Hugging Face model's folder"
        raise UserError(f"{folder.key}: {folder.name} has no config.json. {hint}")
    config = read_json(folder.path / "config.json")
    spec = read_spec(config, f"{folder.name}/config.json")
    block = (config.pop("quantization_config", None) or {}).get("weight_block_size")  # no export is quantized
    weights = cache(lambda: _weights(folder, spec, block))
    return Pretrained(folder.name, folder, config, read_generation_config(folder), spec, weights)


def load_weights(model: Transformer, tensors: Tensors) -> None:
    """Reads this rank's boxes and nothing else. Weights that `tensors` lacks stay as they are."""
    packed_any = False
    for weight in model.weights:
        if weight.boxes[0].name not in tensors:
            continue
        packs = model.quantized and weight.quantizable and not model.spec.in_adapter(weight.boxes[0].name)
        if packs or not hasattr(weight, "data"):
            weight.data = torch.empty(weight.shape, dtype=model.dtype, device=model.mesh.device)
        load_boxes(tensors, weight.views(weight.data))
        if packs:
            store_quantized(weight, weight.data, model.spec.names.input_major)
            packed_any = True
    if packed_any:  # and not each time that an actor takes a new adapter
        release_memory(model.mesh.device)  # that of the unquantized copies
