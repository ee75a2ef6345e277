"""Counts one part of a layer on its own, for `stillhouse bench counts`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.model.attention.paths import PATHS
from stillhouse.core.model.batch import ForwardContext, Routing, pack_documents
from stillhouse.core.model.memory.recompute import SavedTensors
from stillhouse.core.model.transformer import Transformer
from stillhouse.tools.benchmarks.tally import Counter


def count_passes(forward: Callable[[], list[Tensor]], inputs: list[Tensor], tokens: int) -> dict[str, Any]:
    """Counts `forward`, and then backward from its results to `inputs` and the weights."""
    results: list[Tensor] = []
    counter = Counter()
    forward_tally = counter.count(lambda: results.extend(forward()))
    grads = [torch.empty_like(result) for result in results]
    backward_tally = counter.count(lambda: torch.autograd.grad(results, inputs, grads))
    return {
        "kernels": forward_tally.kernels + backward_tally.kernels,
        "forward_bytes_per_token": forward_tally.moved_bytes // tokens,
        "backward_bytes_per_token": backward_tally.moved_bytes // tokens,
        "bytes_per_token": (forward_tally.moved_bytes + backward_tally.moved_bytes) // tokens,
        "host_syncs": forward_tally.syncs + backward_tally.syncs,
    }


def training_context(model: Transformer, tokens: int) -> ForwardContext:
    """Returns the context of one document, for which both router losses are taken."""
    routing = Routing(torch.ones(1, device=model.mesh.device), real_tokens=tokens, balance_scale=1.0, z_scale=1.0)
    return ForwardContext(
        pack=replace(pack_documents([tokens], model.mesh), routing=routing),
        rope_tables={},
        attend=PATHS[model.attention_path],
        saved_tensors=SavedTensors(),
        kernels=model.kernels,
    )
