"""The gated delta rule (Yang et al., 2024, arXiv:2412.06464) over packed documents, in PyTorch.

`rule_triton` is its twin. Each value head keeps a state S, `[value size, key size]`, which starts a document at zero.
With k scaled to length 1, and q to length `1 / sqrt(key size)`, a token does:

    S = exp(g) * S              forget
    u = beta * (v - S k)        the correction: how far what S recalls for k is from v
    S = S + u k.T
    out = S q

The tokens are taken a chunk at a time (Yang et al., 2024, arXiv:2406.06484). In a chunk, each correction depends on the
earlier ones, which is a triangular system. With tokens as rows, and S the state that the chunk starts from:

    decay[i, j] = what is left at token i of what token j wrote: 0 if j is later, or in another document
    solver = inverse(I + beta * decay * (K K.T), below the diagonal) diag(beta)
    U = solver (V - read * (K S.T))                 read: what is left of S at each token
    O = read * (Q S.T) + (decay * (Q K.T)) U
    S = read[-1] * S + U.T (write * K)              write: the last row of decay

Chunks are cut from the pack, wherever its documents start. So memory follows from the number of tokens alone.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.documents import Documents
from stillhouse.kernels.matmul import accumulation_dtype

CHUNK = 64  # tokens
LENGTH_EPS = 1e-6  # added to the squared length of q and of k
# A smaller decay counts as 0. It is far below rounding, and leads to subnormal numbers, on which a CPU is very slow.
LOG_SMALLEST_DECAY = -40.0


class RuleInputs(NamedTuple):
    """Holds the rule's inputs, or their gradients. Consecutive value heads read the same key head."""

    q: Tensor  # [tokens, key heads, key size]
    k: Tensor  # [tokens, key heads, key size]
    v: Tensor  # [tokens, heads, value size]
    log_decay: Tensor  # [tokens, heads]: g, in fp32
    beta_logit: Tensor  # [tokens, heads], in fp32: beta is its sigmoid


class RuleResult(NamedTuple):
    out: Tensor  # [tokens, heads, value size]
    last_states: Tensor | None  # [documents, heads, value size, key size] in fp32, if they were asked for
    saved: tuple[Tensor, ...]  # what `backward` of the same twin takes, if a gradient is needed


def log_decay_of(step: Tensor, log_rate: Tensor, step_bias: Tensor) -> Tensor:
    """Returns g in fp32, from the projected `step` `[tokens, heads]` and two weights of each head, as in Mamba-2."""
    dtype = accumulation_dtype(step.dtype)
    return -log_rate.to(dtype).exp() * F.softplus(step.to(dtype) + step_bias)


def inputs_that_write(states: Tensor, key_heads: int) -> RuleInputs:
    """Returns tokens `[documents, key size, ...]` that take the rule from zero to these `last_states`.

    Token i has the i-th unit vector as its key, and column i of the state as its value. With beta 1 and no decay, it
    writes that column and changes no other. So neither twin needs an initial state.
    """
    documents, heads, _, key_size = states.shape
    large = 64.0  # as a key's length it hides `LENGTH_EPS`, and as a logit it gives a beta of 1
    keys = large * torch.eye(key_size, device=states.device)[:, None].expand(documents, -1, key_heads, -1)
    no_decay = states.new_zeros(documents, key_size, heads)
    return RuleInputs(q=keys, k=keys, v=states.permute(0, 3, 1, 2), log_decay=no_decay, beta_logit=no_decay + large)


