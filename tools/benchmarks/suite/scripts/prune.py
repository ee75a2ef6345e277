"""Drops a Llama-like model's least active layers and MLP neurons, saves it, and prints its KL from the original."""

import copy
import json
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.tools.benchmarks.suite.scripts.batches import (
    Sample,
    batches,
    load_model,
    load_tokenizer,
    padded_ids,
    read_samples,
    target_logits,
)


def _importance(model: Any, samples: list[Sample], batch_tokens: int) -> tuple[Tensor, Tensor]:
    """Returns the scores of the layers, `[layers]`, and of their neurons, `[layers, width]`."""
    layers = model.model.layers
    layer_scores = torch.zeros(len(layers), device=model.device)
    neuron_scores = torch.zeros(len(layers), model.config.intermediate_size, device=model.device)

    def score_layer(index: int, _: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        layer_scores[index] += ((1 - F.cosine_similarity(inputs[0].float(), output.float(), dim=2)) * is_real).sum()

    def score_neurons(index: int, _: Any, inputs: tuple[Tensor]) -> None:
        means = (is_real / lengths)[:, None] @ inputs[0].float().abs()  # [samples, 1, width]
        neuron_scores[index] += means.square().sum((0, 1))

    with ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_hook(partial(score_layer, index)))
            hooks.enter_context(layer.mlp.down_proj.register_forward_pre_hook(partial(score_neurons, index)))
        for batch in batches(samples, batch_tokens):
            ids = padded_ids(batch, model.device)
            lengths = torch.tensor([[len(sample.ids)] for sample in batch], device=model.device)
            is_real = torch.arange(ids.shape[1], device=model.device) < lengths  # [samples, tokens]
            model.model(input_ids=ids, use_cache=False)
    return layer_scores, neuron_scores


def _cut(original: Any, layer_scores: Tensor, neuron_scores: Tensor, layers: int, mlp_width: int) -> Any:
    pruned = copy.deepcopy(original)
    for layer, scores in zip(pruned.model.layers, neuron_scores, strict=True):
        kept = scores.topk(mlp_width).indices.sort().values
        mlp = layer.mlp
        for weight, axis in ((mlp.gate_proj.weight, 0), (mlp.up_proj.weight, 0), (mlp.down_proj.weight, 1)):
            weight.data = weight.index_select(axis, kept)
    kept_layers = sorted(layer_scores.topk(layers).indices.tolist())
    pruned.model.layers = torch.nn.ModuleList(pruned.model.layers[index] for index in kept_layers)
    layer_types = [original.config.layer_types[index] for index in kept_layers]
    pruned.config.update({"num_hidden_layers": layers, "intermediate_size": mlp_width, "layer_types": layer_types})
    return pruned


@torch.no_grad()
def main(
    model: str, data: str, device: str, batch_tokens: int, output: str, layers: int, mlp_width: int, samples: int
) -> None:
    """The first `samples` rank the parts, and the others measure the result."""
    original = load_model(model, device)
    tokenizer = load_tokenizer(model)
    all_samples = read_samples(data, tokenizer)
    pruned = _cut(original, *_importance(original, all_samples[:samples], batch_tokens), layers, mlp_width)

    held_out = all_samples[samples:]
    kl = torch.zeros((), device=device)
    for batch in batches(held_out, batch_tokens):
        logprobs = [target_logits(side, batch).log_softmax(1) for side in (pruned, original)]
        kl += F.kl_div(logprobs[0], logprobs[1], reduction="sum", log_target=True)
    pruned.save_pretrained(output)
    tokenizer.save_pretrained(output)
    print(kl.item() / sum(sample.target_count for sample in held_out))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
