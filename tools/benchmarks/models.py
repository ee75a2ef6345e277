"""Makes the models that the benchmarks measure: Stillhouse's with random weights, and their copies in transformers."""

import zlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.models import random_model, with_lora
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import StoredTensor
from stillhouse.core.config.schema import FreezeConfig, LoraConfig
from stillhouse.core.model.freezing import trainable_names
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.lora import TOKEN_ROWS
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.zero.buffers import GradientBuffers

MODELS = {"cpu": "smollm2-135m", "cuda": "qwen3-1.7b"}  # the named size that suits each device
WEIGHT_STD = 0.02


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def bare_model(name: str, mesh: Mesh, lora_rank: int = 0, **changes: int) -> Transformer:
    """Returns a random, trainable model with no engine, which would hide the moment between forward and backward.

    `changes` are those of `model.config`.
    """
    spec = with_lora(random_model(name, None, "--model", changes, seed=0), LoraConfig(lora_rank), seed=0).spec
    trainable = set(trainable_names(spec, FreezeConfig()))
    model = Transformer(spec, mesh, compute_dtype(mesh.device), is_trainable=trainable.__contains__)
    for weight in model.weights:
        weight.data = torch.empty(weight.shape, dtype=model.dtype, device=mesh.device)
    GradientBuffers(model.weights, mesh, model.dtype)  # takes in the trainable weights, and adds their gradients
    for weight in model.weights:
        is_vector = len(weight.shape) == 1  # such as a norm's scale, which starts near 1
        weight.data.normal_(float(is_vector), WEIGHT_STD)
    return model


def _draw_weight(name: str, shape: tuple[int, ...], device: torch.device, rows: range) -> Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    is_norm = len(shape) == 1 and name.endswith(".weight")
    return torch.empty(shape, device=device).normal_(float(is_norm), WEIGHT_STD, generator=generator)


def with_quick_weights(model: Pretrained, device: torch.device) -> Pretrained:
    """Draws a named size's weights on the device, which is fast for a large model and alike in every process."""
    if model.folder is not None:
        return model
    drawn = {}
    for name, tensor in model.weights().items():
        if ".lora_" not in name:
            draw = partial(_draw_weight, name, tensor.shape, device)
            drawn[name] = StoredTensor.computed(tensor.shape, tensor.dtype, draw, tensor.shape[0])
    return replace(model, weights=lambda: model.weights() | drawn)


def transformers_model(config: dict[str, Any], tensors: dict[str, Tensor], dtype: torch.dtype, **options: Any) -> Any:
    """Returns the model that transformers would load from a checkpoint of these tensors, on their device."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    settings = AutoConfig.for_model(**config)
    device = next(iter(tensors.values())).device
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
    return model_class.from_pretrained(
        None, config=settings, state_dict=tensors, dtype=dtype, device_map=device, **options
    )


def load_peer(source: Pretrained, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
    """Returns `source` as a transformers model, or as a PEFT model if it has an adapter."""
    stored = source.weights()
    base = {
        name: tensor.read_into(torch.empty(tensor.shape, dtype=dtype, device=device), (0,) * len(tensor.shape))
        for name, tensor in stored.items()
        if ".lora_" not in name and not name.endswith(TOKEN_ROWS)
    }
    model = transformers_model(source.config, base, dtype, **options)
    if not source.adapter_config:
        return model

    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(**source.adapter_config))
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            stored_name = name.removeprefix("base_model.model.").replace(".default", "")
            stored[stored_name].read_into(parameter.data, (0,) * parameter.ndim)
    return model
