"""The fullest rank's activation memory under context parallelism beside one process's, for one long sample."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.config.schema import RECOMPUTE_PARTS
from stillhouse.core.model.batch import pack_documents, pack_ids
from stillhouse.parallel.mesh import Mesh, open_mesh
from stillhouse.tools.benchmarks.measure import check_gpu_count, on_new_ranks, peak_bytes, retained_bytes
from stillhouse.tools.benchmarks.recompute import VOCAB, random_decoder

IS_REPEATED = False
# Llama 3.1 8B's layer, and for the CPU the same with an eighth of the features in every head and in the MLP.
HEADS = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8}
WIDTHS = {
    "cpu": {"hidden_size": 512, "intermediate_size": 1792},
    "cuda": {"hidden_size": 4096, "intermediate_size": 14336},
}
DEFAULT_TOKENS = {"cpu": 2048, "cuda": 32768}


class _Bytes(NamedTuple):
    kept: int  # from the forward pass until backward
    peak: int  # during both


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cp", type=int, default=4, help="ranks, each a process")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, help="in the sample; default: 2048 on the CPU, 32768 on a GPU")
    parser.add_argument("--recompute", nargs="+", default=[], choices=RECOMPUTE_PARTS, help="as model.recompute")


def _measure(mesh: Mesh, arguments: argparse.Namespace) -> _Bytes:
    device = mesh.device
    model = random_decoder(HEADS | WIDTHS[device.type], arguments.layers, mesh)
    model.recompute = arguments.recompute
    pack = pack_documents([arguments.tokens], mesh, is_split=True)
    ids = pack_ids([np.arange(arguments.tokens) % VOCAB], pack, mesh)

    def forward() -> Tensor:
        return model.forward(0, ids, pack)

    def step() -> None:
        hidden = forward()
        hidden.backward(hidden.detach())

    step()  # the warm-up
    return _Bytes(kept=retained_bytes(forward, device), peak=peak_bytes(step, device))


def _measure_on_rank(arguments: argparse.Namespace, device: torch.device) -> _Bytes:
    with open_mesh(device, cp=arguments.cp) as mesh:
        return _measure(mesh, arguments)


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    check_gpu_count("--cp", arguments.cp, device)
    arguments.tokens = arguments.tokens or DEFAULT_TOKENS[device.type]
    alone = _measure(Mesh(device), arguments)
    by_rank = on_new_ranks(partial(_measure_on_rank, arguments), arguments.cp, device)
    fullest = _Bytes(kept=max(rank.kept for rank in by_rank), peak=max(rank.peak for rank in by_rank))
    hidden = WIDTHS[device.type]["hidden_size"]
    for name, found in (("one process", alone), (f"cp {arguments.cp}", fullest)):
        yield {
            "case": f"llama, hidden {hidden}, {arguments.layers} layers, {arguments.tokens} tokens",
            "name": name,
            "kept_bytes": found.kept,
            "peak_bytes": found.peak,
            "kept_ratio": found.kept / alone.kept,
            "peak_ratio": found.peak / alone.peak,
        }
