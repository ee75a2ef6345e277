"""Runs the head for a loss that must see each sample whole, when context-parallel ranks have shared out the targets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stillhouse.core.model.batch import TargetShare
from stillhouse.kernels.head.chunks import (
    HeadGradients,
    cut_between_groups,
    differentiate,
    linear_loss,
    read_head,
    run_head,
)
from stillhouse.kernels.head.interface import Head, LossFunction
from stillhouse.kernels.head.vocabulary import chunk_rows


def at_least_one_row(values: Tensor) -> Tensor:
    """A rank without targets reads the head on a row of zeros, to learn the shapes of what the others will send."""
    return values if len(values) else values.new_zeros(1, *values.shape[1:])


def run_head_on_split_samples(
    hidden: Tensor,
    head: Head,
    loss_function: LossFunction,
    gradients: HeadGradients | None,
    group_sizes: Sequence[int],
    share: TargetShare,
) -> dict[str, Tensor]:
    """As `run_head`. `hidden` and `head` have this rank's targets, and `loss_function` counts its rows among all.

    The ranks gather the head's small outputs, and each takes the loss of the samples that it has a part of. The logits
    are gone by then, so they are computed again for the gradient: four matmuls.
    """
    if not sum(group_sizes):
        return {}
    local_outputs = read_head(at_least_one_row(hidden), head)
    outputs = {name: share.gather(output[: len(hidden)]) for name, output in local_outputs.items()}
    if not len(hidden):
        return {}
    local_rows = share.rows
    spans = cut_between_groups(group_sizes, chunk_rows(hidden.device))
    spans = [span for span in spans if span.start < local_rows.stop and span.stop > local_rows.start]

    leaves = {name: output.requires_grad_() for name, output in outputs.items() if output.is_floating_point()}
    with torch.set_grad_enabled(gradients is not None):
        losses = [loss_function({name: output[span] for name, output in outputs.items()}, span) for span in spans]
        loss = torch.cat([part.loss for part in losses])
    if gradients is not None:
        grads = differentiate(loss, list(leaves.values()), gain=1.0)
        local_grads = {name: grad[local_rows] for name, grad in zip(leaves, grads, strict=True) if grad is not None}
        run_head(hidden, head, linear_loss(local_grads), gradients)

    within_spans = slice(local_rows.start - spans[0].start, local_rows.stop - spans[0].start)
    by_span = [{"loss": part.loss, **part.metrics} for part in losses]
    return {name: torch.cat([part[name].detach() for part in by_span])[within_spans] for name in by_span[0]}
