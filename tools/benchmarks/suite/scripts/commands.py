"""The scripts that stand beside our commands. The arguments are a function's name, and its keywords as JSON."""

import copy
import json
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from stillhouse.tools.benchmarks.suite.hooks import exit_after_step
from stillhouse.tools.benchmarks.suite.scripts.batches import (
    ChatSample,
    batches,
    labels_of,
    load_model,
    load_tokenizer,
    padded_ids,
    read_rows,
    read_samples,
    target_logits,
)
from stillhouse.tools.benchmarks.suite.scripts.loop import BareLoop, top_k


def cache(model: str, data: str, device: str, batch_tokens: int, output: str) -> None:
    """Writes a teacher's top k for each target of the data to one file."""
    teacher = load_model(model, device)
    scores = {}
    for batch in batches(read_samples(data, load_tokenizer(model)), batch_tokens):
        counts = [sample.target_count for sample in batch]
        for name, tensor in top_k(teacher, batch)._asdict().items():
            for sample, part in zip(batch, tensor.cpu().split(counts), strict=True):
                scores[f"{name}.{sample.row}"] = part.clone()
    save_file(scores, output)


def convert(model: str, output: str, adapter: str | None = None) -> None:
    """Saves a model in bf16, with its tokenizer. An adapter is merged into it first."""
    from transformers import AutoModelForCausalLM

    converted = AutoModelForCausalLM.from_pretrained(model)
    if adapter is not None:
        from peft import PeftModel

        converted = PeftModel.from_pretrained(converted, adapter).merge_and_unload()
    converted.to(torch.bfloat16).save_pretrained(output)
    load_tokenizer(model).save_pretrained(output)


@torch.inference_mode()
def evaluate(model: str, data: str, device: str, batch_tokens: int, output: str) -> None:
    """Prints a model's loss and accuracy on the answers of a file."""
    evaluated = load_model(model, device)
    samples = read_samples(data, load_tokenizer(model))
    sums = torch.zeros(2, device=device)
    for batch in batches(samples, batch_tokens):
        logits = target_logits(evaluated, batch)
        labels = labels_of(batch, device)
        sums[0] += F.cross_entropy(logits, labels, reduction="sum")
        sums[1] += (logits.argmax(1) == labels).sum()
    loss, accuracy = (sums / sum(sample.target_count for sample in samples)).tolist()
    print(json.dumps({"val_loss": loss, "val_token_accuracy": accuracy}))


BATCH_ROWS = {"cpu": 32, "cuda": 512}


def generate(model: str, data: str, device: str, new_tokens: int, output: str) -> None:
    """Answers a file of prompts greedily, with the `generate` of transformers."""
    generator = load_model(model, device)
    tokenizer = load_tokenizer(model)
    tokenizer.padding_side = "left"
    rows = read_rows(data)
    by_length = sorted(rows, key=lambda row: len(row["prompt"][0]["content"]))  # so that there is little padding
    for start in range(0, len(rows), BATCH_ROWS[device]):
        batch = by_length[start : start + BATCH_ROWS[device]]
        prompts = tokenizer.apply_chat_template(
            [row["prompt"] for row in batch], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(device)
        ids = generator.generate(**prompts, max_new_tokens=new_tokens, pad_token_id=tokenizer.pad_token_id)
        answers = tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
        for row, answer in zip(batch, answers, strict=True):
            row["completion"] = [{"role": "assistant", "content": answer}]
    Path(output).write_text("".join(json.dumps(row) + "\n" for row in rows))


def launch(output: str, **options: Any) -> None:
    """Starts the bare loop, prints the loss of step 1, and ends at once."""
    exit_after_step(BareLoop(**options).step(0))


def _importance(model: Any, samples: list[ChatSample], batch_tokens: int) -> tuple[Tensor, Tensor]:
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
def prune(
    model: str, data: str, device: str, batch_tokens: int, output: str, layers: int, mlp_width: int, samples: int
) -> None:
    """Drops a model's least active layers and MLP neurons, saves it, and prints its KL from the original.

    The first `samples` rank the parts, and the others measure the result.
    """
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
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
