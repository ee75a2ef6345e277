"""A Hugging Face model or a Stillhouse checkpoint, with its stored tensors checked against its config."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from stillhouse.core.checkpoint.hf.accounting import accounted_weights
from stillhouse.core.checkpoint.hf.folders import WEIGHT_FILES, Folder
from stillhouse.core.checkpoint.hf.names import BUFFER_NAMES, TransformersNames
from stillhouse.core.checkpoint.hf.quantizers import (
    Settings,
    dequantized,
    quantizes_activations,
    stated_quantization,
    unsupported_setting,
)
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors, load_boxes
from stillhouse.core.model.families import CAUSAL_ARCHITECTURES, causal_class, read_config, read_spec
from stillhouse.core.model.memory.quantize import is_quantizable, store_quantized
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.utils.device import release_memory
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json
from stillhouse.core.utils.logging import log
from stillhouse.parallel.init import without_timeout

PREDICTION_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")  # the makers' name, and transformers'


@dataclass(frozen=True)
class Pretrained:
    """A model that can be loaded. Only its small files have been read, so it is cheap to open and to check.

    Calling `weights` downloads and checks the weight files. It gives the lazy tensors that the model needs, under the
    model's own names, and any that only pass through it, under `CARRIED`.
    """

    name: str
    folder: Folder | None  # where its tokenizer is; a named size has none
    config: dict[str, Any]  # config.json
    generation_config: dict[str, Any]
    spec: ModelSpec
    weights: Callable[[], Tensors]
    adapter_config: dict[str, Any] | None = None  # PEFT's adapter_config.json, if the model has an adapter
    base: "Pretrained | None" = None  # the model under that adapter
    carried_adapter: Tensors = field(default_factory=dict)  # what that adapter holds for the carried modules
    has_stored_adapter: bool = False  # the adapter was trained before, and is not a new one
    stored: Callable[[], list[StoredTensor]] = list  # all tensors of the files that `weights` are made from
    is_quantized: bool = False  # those files are, and `weights` unpacks them
    # The entries of config.json that count the carried layers for multi-token prediction. In `config` they are 0.
    prediction_entries: dict[str, int] = field(default_factory=dict)

    @property
    def exported_config(self) -> dict[str, Any]:
        return self.config | self.prediction_entries

    @property
    def stop_ids(self) -> list[int]:
        text_config = self.config.get("text_config") or self.config
        return stated_stop_ids(self.generation_config, text_config.get("eos_token_id"))


def stated_stop_ids(generation_config: dict[str, Any], of_model: int | list[int] | None) -> list[int]:
    """Returns the end-of-sequence ids that the generation config states, or else those of the model's config."""
    ids = generation_config.get("eos_token_id", of_model)
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def read_generation_config(folder: Folder) -> dict[str, Any]:
    path = folder.path / "generation_config.json"
    return read_json(path) if path.is_file() else {}


def _pop_quantization(config: dict[str, Any], folder: Folder) -> Settings:
    """Takes the `quantization_config` out of `config`, and refuses a format that cannot be read."""
    settings = stated_quantization(config)
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
    if setting := unsupported_setting(settings):
        raise UserError(
            f"{folder.key}: {folder.name} has a quantization_config with {setting}, which is not supported. Give the "
            "unquantized model, with any adapter as model.lora.path. As a teacher, "
            "teacher.engine=transformers may run it"
        )
    if quantizes_activations(settings):
        log.warning("%s was made to run on quantized activations. Here only its weights are rounded", folder.name)
    return settings


def read_pretrained(folder: Folder, family: str | None = None) -> Pretrained:
    """Returns the plain model in `folder`. For a folder that may be an adapter's, use `open_model`."""
    if not (folder.path / "config.json").is_file():
        final = folder.path / "final"  # a run's export
        hint = f"Use {final}" if final.is_dir() else "Give a Hugging Face model's folder"
        raise UserError(f"{folder.key}: {folder.name} has no config.json. {hint}")
    config = read_json(folder.path / "config.json")
    spec = read_spec(config, f"{folder.name}/config.json", family)
    # This config goes into exports, which have a head, usual file names and no quantization.
    quantization = _pop_quantization(config, folder)
    weight_files = [config.pop("transformers_weights")] if config.get("transformers_weights") else WEIGHT_FILES
    if not all(name.endswith(CAUSAL_ARCHITECTURES) for name in config.get("architectures") or []):
        model_class = causal_class(read_config(config))
        config["architectures"] = model_class and [model_class.__name__]
    prediction_entries = {} if spec.carries_others else {k: config[k] for k in PREDICTION_LAYER_KEYS if config.get(k)}
    config |= dict.fromkeys(prediction_entries, 0)
    stored = cache(lambda: folder.tensors(weight_files))

    def weights() -> Tensors:
        tensors = dequantized(stored(), quantization, spec)
        names = TransformersNames(config)
        return accounted_weights(folder, tensors, spec, names, has_prediction_layers=bool(prediction_entries))

    return Pretrained(
        name=folder.name,
        folder=folder,
        config=config,
        generation_config=read_generation_config(folder),
        spec=spec,
        weights=cache(weights),
        stored=lambda: [tensor for name, tensor in stored().items() if not BUFFER_NAMES.search(name)],
        is_quantized=bool(quantization),
        prediction_entries=prediction_entries,
    )


def load_weights(model: Transformer, tensors: Tensors) -> None:
    """Loads this rank's shard of each weight, and reads nothing else. Weights that `tensors` lacks stay as they are."""
    quantized_any = False
    with without_timeout(model.mesh.host):  # one node's disk may be far slower than the others'
        for weight in model.weights:
            shard = weight.shard
            if weight.boxes[0].name not in tensors or (shard is not None and shard.is_empty):
                continue
            if model.quantized and is_quantizable(weight, model.spec):
                # Whole under ZeRO-3 too, for this moment: it is the packed bytes that are cut.
                values = torch.empty(weight.shape, dtype=model.dtype, device=model.mesh.device)
                load_boxes(tensors, weight.views(values))
                store_quantized(weight, values, model.spec.names.input_major)
                del values
                quantized_any = True
            elif shard is not None:
                load_boxes(tensors, shard.views())
            else:
                if not hasattr(weight, "data"):
                    dtype = torch.float32 if weight.is_buffer else model.dtype
                    weight.data = torch.empty(weight.shape, dtype=dtype, device=model.mesh.device)
                load_boxes(tensors, weight.views(weight.data))
    # Gives back the memory of the unquantized copies. An actor that only takes a new adapter does not pay for this.
    if quantized_any:
        release_memory(model.mesh.device)