def inverse_length(x: Tensor) -> Tensor:
    """Returns `[..., 1]`: what scales the rows of `x` to length 1."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().add_(LENGTH_EPS).rsqrt_()


def _to_chunks(x: Tensor, heads: int) -> Tensor:
    """Copies `[tokens, heads or key heads, size]` to `[chunks, heads, CHUNK, size]`, in fp32 and padded with 0."""
    tokens, own_heads, size = x.shape
    whole, rest = divmod(tokens, CHUNK)
    shape = (whole + bool(rest), own_heads, heads // own_heads, CHUNK, size)
    chunks = x.new_empty(shape, dtype=accumulation_dtype(x.dtype))
    by_token = chunks.permute(0, 3, 1, 2, 4)
    by_token[:whole] = x[: whole * CHUNK, :, None].unflatten(0, (whole, CHUNK))
    if rest:
        by_token[whole, :rest] = x[whole * CHUNK :, :, None]
        by_token[whole, rest:] = 0
    return chunks.flatten(1, 2)


def _to_tokens(chunks: Tensor, like: Tensor) -> Tensor:
    """Reverses `_to_chunks`, to the dtype and the tokens of `like`."""
    by_token = chunks.transpose(1, 2).to(like.dtype, memory_format=torch.contiguous_format, copy=True)
    return by_token.flatten(0, 1)[: len(like)]


def _exp_where(logs: Tensor, keep: Tensor) -> Tensor:
    keep = keep & (logs > LOG_SMALLEST_DECAY)
    return logs.clamp(LOG_SMALLEST_DECAY, 0).exp_().mul_(keep)


class _Chunks:
    """Holds what forward and backward both work out. Tensors are `[chunks, heads, CHUNK, ...]`."""

    def __init__(self, q: Tensor, k: Tensor, log_decay: Tensor, beta_logit: Tensor, positions: Tensor) -> None:
        heads = log_decay.shape[1]
        self.q = _to_chunks(q, heads)
        self.k = _to_chunks(k, heads)
        self.q_scale = inverse_length(self.q) * q.shape[2] ** -0.5
        self.k_scale = inverse_length(self.k)
        self.q *= self.q_scale
        self.k *= self.k_scale
        self.beta = _to_chunks(beta_logit[..., None], heads).sigmoid_()

        # Each token of padding is a document of its own.
        positions = F.pad(positions, (0, -len(positions) % CHUNK)).view(-1, 1, CHUNK, 1)
        rows = torch.arange(CHUNK, device=q.device)[:, None]
        lag = rows - rows.T
        is_visible = (lag >= 0) & (lag <= positions)  # [chunks, 1, CHUNK, CHUNK]
        self.visible = is_visible.to(self.q.dtype)
        # The sum of g since the start of the chunk, or of the token's document if that is later.
        total = (_to_chunks(log_decay[..., None], heads)[..., 0] @ self.visible[:, 0].mT)[..., None]
        self.decay = _exp_where(total - total.mT, is_visible)
        self.read = _exp_where(total, positions > rows)
        self.write = self.decay[:, :, -1, :, None]
        self.carry = self.read[:, :, -1:]  # what is left of the state at the end of the chunk

    def solver(self) -> Tensor:
        # The decays only scale the rows and the columns of the system, so they can be put in afterwards.
        system = (self.k @ self.k.mT).mul_(self.beta).mul_(self.visible)
        betas = torch.diag_embed(self.beta[..., 0])
        return torch.linalg.solve_triangular(system, betas, upper=False, unitriangular=True).mul_(self.decay)

    def scores(self) -> Tensor:
        return (self.q @ self.k.mT).mul_(self.decay)


def _last_states(chunks: _Chunks, states: Tensor, corrections: Tensor, documents: Documents) -> Tensor:
    last_token = documents.cu_seqlens[1:].long() - 1
    chunk = last_token // CHUNK
    row = last_token % CHUNK
    written_keys = chunks.decay[chunk, :, row, :, None] * chunks.k[chunk]
    return chunks.read[chunk, :, row, None] * states[chunk] + corrections[chunk].mT @ written_keys


def forward(inputs: RuleInputs, documents: Documents, *, needs_grad: bool, needs_states: bool) -> RuleResult:
    q, k, v, log_decay, beta_logit = inputs
    _, heads, value_size = v.shape
    chunks = _Chunks(q, k, log_decay, beta_logit, documents.positions)
    solver = chunks.solver()
    scores = chunks.scores()
    corrections = _to_chunks(v, heads)  # each chunk's values are replaced in their turn
    states = corrections.new_empty(len(corrections), heads, value_size, k.shape[2])  # that each chunk starts from
    states[0] = 0
    for index, state in enumerate(states):
        errors = corrections[index].addcmul(chunks.k[index] @ state.mT, chunks.read[index], value=-1)
        torch.bmm(solver[index], errors, out=corrections[index])
        if index + 1 < len(states):
            carried = torch.mul(state, chunks.carry[index], out=states[index + 1])
            carried.baddbmm_(corrections[index].mT, chunks.k[index] * chunks.write[index])
    out = _to_tokens((scores @ corrections).addcmul_(chunks.q @ states.mT, chunks.read), like=v)
    last_states = _last_states(chunks, states, corrections, documents) if needs_states else None
    saved = (q, k, log_decay, beta_logit, *(x.to(v.dtype) for x in (solver, scores, corrections, states)))
    return RuleResult(out, last_states, saved if needs_grad else ())


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(left, right)[..., None]


def _before_scaling(grad: Tensor, scaled: Tensor, scale: Tensor, along: Tensor, like: Tensor) -> Tensor:
    """Returns the gradient of q or k from that of its scaled form, of which it holds the multiple `along`."""
    grad = grad.addcmul_(scaled, along, value=-1).mul_(scale)
    if grad.shape[1] != like.shape[1]:
        grad = grad.unflatten(1, (like.shape[1], -1)).sum(2)
    return _to_tokens(grad, like)


def backward(grad: Tensor, saved: tuple[Tensor, ...], documents: Documents) -> RuleInputs:
    """Returns the inputs' gradients. A token reads the state twice, with q and with k, and writes once, with k.

    A decay scales what is read after it of what was written before it, and beta scales a write. So the gradients of
    both follow from each read's and each write's part of `x . grad_x`.
    """
    q, k, log_decay, beta_logit, *rest = saved
    chunks = _Chunks(q, k, log_decay, beta_logit, documents.positions)
    solver, scores, corrections, states = (x.to(chunks.q.dtype) for x in rest)
    grad_out = _to_chunks(grad, grad.shape[1])
    grad_v = scores.mT @ grad_out  # until a chunk's turn, this is what its outputs give the corrections' gradient
    grad_states = torch.empty_like(states)  # of the state that each chunk leaves
    grad_states[-1] = 0
    for index in reversed(range(len(states))):
        grad_corrections = grad_v[index].addcmul(chunks.k[index] @ grad_states[index].mT, chunks.write[index])
        torch.bmm(solver[index].mT, grad_corrections, out=grad_v[index])
        if index > 0:
            carried = torch.mul(grad_states[index], chunks.carry[index], out=grad_states[index - 1])
            carried.baddbmm_(grad_out[index].mT, chunks.q[index] * chunks.read[index])
            carried.baddbmm_(grad_v[index].mT, chunks.k[index] * chunks.read[index], alpha=-1)

    grad_scores = grad_out @ corrections.mT
    grad_qk = grad_scores * chunks.decay  # of Q K.T
    grad_kk = (grad_v @ corrections.mT).mul_(chunks.decay).tril_(-1).neg_()  # of K K.T
    grad_q = (grad_out @ states).mul_(chunks.read)
    k_from_state = (grad_v @ states).mul_(-chunks.read)
    k_to_state = (corrections @ grad_states).mul_(chunks.write)

    # The parts of `x . grad_x`. Those inside a chunk are `[reader, writer]`.
    query_pairs = grad_scores.mul_(scores)
    pairs = (chunks.k @ chunks.k.mT).mul_(grad_kk).add_(query_pairs)
    query_state_reads = _dot(grad_q, chunks.q)
    state_reads = query_state_reads + _dot(k_from_state, chunks.k)
    state_writes = _dot(k_to_state, chunks.k)
    query_reads = query_state_reads + query_pairs.sum(3, keepdim=True)
    key_reads = state_reads + pairs.sum(3, keepdim=True) - query_reads
    writes = state_writes + pairs.sum(2)[..., None]

    grad_q.add_(grad_qk @ chunks.k)
    grad_k = k_to_state.add_(k_from_state).add_(grad_qk.mT @ chunks.q).add_((grad_kk + grad_kk.mT) @ chunks.k)
    pairs.tril_(-1)  # nothing decays between a token's write and its own read
    from_later = chunks.visible.mT @ (state_reads + (pairs.sum(3) - pairs.sum(2))[..., None])
    from_earlier = chunks.visible.tril(-1) @ state_writes
    from_carried = chunks.carry * _dot(states.flatten(2), grad_states.flatten(2))[..., None]
    return RuleInputs(
        q=_before_scaling(grad_q, chunks.q, chunks.q_scale, query_reads * q.shape[2], like=q),
        k=_before_scaling(grad_k, chunks.k, chunks.k_scale, key_reads + writes, like=k),
        v=_to_tokens(grad_v, like=grad),
        log_decay=_to_tokens(from_later + from_earlier + from_carried, like=log_decay)[..., 0],
        beta_logit=_to_tokens(writes * (1 - chunks.beta), like=beta_logit)[..., 0],
    )
