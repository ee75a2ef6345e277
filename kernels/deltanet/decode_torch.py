"""One decode step of the convolution and of the delta rule, in PyTorch. `decode_triton` is its twin.

Each row is one token of a sequence, whose states are updated in place, in its slot. What a slot holds from before the
sequence's first token is ignored, so a slot needs no clearing. Inputs may be some columns of a wider tensor.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.deltanet.rule_torch import inverse_length, log_decay_of
from stillhouse.kernels.matmul import upcast


def conv_step(state: Tensor, slots: Tensor, positions: Tensor, x: Tensor, weight: Tensor, silu: bool = True) -> Tensor:
    """Convolves one token of each row, `[rows, features]`. `state`, `[slots, taps - 1, features]`, has those before."""
    lags = torch.arange(weight.shape[1] - 1, -1, -1, device=x.device)
    window = torch.cat([state[slots], x[:, None]], 1)  # [rows, taps, features]
    window.masked_fill_((positions[:, None] < lags)[..., None], 0)
    state[slots] = window[:, 1:]
    total = (upcast(window) * weight.T.contiguous()).sum(1)
    return (F.silu(total) if silu else total).to(x.dtype)


def rule_step(
    state: Tensor,
    slots: Tensor,
    positions: Tensor,
    qkv: Tensor,
    beta_logit: Tensor,
    step: Tensor,
    log_rate: Tensor,
    step_bias: Tensor,
) -> Tensor:
    """Takes the rule of `rule_torch` one token further. Returns `[rows, heads, value size]`.

    `state` is `[slots, heads, value size, key size]` in fp32. `qkv` `[rows, features]` has all of q, then k, then v.
    `beta_logit` and `step` are `[rows, heads]`, and the last three arguments give the decay, by `log_decay_of`.
    """
    rows = len(qkv)
    _, heads, value_size, key_size = state.shape
    qk, v = upcast(qkv).tensor_split([-heads * value_size], dim=1)
    qk = qk.view(rows, 2, -1, 1, 1, key_size)
    q, k = (qk * inverse_length(qk)).unbind(1)  # [rows, key heads, 1, 1, key size]
    by_head = (rows, q.shape[1], -1)  # a key head's value heads are one axis
    decay = log_decay_of(step, log_rate, step_bias).exp_().view(*by_head, 1, 1)
    beta = upcast(beta_logit).sigmoid().view(*by_head, 1, 1)

    own = state.index_select(0, slots).view(*by_head, value_size, key_size)
    own.masked_fill_((positions == 0).view(rows, 1, 1, 1, 1), 0).mul_(decay)
    correction = beta * (v.view(*by_head, value_size, 1) - own @ k.mT)
    own.addcmul_(correction, k)
    state.index_copy_(0, slots, own.flatten(1, 2))
    return (own @ q.mT * key_size**-0.5).view(rows, heads, value_size).to(qkv.dtype)
