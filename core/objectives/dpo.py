"""Direct preference optimization (Rafailov et al. 2023, arXiv 2305.18290).

A step's samples come in pairs: step index 2i is row i's chosen answer, and 2i + 1 its rejected one. A pair's
*log-ratio* is log(policy / reference) of the chosen answer, less that of the rejected one.
"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.batch import to_mesh_device
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.objectives.interface import LossBatch, Term, TermResult
from stillhouse.core.objectives.objective import label_logprobs
from stillhouse.parallel.mesh import Mesh


def _signed(values: Tensor, is_chosen: Tensor) -> Tensor:
    return torch.where(is_chosen, values, -values)


def _sum_by_pair(values: Tensor, pair_indices: Tensor, max_pairs: int) -> Tensor:
    """Returns the sums `[max_pairs]`, in float64, so that the order in which a GPU adds makes no difference."""
    return values.new_zeros(max_pairs, dtype=torch.float64).index_add_(0, pair_indices, values.detach().double())


def dpo(
    logprobs: Tensor,
    reference_logprobs: Tensor,
    is_chosen: Tensor,
    pair_tokens: Tensor,
    opens_pair: Tensor,
    pair_log_ratios: Tensor | None = None,
    *,
    beta: float,
) -> TermResult:
    """A pair's loss is `-log sigmoid(beta * log-ratio)`. Each of its `pair_tokens` tokens carries an equal share.

    Its metrics go whole on the one token that `opens_pair` marks, which keeps the accuracy an exact count.
    `pair_log_ratios` are given if this call may lack some of a pair's tokens.
    """
    token_log_ratios = _signed(logprobs - reference_logprobs, is_chosen)
    if pair_log_ratios is None:
        pairs = opens_pair.cumsum(0) - 1  # [tokens]; there are fewer pairs than tokens
        pair_log_ratios = _sum_by_pair(token_log_ratios, pairs, len(pairs))[pairs].to(logprobs.dtype)
    # This is zero, with a gradient. It gives each token its own part of its pair's gradient, undivided, and needs
    # none of the pair's other tokens.
    own_gradient = (token_log_ratios - token_log_ratios.detach()) * pair_tokens
    margins = beta * (pair_log_ratios + own_gradient)
    metrics = {"dpo_margin": margins * opens_pair, "dpo_accuracy": (margins > 0) & opens_pair}
    return -F.logsigmoid(margins) / pair_tokens, metrics


def dpo_term(weight: float, beta: float) -> Term:
    metrics = ("dpo_margin", "dpo_accuracy")
    return Term("dpo_loss", partial(dpo, beta=beta), weight, metrics, count="pairs", grad_size=beta)


def pair_counts(target_counts: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each sample's part of the counts `pairs` and `chosen_tokens`."""
    by_pair = target_counts.reshape(-1, 2)  # [pairs, chosen and rejected]
    return {"pairs": (by_pair / by_pair.sum(1, keepdims=True)).flatten(), "chosen_tokens": (by_pair * [1, 0]).flatten()}


def with_pair_tensors(batches: list[LossBatch], target_counts: np.ndarray, mesh: Mesh) -> list[LossBatch]:
    """Adds what `dpo` needs to know about each token's pair. Both samples of a pair are on one data-parallel rank."""
    if not mesh.is_last_stage:
        return batches
    tokens_by_pair = target_counts.reshape(-1, 2).sum(1)

    def with_tensors(loss_batch: LossBatch) -> LossBatch:
        batch = loss_batch.batch
        step_indices = np.repeat(np.array(batch.step_indices, np.int64), batch.target_counts)  # [targets]
        is_chosen = step_indices % 2 == 0
        opens_sample = np.diff(step_indices, prepend=-1) != 0
        return loss_batch.with_tensors(
            is_chosen=to_mesh_device(is_chosen, mesh, torch.bool),
            opens_pair=to_mesh_device(is_chosen & opens_sample, mesh, torch.bool),
            pair_indices=to_mesh_device(step_indices // 2, mesh),
            pair_tokens=to_mesh_device(tokens_by_pair[step_indices // 2], mesh, torch.float32),
        )

    return [with_tensors(batch) for batch in batches]


def with_pair_log_ratios(batches: list[LossBatch], pairs: int, policy: Transformer) -> list[LossBatch]:
    """Adds each pair's log-ratio, for a step in which a pair is longer than a micro-batch.

    One answer's gradient depends on the other's log-probability, and they are never in memory together. So a
    forward pass without gradients comes first. It draws the same dropout masks as the one that follows.
    """
    policy_logprobs = label_logprobs(policy, [batch.batch for batch in batches], temperature=1.0)
    if not policy.mesh.is_last_stage:
        return batches
    log_ratios = torch.zeros(pairs, dtype=torch.float64, device=policy.mesh.device)
    for batch, logprobs in zip(batches, policy_logprobs, strict=True):
        token_log_ratios = _signed(logprobs - batch.tensors["reference_logprobs"], batch.tensors["is_chosen"])
        log_ratios += _sum_by_pair(token_log_ratios, batch.tensors["pair_indices"], pairs)
    return [batch.with_tensors(pair_log_ratios=log_ratios[batch.tensors["pair_indices"]].float()) for batch in batches]
