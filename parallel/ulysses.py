"""Context parallelism as in DeepSpeed-Ulysses (Jacobs et al., 2023, arXiv:2309.14509).

The ranks of a context-parallel group each hold an equal, consecutive share of a pack's tokens, with all heads. Only a
token mixer looks across tokens. Before it, an all-to-all leaves each rank all tokens of some heads, so that the mixer's
kernel runs unchanged. After it, another all-to-all gives each rank its own tokens back.

    [local tokens, heads, ...]  -- tokens_to_heads -->  [tokens, local heads, ...]  -- heads_to_tokens -->  and back

Each of the two is the other's backward pass. Every member of a group must make the same calls.
"""

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from stillhouse.parallel.collectives import DifferentiableCollective, all_gather, all_to_all, reduce_scatter
from stillhouse.parallel.groups import Group


def _to_heads(x: Tensor, cp: Group, shares: Sequence[range]) -> Tensor:
    local_tokens, _, *features = x.shape
    per_head = local_tokens * math.prod(features)
    local_heads = len(shares[cp.index])
    send_counts = [len(share) * per_head for share in shares]
    outgoing = x.new_empty(sum(send_counts))
    for share, message in zip(shares, outgoing.split(send_counts), strict=True):
        message.view(local_tokens, len(share), *features).copy_(x[:, share.start : share.stop])
    incoming = all_to_all(outgoing, send_counts, [local_heads * per_head] * cp.size, cp)
    return incoming.view(cp.size * local_tokens, local_heads, *features)


def _to_tokens(x: Tensor, cp: Group, shares: Sequence[range]) -> Tensor:
    tokens, local_heads, *features = x.shape
    local_tokens = tokens // cp.size
    per_head = local_tokens * math.prod(features)
    receive_counts = [len(share) * per_head for share in shares]
    incoming = all_to_all(x.flatten(), [local_heads * per_head] * cp.size, receive_counts, cp)
    out = x.new_zeros(local_tokens, max(share.stop for share in shares), *features)
    for share, message in zip(shares, incoming.split(receive_counts), strict=True):
        # Added, because the gradient of a head that several ranks read comes in several parts.
        out[:, share.start : share.stop] += message.view(local_tokens, len(share), *features)
    return out


def tokens_to_heads(x: Tensor, shares: Sequence[range], cp: Group) -> Tensor:
    """Exchanges `[local tokens, heads, ...]` for `[tokens, local heads, ...]`.

    `shares` are each rank's heads. They may differ in size and may overlap, and together they cover all heads.
    """
    return DifferentiableCollective.apply(x, cp, partial(_to_heads, shares=shares), partial(_to_tokens, shares=shares))


def heads_to_tokens(x: Tensor, shares: Sequence[range], cp: Group) -> Tensor:
    """Exchanges `[tokens, local heads, ...]` for `[local tokens, heads, ...]`. A rank's share may be empty."""
    return DifferentiableCollective.apply(x, cp, partial(_to_tokens, shares=shares), partial(_to_heads, shares=shares))


def gather_tokens(x: Tensor, cp: Group) -> Tensor:
    """Gathers `[local tokens, ...]` into `[tokens, ...]`."""
    return DifferentiableCollective.apply(x, cp, all_gather, reduce_scatter)
