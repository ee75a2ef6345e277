"""Runs a token mixer on a pack whose tokens are split over context-parallel ranks. See `parallel/ulysses.py`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stillhouse.core.model.attention.branches import attend_over_branches
from stillhouse.core.model.batch import ForwardContext
from stillhouse.core.model.layout import HeadShare, split_heads
from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.parallel.groups import Group
from stillhouse.parallel.ulysses import gather_tokens, heads_to_tokens, tokens_to_heads

# A rank that is left without a head runs the first one too, and its result is dropped. It would be idle otherwise, and
# this way all ranks have the same autograd graph, and so make the same collectives in backward and in a recompute.
SPARE_HEAD = HeadShare(queries=range(1), kv=range(1))


class _HeadPlan(NamedTuple):
    """Lists three ranges of heads for each context-parallel rank."""

    queries: Sequence[range]  # those that it computes
    kv: Sequence[range]  # those that its queries read
    results: Sequence[range]  # those that it sends back


@cache
def _plan_heads(heads: int, kv_heads: int, ranks: int) -> _HeadPlan:
    shares = split_heads(heads, kv_heads, ranks)
    computed = [share if share.queries else SPARE_HEAD for share in shares]
    return _HeadPlan(
        queries=[share.queries for share in computed],
        kv=[share.kv for share in computed],
        results=[share.queries for share in shares],
    )


def _return_results(out: Tensor, plan: _HeadPlan, cp: Group) -> Tensor:
    return heads_to_tokens(out if plan.results[cp.index] else out[:, :0], plan.results, cp)


class _RestoreInputs(torch.autograd.Function):
    """Asks for a kernel's recomputed inputs just before its backward pass.

    Which of them the kernel itself saves can depend on a rank's heads, and all ranks must repeat the same exchanges.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *(None for _ in ctx.saved_tensors)


def _exchange_qkv(plan: _HeadPlan, cp: Group, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    return tokens_to_heads(q, plan.queries, cp), tokens_to_heads(k, plan.kv, cp), tokens_to_heads(v, plan.kv, cp)


def attend_over_pack(
    context: ForwardContext, q: Tensor, k: Tensor, v: Tensor, scores: ScoreSettings, site: str
) -> Tensor:
    """Attends from this rank's tokens to all ranks'. q, k, v and the result are `[local tokens, heads, features]`."""
    pack = context.pack
    cp = pack.cp
    if cp.size == 1:
        return attend_over_branches(context, q, k, v, scores, site)
    if scores.dropout and pack.mode.seed is not None:
        # A kernel draws one mask for all the heads of a call. To draw that of one process, each rank runs them all.
        q, k, v = (gather_tokens(heads, cp) for heads in (q, k, v))
        return pack.local(attend_over_branches(context, q, k, v, scores, site)).clone()

    plan = _plan_heads(q.shape[1], k.shape[1], cp.size)
    if scores.sinks is not None:
        local_heads = plan.queries[cp.index]
        scores = replace(scores, sinks=scores.sinks[local_heads.start : local_heads.stop])
    # What attention keeps for backward is the exchanged q, k and v, so it is those that `attn_up_proj` must drop.
    q, k, v = context.saved_tensors.run("attn_up_proj", partial(_exchange_qkv, plan, cp), q, k, v)
    out = attend_over_branches(context, q, k, v, scores, site)
    if context.saved_tensors.recomputes("attn_up_proj"):
        out = _RestoreInputs.apply(out, q, k, v)
    return _return_results(out, plan, cp)


def mix_over_pack(
    mix: Callable[..., Tensor], by_kv_head: Sequence[Tensor], by_head: Sequence[Tensor], cp: Group
) -> Tensor:
    """Runs a recurrent mixer on all ranks' tokens. Its inputs, and the result, are `[local tokens, heads, ...]`.

    `mix` gets this rank's `HeadShare`, then the inputs that groups of heads share, and then each head's own.
    """
    plan = _plan_heads(by_head[0].shape[1], by_kv_head[0].shape[1], cp.size)
    shared = [tokens_to_heads(x, plan.kv, cp) for x in by_kv_head]
    own = [tokens_to_heads(x, plan.queries, cp) for x in by_head]
    out = mix(HeadShare(queries=plan.queries[cp.index], kv=plan.kv[cp.index]), *shared, *own)
    return _return_results(out, plan, cp)
