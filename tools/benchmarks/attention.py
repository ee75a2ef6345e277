"""Attention over a pack, forward and backward, on each path that can run a model's layers."""

import argparse
from dataclasses import replace
from functools import partial

import torch

from stillhouse.core.checkpoint.hf.models import random_model
from stillhouse.core.model.attention.paths import PATHS, usable_paths
from stillhouse.core.model.batch import Pack, pack_documents
from stillhouse.core.model.spec import AttentionSpec
from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.parallel.groups import split_evenly
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.harness import Options, Rows, Work, time_in_turns
from stillhouse.tools.benchmarks.models import compute_dtype

CALLS = {"cpu": 1, "cuda": 4}  # in each round


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="qwen3-1.7b", help="a named size, hub id or folder; no weights are read")
    parser.add_argument("--tokens", type=int, default={"cpu": 2048, "cuda": 16_384}, help="in the pack")
    parser.add_argument("--documents", type=int, nargs="+", default=[4, 8, 60], help="the numbers of them to try")
    parser.add_argument("--only", nargs="+", choices=list(PATHS), default=[path for path in PATHS if path != "maths"])


def _describe(attention: AttentionSpec) -> str:
    features = {"window": attention.window, "soft cap": attention.softcap}
    named = [f"{name} {value:g}" for name, value in features.items() if value]
    heads = f"{attention.heads} heads of {attention.head_dim} on {attention.kv_heads} KV heads"
    return ", ".join([heads, *named, *["sinks"] * attention.sinks])


def _work(path: str, attention: AttentionSpec, pack: Pack) -> Work:
    device = pack.positions.device
    heads = partial(torch.randn, len(pack.positions), dtype=compute_dtype(device), device=device, requires_grad=True)
    q = heads(attention.heads, attention.head_dim)
    k = heads(attention.kv_heads, attention.head_dim)
    v = heads(attention.kv_heads, attention.value_dim)
    sinks = q.new_zeros(attention.heads) if attention.sinks else None
    scores = ScoreSettings(attention.scale, attention.window, attention.softcap, sinks=sinks)

    def work() -> None:
        out = PATHS[path](q, k, v, pack, scores)
        torch.autograd.grad(out, (q, k, v), out.detach())

    return work


def run(options: Options) -> Rows:
    device = options.device
    calls = CALLS[device.type]
    spec = random_model(options.model, None, "--model", {}, seed=0).spec
    layers = {_describe(layer.mixer): layer for layer in spec.layer_specs if isinstance(layer.mixer, AttentionSpec)}
    for kind, layer in layers.items():
        one_layer = replace(spec, layer_specs=(layer,))
        (attention,) = one_layer.attention_specs
        paths = [path for path in usable_paths(one_layer, device, compute_dtype(device)) if path in options.only]
        for documents in options.documents:
            lengths = [len(part) for part in split_evenly(options.tokens, min(options.tokens, documents))]
            pack = pack_documents(lengths, Mesh(device))
            works = {path: _work(path, attention, pack) for path in paths}
            timings = time_in_turns(works, device, options.repeats, calls=calls)
            for path, timing in timings.items():
                yield {
                    "case": f"{kind}; {options.tokens:,} tokens in {len(lengths)} documents",
                    "name": path,
                    "milliseconds": 1000 * timing.median / calls,
                    "ratio_to_first": timing.ratio_to(timings[paths[0]]),
                }
