"""Counts what a mixture of experts asks of a GPU outside its matmuls, part by part, for `stillhouse bench counts`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.model.moe.experts import MixtureOfExperts
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.dispatch import plan_dispatch
from stillhouse.tools.benchmarks.part_counts import count_passes, training_context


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
    context = training_context(model, tokens)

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
    yield {"case": case, "name": "router", **count_passes(route, [x], tokens)}
    yield {"case": case, "name": "dispatch and combine", **count_passes(dispatch_and_combine, [x, weights], tokens)}
    yield {"case": case, "name": "projections and biases", **count_passes(project, [rows, features], tokens)}
