"""Memory and time of the decoder's forward and backward under each recompute and offload flag."""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.config.validation import RECOMPUTE_PARTS
from stillhouse.core.device import HostLink
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.pack import Pack
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.buffers import GradientBuffers
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.measure import median_ratio, peak_bytes, retained_bytes, time_in_turns
from stillhouse.tools.benchmarks.peers import fill_randomly

# The layers of SmolLM2-135M and of Qwen3-1.7B: family, hidden, MLP width, heads, KV heads, head size, tokens.
MODELS = {"cpu": ("llama", 576, 1536, 9, 3, 64, 1024), "cuda": ("qwen3", 2048, 6144, 16, 8, 128, 8192)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, help="in two documents; default: 1024 on the CPU, 8192 on a GPU")


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    family, *sizes, tokens = MODELS[device.type]
    keys = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"
    config = {"model_type": family, "num_hidden_layers": arguments.layers, "vocab_size": 256}
    spec = read_spec(config | dict(zip(keys, sizes, strict=True)), "the benchmark")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = Transformer(spec, Mesh(device), dtype, is_trainable=lambda name: True)
    GradientBuffers(model.weights, model.mesh, dtype)
    fill_randomly(model)
    half = max(1, (arguments.tokens or tokens) // 2)
    bounds = torch.tensor([0, half, 2 * half], dtype=torch.int32, device=device)
    pack = Pack([half, half], torch.arange(half, device=device).repeat(2), bounds)
    ids, link = torch.randint(256, (2 * half,), device=device), HostLink(device)

    def forward(flags: str) -> Tensor:
        model.recompute, model.link = flags.split(" + "), link if "offload" in flags else None
        return model.forward(0, ids, pack)

    def step(flags: str) -> None:
        hidden = forward(flags)
        hidden.backward(hidden.detach())

    names = ["none", *RECOMPUTE_PARTS, "norm + mlp_act", "offload", "layer + offload"]
    works = {name: partial(step, name) for name in names}
    time_in_turns(works, device, 1)
    seconds = time_in_turns(works, device, arguments.repeats)
    for name in names:
        yield {
            "case": f"{family}, hidden {spec.hidden}, {spec.layers} layers, {2 * half} tokens",
            "name": name,
            "kept_bytes": retained_bytes(partial(forward, name), device),
            "peak_bytes": peak_bytes(works[name], device),
            "seconds": statistics.median(seconds[name]),
            "ratio_to_none": median_ratio(seconds[name], seconds["none"]),
        }
