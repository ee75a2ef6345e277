"""Gives another library the very model that Stillhouse has."""

from typing import Any

import torch

from stillhouse.core.checkpoint.pretrained import Pretrained
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.boxes import slices


def fill_randomly(model: Transformer) -> None:
    """On the device, which is far quicker for a large model than layout-independent initial weights."""
    torch.manual_seed(model.spec.layers)
    for weight in model.weights:
        if not hasattr(weight, "data"):
            weight.data = torch.empty(weight.shape, dtype=model.dtype, device=model.mesh.device)
        weight.data.normal_(float(len(weight.shape) == 1), 0.02)


def peer_model(source: Pretrained, model: Transformer, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """The transformers model of that config, with `model`'s weights. An adapter's are left out."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with model.mesh.device:
        peer = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**source.config), dtype=dtype or model.dtype, **options
        )
    copy_weights(model, dict(peer.named_parameters()))
    return peer


@torch.no_grad()
def copy_weights(model: Transformer, parameters: dict[str, Any]) -> None:
    for weight in model.weights:
        for box, view in weight.views(weight.read()):
            if box.name in parameters:
                parameters[box.name][slices(box.offset, box.size)] = view
