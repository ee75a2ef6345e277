"""The gated delta rule over packed documents: fla-core's kernels, and a chunked PyTorch twin.

Per head, with q and k of unit length: `S = exp(g) * S`, then `S += beta * k (v - S.T k).T`, and the output is
`S.T q / sqrt(key size)`. q, k and v are `[tokens, heads, size]`; g and beta are `[tokens, heads]`.
Each function returns the outputs, and each document's last state `[documents, heads, key size, value size]`.
"""

import torch
from torch import Tensor

from stillhouse.kernels.matmul import wide_dtype

CHUNK = 64


def _prepared(q: Tensor, k: Tensor, *others: Tensor) -> list[Tensor]:
    q, k, *rest = (x.to(wide_dtype(q.dtype)) for x in (q, k, *others))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    return [q * q.shape[-1] ** -0.5, k, *rest]


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Heads come first here. Each token's correction depends on the earlier ones', which is a triangular system."""
    total = g.cumsum(1)
    decay = (total - total.mT).tril().exp().tril()  # the first tril keeps exp from overflowing
    wanted = beta * (v - total.exp() * (k @ state))
    corrections = torch.linalg.solve_triangular(beta * decay * (k @ k.mT), wanted, upper=False, unitriangular=True)
    out = total.exp() * (q @ state) + (decay * (q @ k.mT)) @ corrections
    return out, total[:, -1:].exp() * state + (k * (total[:, -1:] - total).exp()).mT @ corrections


def chunked(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, lengths: list[int], _: Tensor
) -> tuple[Tensor, Tensor]:
    inputs, outs, states = _prepared(q, k, v, g[..., None], beta[..., None]), [], []
    for document in zip(*(x.transpose(0, 1).split(lengths, 1) for x in inputs), strict=True):
        state = inputs[0].new_zeros(k.shape[1], k.shape[2], v.shape[2])
        for chunk in zip(*(x.split(CHUNK, 1) for x in document), strict=True):
            out, state = _chunk(state, *chunk)
            outs.append(out)
        states.append(state.detach())
    return torch.cat(outs, 1).transpose(0, 1).to(v.dtype), torch.stack(states)


def through_fla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, lengths: list[int], cumulative: Tensor
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    bounds = {"cu_seqlens": cumulative.long(), "cu_seqlens_cpu": torch.tensor([0, *lengths]).cumsum(0)}
    batched = (x[None].contiguous() for x in (q, k, v, g, beta))
    out, states = chunk_gated_delta_rule(*batched, output_final_state=True, use_qk_l2norm_in_kernel=True, **bounds)
    return out[0], states


def one_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """A token for each row of `state`, which is updated in place."""
    wide_q, wide_k, wide_v, g, beta = (x[:, :, None] for x in _prepared(q, k, v, g[..., None], beta[..., None]))
    state.mul_(g.exp()).addcmul_(wide_k.mT, beta * (wide_v - wide_k @ state))
    return (wide_q @ state)[:, :, 0].to(v.dtype)
