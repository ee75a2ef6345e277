"""Checks an attention path against the plain formula in float64."""

from dataclasses import replace

import torch

from stillhouse.core.model.attention.paths import PATHS
from stillhouse.kernels.attention.inputs import ScoreSettings
from stillhouse.kernels.documents import Queries
from tests.support.models import make_pack
from tests.support.precision import assert_as_precise_as_pytorch, relative_error

LENGTHS = [150, 1, 37]


def formula(q, k, v, bounds, scale, left, cap, causal=True, sinks=None, with_lse=False, query_bounds=None):
    """Attention over the whole pack with one mask. `left` is how many earlier tokens each one sees.

    With `query_bounds`, the queries are those of each document's last tokens.
    """
    index = torch.arange(len(k), device=q.device)
    document = torch.bucketize(index, bounds, right=True)
    has_query = slice(None)
    if query_bounds is not None:
        has_query = index >= (bounds[1:] - query_bounds.diff())[document - 1]
    distance = index[has_query, None] - index
    mask = (
        (document[has_query, None] == document)
        & ((distance >= 0) | (not causal))
        & (distance <= (len(k) if left < 0 else left))
    )
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * scale
    scores = cap * torch.tanh(scores / cap) if cap else scores
    scores = scores.masked_fill(~mask, -torch.inf)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1) if sinks is None else (scores - lse.logaddexp(sinks[:, None])[..., None]).exp()
    out = torch.einsum("hij,jhd->ihd", weights, v)
    return FlashBackward.apply(scores, v, out.detach(), lse.detach()) if with_lse else out


class FlashBackward(torch.autograd.Function):
    """As the kernels do, takes its gradients from its saved output and log-sum-exp, and has none for the latter."""

    @staticmethod
    def forward(ctx, scores, v, out, lse):
        out = out.clone()
        ctx.save_for_backward(scores, v, out, lse)
        return out, lse.clone()

    @staticmethod
    def backward(ctx, grad, _):
        scores, v, out, lse = ctx.saved_tensors
        weights = (scores - lse[..., None]).exp()
        grad_scores = weights * (torch.einsum("ihd,jhd->hij", grad, v) - (grad * out).sum(2).T[..., None])
        return grad_scores, torch.einsum("hij,ihd->jhd", weights, grad), None, None


def check_path(
    path, window, cap, device="cpu", dtype=torch.float32, lengths=LENGTHS, causal=True, sinks=False,
    heads=(4, 2), dims=(64, 64), queries=None,
):  # fmt: skip
    """Compares the output and all gradients, and returns them. `heads` are those of q and k, and `dims` of k and v.

    `queries` are how many of each document's last tokens have one.
    """
    torch.manual_seed(0)
    pack = replace(make_pack(lengths, device), causal=causal)
    if queries:
        pack.last_queries = Queries(queries, make_pack(queries, device).cu_seqlens)
    query_heads, kv_heads = heads
    head_dim, value_dim = dims
    scale = 1.6 / head_dim**0.5
    shapes = [(query_heads + kv_heads, head_dim), (kv_heads, value_dim), (query_heads, value_dim)]
    qk, v, upstream = (torch.randn(sum(lengths), *shape, device=device).to(dtype) for shape in shapes)
    inputs = [*qk.split(heads, 1), v]  # strided, as in the model
    inputs[0], upstream = (x[: sum(pack.queries.lengths)] for x in (inputs[0], upstream))
    if sinks:
        inputs.append(torch.linspace(-2, 6, query_heads, device=device).round())

    def output_and_gradients(attend, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = attend(*leaves)
        return [out, *torch.autograd.grad(out, leaves, upstream.to(dtype))]

    def through_path(q, k, v, sinks=None):
        return PATHS[path](q, k, v, pack, ScoreSettings(scale, window, cap, sinks=sinks))

    def through_formula(q, k, v, sinks=None):
        left = -1 if window is None else window - 1
        return formula(q, k, v, pack.cu_seqlens.long(), scale, left, cap, causal, sinks, False, pack.queries.cu_seqlens)

    ours = output_and_gradients(through_path, dtype)
    exact = output_and_gradients(through_formula, torch.float64)
    if dtype == torch.float32:
        errors = [relative_error(*pair) for pair in zip(ours, exact, strict=True)]
        assert all(error < 1e-5 for error in errors), errors
        return ours
    for results in zip(ours, output_and_gradients(through_formula, dtype), exact, strict=True):
        assert_as_precise_as_pytorch(*results)
    return ours
