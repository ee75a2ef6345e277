"""The fused head: three matrix products per chunk of rows, around a loss that rewrites the logits in place."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from stillhouse.kernels.head.divergence import LossOptions
from stillhouse.kernels.head.policy import POLICY_FIGURES, Policy
from stillhouse.kernels.head.vocabulary import LogitBuffer, VocabShard
from stillhouse.kernels.matmul import add_product, wide_dtype

FIGURES = ("kd", "ce", "teacher_entropy", "teacher_mass", "top1_agreement", "token_accuracy")


class ChunkResult(NamedTuple):
    figures: Tensor  # [figures, rows]: `FIGURES`, then a policy's
    # [rows], if the gradient is these times what the logits now hold. They go into the matmuls' small operands,
    # which spares a pass over the logits.
    row_factors: Tensor | None


class ChunkLoss(Protocol):
    vocab: VocabShard
    options: LossOptions
    policy: Policy | None

    def __call__(self, logits: Tensor, padded: Tensor, rows: slice, gain: float | None) -> ChunkResult:
        """With a gain, leaves gain times the gradient in `logits`."""


def _gain(options: LossOptions, dtype: torch.dtype) -> float:
    """What the logits' gradient is multiplied by while it is stored in their dtype.

    A typical entry is 1 / V, which is subnormal in fp16; the largest are about 1 for unit weights.
    """
    size = abs(options.kd_weight) * options.temperature + abs(options.ce_weight) + abs(options.policy_weight)
    return 256 / size if dtype == torch.float16 and size else 1.0


@torch.no_grad()
def run_head(
    hidden: Tensor,
    loss: ChunkLoss,
    *,
    token_weights: Tensor | None = None,
    grad_scale: float = 1.0,
    grad_hidden: Tensor | None = None,
    grad_weight: Tensor | None = None,
    overwrite_grad_weight: bool = False,
) -> Tensor:
    """Returns the weighted sums of `FIGURES`, and fills whichever fp32 gradient buffers are given.

    `grad_hidden` is overwritten with this vocabulary shard's share, which the caller sums over
    ranks; `grad_weight` is added to, and may cover only the last features. Both are multiplied by
    `grad_scale`, in fp32. Token weights pass through the hidden dtype, so the largest should be about 1.
    """
    weight = loss.vocab.weight
    gain = _gain(loss.options, weight.dtype)
    wants_gradient = grad_hidden is not None or grad_weight is not None
    count = len(FIGURES) + (0 if loss.policy is None else len(POLICY_FIGURES))
    sums = hidden.new_zeros(count, dtype=wide_dtype(hidden.dtype))
    buffer = LogitBuffer(loss.vocab, len(hidden))
    for rows in buffer.chunks():
        chunk = hidden[rows]
        logits, padded = buffer.project(chunk)
        figures, row_factors = loss(logits, padded, rows, gain if wants_gradient else None)
        sums += (figures if token_weights is None else figures * token_weights[rows]).sum(1)
        if token_weights is not None:
            row_factors = token_weights[rows] if row_factors is None else row_factors * token_weights[rows]
        if grad_hidden is not None:
            add_product(grad_hidden[rows], logits, weight, alpha=grad_scale / gain, overwrite=True)
            if row_factors is not None:
                grad_hidden[rows] *= row_factors[:, None]
        if grad_weight is not None:
            if row_factors is not None:
                chunk = (chunk * row_factors[:, None]).to(chunk.dtype)
            overwrite = overwrite_grad_weight and rows.start == 0
            add_product(
                grad_weight, logits.T, chunk[:, -grad_weight.shape[1] :], alpha=grad_scale / gain, overwrite=overwrite
            )
    if grad_weight is not None and overwrite_grad_weight and len(hidden) == 0:
        grad_weight.zero_()
    return sums
