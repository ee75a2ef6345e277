"""Memory and time of the decoder's forward and backward under each recompute and offload flag."""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.config.schema import RECOMPUTE_PARTS
from stillhouse.core.model.batch import pack_documents
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.utils.device import OffloadStream
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.zero.buffers import GradientBuffers
from stillhouse.tools.benchmarks.measure import compute_dtype, median_ratio, peak_bytes, retained_bytes, time_in_turns

# The layers of SmolLM2-135M and of Qwen3-1.7B, as their config.json gives them.
LAYER_CONFIGS: dict[str, dict[str, Any]] = {
    "cpu": {
        "model_type": "llama",
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
    },
    "cuda": {
        "model_type": "qwen3",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
}
DEFAULT_TOKENS = {"cpu": 1024, "cuda": 8192}
VOCAB = 256  # small, because the head is not run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, help="in two documents; default: 1024 on the CPU, 8192 on a GPU")


def random_decoder(config: dict[str, Any], layers: int, mesh: Mesh) -> Transformer:
    """Returns a trainable model with random weights. An engine would hide the moment between forward and backward."""
    spec = read_spec(config | {"num_hidden_layers": layers, "vocab_size": VOCAB}, "the benchmark")
    model = Transformer(spec, mesh, compute_dtype(mesh.device), is_trainable=lambda name: True)
    GradientBuffers(model.weights, mesh, model.dtype)  # gives each weight its storage, and a buffer for its gradient
    torch.manual_seed(layers)
    for weight in model.weights:
        is_vector = len(weight.shape) == 1  # such as a norm's scale, which starts near 1
        weight.data.normal_(mean=1.0 if is_vector else 0.0, std=0.02)
    return model


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    model = random_decoder(LAYER_CONFIGS[device.type], arguments.layers, Mesh(device))
    document_length = max(1, (arguments.tokens or DEFAULT_TOKENS[device.type]) // 2)
    pack = pack_documents([document_length] * 2, model.mesh)
    ids = torch.randint(VOCAB, (2 * document_length,), device=device)
    host_link = OffloadStream(device)

    def forward(flags: str) -> Tensor:
        model.recompute = flags.split(" + ")
        model.link = host_link if "offload" in flags else None
        return model.forward(0, ids, pack)

    def step(flags: str) -> None:
        hidden = forward(flags)
        hidden.backward(hidden.detach())

    names = ["none", *RECOMPUTE_PARTS, "norm + mlp_act", "offload", "layer + offload"]
    works = {name: partial(step, name) for name in names}
    time_in_turns(works, device, repeats=1)  # the warm-up
    seconds = time_in_turns(works, device, arguments.repeats)
    family = LAYER_CONFIGS[device.type]["model_type"]
    case = f"{family}, hidden {model.spec.hidden}, {model.spec.layers} layers, {len(ids)} tokens"
    for name in names:
        yield {
            "case": case,
            "name": name,
            "kept_bytes": retained_bytes(partial(forward, name), device),
            "peak_bytes": peak_bytes(works[name], device),
            "seconds": statistics.median(seconds[name]),
            "ratio_to_none": median_ratio(seconds[name], seconds["none"]),
        }
