"""Checks and normalizes the arguments of the public losses, with no host sync."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.kernels.head.vocabulary import VocabShard
from stillhouse.kernels.matmul import accumulation_dtype

NO_LABEL = -100


def check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def check_ids(name: str, ids: Tensor, vocab: VocabShard, empty: int) -> Tensor:
    """Returns `ids` as int64. On a GPU a stray id trips a device assertion, as it would in `F.cross_entropy`."""
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise ValueError(f"{name} must be integers, not {ids.dtype}")
    ids = ids.long()
    stray = ((ids < 0) & (ids != empty)) | (ids >= vocab.total)
    if not ids.is_cpu:
        torch._assert_async(~stray.any(), f"{name} holds an id outside the vocabulary")
    elif stray.any():
        raise ValueError(f"{name} holds {int(ids[stray][0])}; ids run from 0 to {int(vocab.total) - 1}, or are {empty}")
    return ids


def prepare_projection(
    hidden: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    group: dist.ProcessGroup | None,
    prefix: str = "",
) -> tuple[Tensor, VocabShard]:
    """Casts as `F.linear` would under autocast, and finds where this rank's rows lie in the vocabulary.

    `prefix` goes before the arguments' names in a message.
    """
    if hidden.ndim != 2 or weight.ndim != 2 or hidden.shape[1] != weight.shape[1] or len(weight) == 0:
        raise ValueError(
            f"{prefix}hidden must be [T, D] and {prefix}weight [V, D], not {list(hidden.shape)} and "
            f"{list(weight.shape)}; flatten a batch with hidden.flatten(0, 1)"
        )
    if bias is not None:
        check_shape(f"{prefix}bias", bias, len(weight))
    if isinstance(logit_scale, Tensor) or not 0 < logit_scale < math.inf:
        raise ValueError(f"{prefix}logit_scale must be a positive Python number, not {logit_scale!r}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"{prefix}softcap must be positive or None, not {softcap}")

    if torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden = hidden.to(dtype)
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    for name, tensor in (("hidden", hidden), ("bias", bias)):
        if tensor is not None and tensor.dtype != weight.dtype:
            raise ValueError(f"{prefix}{name} is {tensor.dtype} but {prefix}weight is {weight.dtype}; cast one of them")

    vocab = VocabShard(weight, 0, len(weight), group, softcap, bias, logit_scale)
    if group is None:
        return hidden, vocab
    widths = vocab.all_gather(torch.full((1,), len(weight), device=weight.device))  # [ranks, 1]
    return hidden, replace(vocab, start=widths[: group.rank()].sum(), total=widths.sum())


class Rows(NamedTuple):
    hidden: Tensor  # [T, D]
    labels: Tensor | None  # [T]
    token_weights: Tensor  # [T]


def prepare_rows(
    hidden: Tensor, vocab: VocabShard, labels: Tensor | None, token_weights: Tensor | None, ce_weight: float
) -> Rows:
    """Rows of weight 0 are cleared, so the caller's may hold anything."""
    if labels is not None:
        check_shape("labels", labels, len(hidden))
    elif ce_weight != 0:
        raise ValueError("Cross-entropy needs labels: pass them, or set ce_weight=0")
    if token_weights is None:
        token_weights = hidden.new_ones(len(hidden)) if labels is None else labels != NO_LABEL
    check_shape("token_weights", token_weights, len(hidden))
    if token_weights.requires_grad and torch.is_grad_enabled():
        raise ValueError("token_weights get no gradient; detach them")
    unused = token_weights == 0
    if labels is not None:
        labels = check_ids("labels", labels.masked_fill(unused, NO_LABEL), vocab, empty=NO_LABEL)
    return Rows(hidden.masked_fill(unused[:, None], 0), labels, token_weights.to(accumulation_dtype(hidden.dtype)))
