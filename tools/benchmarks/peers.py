"""Gives another library the very model that Stillhouse has."""

from typing import Any

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.boxes import slices


def fill_randomly(model: Transformer) -> None:
    """Draws the weights on the device, which is far quicker for a large model than the layout-independent way."""
    torch.manual_seed(model.spec.layers)
    for weight in model.weights:
        if not hasattr(weight, "data"):
            weight.data = torch.empty(weight.shape, dtype=model.dtype, device=model.mesh.device)
        is_vector = len(weight.shape) == 1  # such as a norm's scale, which starts near 1
        weight.data.normal_(mean=1.0 if is_vector else 0.0, std=0.02)


def transformers_model(config: dict[str, Any], tensors: dict[str, Tensor], dtype: torch.dtype, **options: Any) -> Any:
    """The model that transformers would load from a checkpoint of these tensors, on their device."""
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
    """`source` as a transformers model, or as a PEFT model if it has an adapter."""
    stored = source.weights()
    base = {
        name: tensor.read_into(torch.empty(tensor.shape, dtype=dtype, device=device), (0,) * len(tensor.shape))
        for name, tensor in stored.items()
        if ".lora_" not in name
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


def peer_model(source: Pretrained, model: Transformer, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """The transformers model of that config, with `model`'s weights. An adapter's are left out."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**source.config)
    with model.mesh.device:
        peer = AutoModelForCausalLM.from_config(config, dtype=dtype or model.dtype, **options)
    copy_weights(model, dict(peer.named_parameters()))
    return peer


@torch.no_grad()
def copy_weights(model: Transformer, parameters: dict[str, Any]) -> None:
    """Copies `model`'s weights into those of `parameters` that have the same Hugging Face names."""
    for weight in model.weights:
        for box, view in weight.views(weight.read()):
            if box.name in parameters:
                parameters[box.name][slices(box.offset, box.size)] = view
