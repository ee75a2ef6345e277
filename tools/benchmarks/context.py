"""The fullest rank's activation memory under context parallelism beside one process's, for one long sample."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.core.config.schema import RECOMPUTE_PARTS
from stillhouse.core.model.batch import pack_documents, pack_ids
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.utils.errors import UserError
from stillhouse.parallel.groups import BACKENDS
from stillhouse.parallel.mesh import Mesh, open_mesh
from stillhouse.parallel.zero.buffers import GradientBuffers
from stillhouse.tools.benchmarks.measure import peak_bytes, retained_bytes
from stillhouse.tools.benchmarks.peers import fill_randomly

IS_REPEATED = False
# Llama 3.1 8B's layer, and for the CPU the same with an eighth of the features in every head and in the MLP.
HEADS = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8}
WIDTHS = {
    "cpu": {"hidden_size": 512, "intermediate_size": 1792},
    "cuda": {"hidden_size": 4096, "intermediate_size": 14336},
}
DEFAULT_TOKENS = {"cpu": 2048, "cuda": 32768}
VOCAB = 256  # small, because the head is not run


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
    config = HEADS | WIDTHS[device.type] | {"num_hidden_layers": arguments.layers, "vocab_size": VOCAB}
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    spec = read_spec(config, "the benchmark")
    model = Transformer(spec, mesh, dtype, is_trainable=lambda name: True, recompute=arguments.recompute)
    GradientBuffers(model.weights, mesh, dtype)  # gives each weight the buffer that backward adds into
    fill_randomly(model)
    pack = pack_documents([arguments.tokens], mesh, is_split=True)
    ids = pack_ids([np.arange(arguments.tokens) % VOCAB], pack, mesh)

    def forward() -> Tensor:
        return model.forward(0, ids, pack)

    def step() -> None:
        hidden = forward()
        hidden.backward(hidden.detach())

    step()  # the warm-up
    return _Bytes(kept=retained_bytes(forward, device), peak=peak_bytes(step, device))


def _measure_on_rank(arguments: argparse.Namespace, device_type: str, store: Path, rank: int) -> _Bytes:
    ranks = arguments.cp
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    device = torch.device("cpu") if device_type == "cpu" else torch.device("cuda", rank)
    dist.init_process_group(BACKENDS[device_type], init_method=store.as_uri(), rank=rank, world_size=ranks)
    with open_mesh(device, cp=ranks) as mesh:
        found = _measure(mesh, arguments)
    dist.destroy_process_group()
    return found


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    if device.type == "cuda" and torch.cuda.device_count() < arguments.cp:
        raise UserError(f"--cp {arguments.cp} needs as many GPUs, and there are {torch.cuda.device_count()}")
    arguments.tokens = arguments.tokens or DEFAULT_TOKENS[device.type]
    alone = _measure(Mesh(device), arguments)
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(arguments.cp, multiprocessing.get_context("spawn")) as pool,
    ):
        on_rank = partial(_measure_on_rank, arguments, device.type, Path(folder) / "store")
        by_rank = list(pool.map(on_rank, range(arguments.cp)))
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
