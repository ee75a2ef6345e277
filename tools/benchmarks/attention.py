"""Attention over a pack, forward and backward, on each path that can run a model's layers."""

import argparse
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from stillhouse.core.checkpoint.hf.models import random_model
from stillhouse.core.model.attention.paths import PATHS, usable_paths
from stillhouse.core.model.batch import Pack, pack_documents
from stillhouse.core.model.spec import AttentionSpec, ModelSpec
from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.parallel.groups import split_evenly
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.measure import Work, compute_dtype, median_ratio, time_in_turns

TOKENS = {"cpu": 2048, "cuda": 16_384}
CALLS = {"cpu": 1, "cuda": 4}  # in each timed round, so that the host runs ahead of a GPU


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="qwen3-1.7b", help="a named size, hub id or folder; no weights are read")
    parser.add_argument("--tokens", type=int, help="in the pack")
    parser.add_argument("--documents", type=int, nargs="+", default=[4, 8, 60], help="the numbers of them to try")
    parser.add_argument("--only", nargs="+", choices=list(PATHS), default=[path for path in PATHS if path != "maths"])


def _describe(attention: AttentionSpec) -> str:
    features = {"window": attention.window, "soft cap": attention.softcap}
    named = [f"{name} {value:g}" for name, value in features.items() if value]
    heads = f"{attention.heads} heads of {attention.head_dim} on {attention.kv_heads} KV heads"
    return ", ".join([heads, *named, *["sinks"] * attention.sinks])


def _kinds_of_layer(spec: ModelSpec) -> dict[str, ModelSpec]:
    """Returns a model of one layer for each kind of attention, by its description."""
    return {
        _describe(layer.mixer): replace(spec, layer_specs=(layer,))
        for layer in spec.layer_specs
        if isinstance(layer.mixer, AttentionSpec)
    }


def _work(path: str, attention: AttentionSpec, pack: Pack, dtype: torch.dtype) -> Work:
    device = pack.positions.device

    def heads(count: int, width: int) -> torch.Tensor:
        return torch.randn(len(pack.positions), count, width, dtype=dtype, device=device, requires_grad=True)

    q = heads(attention.heads, attention.head_dim)
    k = heads(attention.kv_heads, attention.head_dim)
    v = heads(attention.kv_heads, attention.value_dim)
    sinks = q.new_zeros(attention.heads) if attention.sinks else None
    scores = ScoreSettings(attention.scale, attention.window, attention.softcap, sinks=sinks)

    def work() -> None:
        for _ in range(CALLS[device.type]):
            out = PATHS[path](q, k, v, pack, scores)
            torch.autograd.grad(out, (q, k, v), out.detach())

    work()  # the warm-up
    return work


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    spec = random_model(arguments.model, None, "--model", {}, seed=0).spec
    dtype = compute_dtype(device)
    tokens = arguments.tokens or TOKENS[device.type]
    for kind, one_layer in _kinds_of_layer(spec).items():
        (attention,) = one_layer.attention_specs
        paths = [path for path in usable_paths(one_layer, device, dtype) if path in arguments.only]
        for documents in arguments.documents:
            lengths = [len(part) for part in split_evenly(tokens, min(tokens, documents))]
            pack = pack_documents(lengths, Mesh(device))
            works = {path: _work(path, attention, pack, dtype) for path in paths}
            seconds = time_in_turns(works, device, arguments.repeats)
            for path in paths:
                yield {
                    "case": f"{kind}; {tokens:,} tokens in {len(lengths)} documents",
                    "name": path,
                    "milliseconds": 1000 * statistics.median(seconds[path]) / CALLS[device.type],
                    "ratio_to_first": median_ratio(seconds[path], seconds[paths[0]]),
                }
