"""The fullest rank's activation memory under context parallelism beside one process's, for one long sample."""

import argparse
from functools import partial

import numpy as np
import torch

from stillhouse.core.config.schema import RECOMPUTE_PARTS
from stillhouse.core.model.batch import pack_documents, pack_ids
from stillhouse.parallel.mesh import open_mesh
from stillhouse.tools.benchmarks.harness import Options, Row, Rows
from stillhouse.tools.benchmarks.models import bare_model
from stillhouse.tools.benchmarks.processes import on_new_ranks
from stillhouse.tools.benchmarks.recompute import VOCAB, activation_bytes, forward_backward

IS_REPEATED = False
# The CPU takes an eighth of Llama 3.1 8B's features, in every head and in the MLP.
WIDTHS = {"cpu": {"width": 512, "mlp_width": 1792}, "cuda": {"width": 4096, "mlp_width": 14_336}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cp", type=int, default=4, help="ranks, each a process")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default={"cpu": 2048, "cuda": 32_768}, help="in the sample: %(default)s")
    parser.add_argument("--recompute", nargs="+", default=[], choices=RECOMPUTE_PARTS, help="as model.recompute")


def _measure(options: Options, cp: int, device: torch.device) -> Row:
    with open_mesh(device, cp=cp) as mesh:
        model = bare_model("llama-3-8b", mesh, depth=options.layers, vocab=VOCAB, **WIDTHS[device.type])
        model.recompute = options.recompute
        pack = pack_documents([options.tokens], mesh, is_split=True)
        forward = partial(model.forward, 0, pack_ids([np.arange(options.tokens) % VOCAB], pack, mesh), pack)
        forward_backward(forward)  # the warm-up
        return activation_bytes(forward, device)


def run(options: Options) -> Rows:
    device = options.device
    by_rank = on_new_ranks(partial(_measure, options, options.cp), device, options.cp, "--cp")
    alone = _measure(options, 1, device)
    fullest = {key: max(rank[key] for rank in by_rank) for key in alone}
    for name, found in (("one process", alone), (f"cp {options.cp}", fullest)):
        yield {
            "case": f"llama, hidden {WIDTHS[device.type]['width']}, {options.layers} layers, {options.tokens} tokens",
            "name": name,
            **found,
            "kept_ratio": found["kept_bytes"] / alone["kept_bytes"],
            "peak_ratio": found["peak_bytes"] / alone["peak_bytes"],
        }
