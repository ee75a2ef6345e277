"""Memory and time of the decoder's forward and backward under each recompute and offload flag."""

import argparse
from functools import partial

import torch

from stillhouse.core.config.schema import RECOMPUTE_PARTS
from stillhouse.core.model.batch import pack_documents
from stillhouse.core.utils.device import OffloadStream
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.harness import Options, Row, Rows, Work, time_in_turns
from stillhouse.tools.benchmarks.measure import peak_bytes, retained_bytes
from stillhouse.tools.benchmarks.models import MODELS, bare_model

VOCAB = 256  # small, because the head is not run
FLAGS = ["none", *RECOMPUTE_PARTS, "norm + mlp_act", "offload", "layer + offload"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default={"cpu": 1024, "cuda": 8192}, help="in two documents: %(default)s")


def forward_backward(forward: Work) -> None:
    hidden = forward()
    hidden.backward(hidden.detach())


def activation_bytes(forward: Work, device: torch.device) -> Row:
    """Returns the bytes that `forward` keeps for backward, and the peak during both."""
    kept = retained_bytes(forward, device)
    return {"kept_bytes": kept, "peak_bytes": peak_bytes(partial(forward_backward, forward), device)}


def run(options: Options) -> Rows:
    device = options.device
    model = bare_model(MODELS[device.type], Mesh(device), depth=options.layers, vocab=VOCAB)
    document_length = max(1, options.tokens // 2)
    pack = pack_documents([document_length] * 2, model.mesh)
    ids = torch.randint(VOCAB, (2 * document_length,), device=device)
    host_link = OffloadStream(device)

    def forward(flags: str) -> torch.Tensor:
        model.recompute = flags.split(" + ")
        model.offload_stream = host_link if "offload" in flags else None
        return model.forward(0, ids, pack)

    works = {flags: partial(forward_backward, partial(forward, flags)) for flags in FLAGS}
    timings = time_in_turns(works, device, options.repeats)
    for flags, timing in timings.items():
        yield {
            "case": f"{options.layers} layers of {MODELS[device.type]}, {len(ids)} tokens",
            "name": flags,
            **activation_bytes(partial(forward, flags), device),
            "seconds": timing.median,
            "ratio_to_none": timing.ratio_to(timings["none"]),
        }
