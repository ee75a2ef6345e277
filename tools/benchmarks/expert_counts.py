"""Counts what a mixture of experts asks of a GPU outside its matmuls, part by part, for `stillhouse bench counts`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.model.attention_paths import PATHS
from stillhouse.core.model.batch import pack_documents
from stillhouse.core.model.context import Context
from stillhouse.core.model.experts import MixtureOfExperts
from stillhouse.core.model.pack import Routing
from stillhouse.core.model.recompute import SavedTensors
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.dispatch import plan_dispatch
from stillhouse.tools.benchmarks.tally import Counter


def _count_passes(forward: Callable[[], list[Tensor]], inputs: list[Tensor], tokens: int) -> dict[str, Any]:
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
        "host_syncs": forward_tally.syncs + backward_tally.syncs,
    }


def _training_context(model: Transformer, tokens: int) -> Context:
    """Returns the context of one document, for which both router losses are taken."""
    routing = Routing(torch.ones(1, device=model.mesh.device), real_tokens=tokens, balance_scale=1.0, z_scale=1.0)
    return Context(
        pack=replace(pack_documents([tokens], model.mesh), routing=routing),
        rope_tables={},
        attend=PATHS[model.attention_path],
        saved_tensors=SavedTensors(),
        kernels=model.kernels,
    )


def expert_rows(name: str, model: Transformer, tokens: int) -> Iterator[dict[str, Any]]:
    """Yields a row for each part of the first layer with experts, if the model on the meta device has one."""
    blocks = (layer.feed_forward for chunk in model.chunks.values() for layer in chunk.layers)
    mixture = next((block for block in blocks if isinstance(block, MixtureOfExperts)), None)
    if mixture is None:
        return
    spec = mixture.spec
    empty = partial(torch.empty, device=model.mesh.device, dtype=model.dtype, requires_grad=True)
    x = empty(tokens, model.spec.hidden)
    chosen = empty(tokens, spec.per_token, dtype=torch.int64, requires_grad=False)
    weights = empty(tokens, spec.per_token, dtype=torch.float32)
    ends = empty(spec.count, dtype=torch.int32, requires_grad=False)
    rows = empty(tokens * spec.per_token, model.spec.hidden)
    features = empty(tokens * spec.per_token, spec.width)
    context = _training_context(model, tokens)

    def route() -> list[Tensor]:
        return [mixture.router(x, context).weights]

    def dispatch_and_combine() -> list[Tensor]:
        plan = plan_dispatch(mixture.dispatch, chosen, weights, spec.count, model.mesh.ep, waves=1)
        plan.send_back(0, plan.receive(0, x))
        return [plan.combine()]

    def project() -> list[Tensor]:
        gate_up = [projection(rows, ends) for projection in mixture.experts.gate_up]
        return [*gate_up, mixture.experts.down(features, ends)]

    case = f"{name}: a layer's experts, outside their matmuls"
    yield {"case": case, "name": "router", **_count_passes(route, [x], tokens)}
    yield {"case": case, "name": "dispatch and combine", **_count_passes(dispatch_and_combine, [x, weights], tokens)}
    yield {"case": case, "name": "projections and biases", **_count_passes(project, [rows, features], tokens)}
