"""The gated delta rule over packed documents, in Triton. `rule_torch` is its twin and documents it.

On a GPU the inputs must have 16 bits. Nothing is added atomically, so a step repeats bit for bit.

No matmul here has more than 32 rows, which keeps Triton from using Hopper's `wgmma` instructions. The assembler that
Triton ships miscompiles those in kernels of this kind, for some sizes and not others, and the gradients are then wrong
with no error (github.com/triton-lang/triton/issues/11366, github.com/fla-org/flash-linear-attention/issues/640).
"""

import torch
import triton
from torch import Tensor

from stillhouse.kernels.deltanet import rule_backward_triton as backward_kernels
from stillhouse.kernels.deltanet import rule_forward_triton as forward_kernels
from stillhouse.kernels.deltanet.rule_tiles import FACTORS
from stillhouse.kernels.deltanet.rule_torch import CHUNK, RuleInputs, RuleResult
from stillhouse.kernels.documents import Documents
from stillhouse.kernels.launch import is_hopper, launch

# A program takes ROWS rows of a state in a scan, and elsewhere ROWS tokens of a chunk. It loads STEP features at once.
LAUNCH = {
    "factors": {"num_warps": 4},
    "pairs": {"ROWS": 32, "STEP": 32, "num_warps": 4, "num_stages": 3},
    "solver": {"num_warps": 2},
    "forward scan": {"ROWS": 32, "STAGES": 2, "num_warps": 4},
    "backward scan": {"ROWS": 32, "STAGES": 2, "num_warps": 8},
    "reads": {"ROWS": 32, "STEP": 64, "num_warps": 8, "num_stages": 2},
    "writes": {"ROWS": 32, "STEP": 32, "num_warps": 4, "num_stages": 3},
    "gates": {"BLOCK": 4096, "num_warps": 4},
}
HOPPER_BACKWARD_SCAN = {"ROWS": 32, "STAGES": 3, "num_warps": 8}  # only its shared memory holds a second chunk


def _block(size: int) -> int:
    return max(16, triton.next_power_of_2(size))  # the least that a matmul takes


def _head_sizes(k: Tensor, heads: int) -> dict[str, int]:
    _, key_heads, key_size = k.shape
    return {"KEY_HEADS": key_heads, "HEADS": heads, "KEY_SIZE": key_size, "KEY_BLOCK": _block(key_size)}


def _scan_grid(v: Tensor, documents: Documents, settings: dict[str, int]) -> tuple[int]:
    _, heads, value_size = v.shape
    return (len(documents.lengths) * heads * triton.cdiv(value_size, settings["ROWS"]),)


def _rows_grid(factors: Tensor, settings: dict[str, int]) -> tuple[int]:
    chunks, heads, *_ = factors.shape
    return (chunks * heads * CHUNK // settings["ROWS"],)


def forward(inputs: RuleInputs, documents: Documents, *, needs_grad: bool, needs_states: bool) -> RuleResult:
    q, k, v, log_decay, beta_logit = (x.contiguous() for x in inputs)
    tokens, heads, value_size = v.shape
    state_shape = (heads, value_size, k.shape[2])
    chunks = triton.cdiv(tokens, CHUNK)
    sizes = _head_sizes(k, heads)

    factors = v.new_empty(chunks, heads, FACTORS.value, CHUNK, dtype=torch.float32)
    launch(
        forward_kernels.rule_factors_kernel, (chunks * heads,), q, k, log_decay, documents.positions, factors, tokens,
        **sizes, **LAUNCH["factors"],
    )  # fmt: skip
    scores = v.new_empty(chunks, heads, CHUNK, CHUNK)
    # The system's entries are at most 1. So it is inverted in fp16, which has three more bits than bf16.
    system = torch.empty_like(scores, dtype=torch.float16 if v.dtype == torch.bfloat16 else v.dtype)
    settings = LAUNCH["pairs"]
    launch(
        forward_kernels.rule_pairs_kernel, _rows_grid(factors, settings), q, k, beta_logit, documents.positions,
        factors, scores, system, tokens, KEY_HEADS=k.shape[1], HEADS=heads, KEY_SIZE=k.shape[2], **settings,
    )  # fmt: skip
    solver = torch.empty_like(scores)
    launch(
        forward_kernels.rule_solver_kernel, (chunks * heads,), system, beta_logit, solver, tokens,
        HEADS=heads, **LAUNCH["solver"],
    )  # fmt: skip

    out = torch.empty_like(v)
    corrections = torch.empty_like(v) if needs_grad else None
    states = v.new_empty(chunks, *state_shape) if needs_grad else None
    last_states = v.new_empty(len(documents.lengths), *state_shape, dtype=torch.float32) if needs_states else None
    settings = LAUNCH["forward scan"]
    launch(
        forward_kernels.rule_forward_scan_kernel, _scan_grid(v, documents, settings), q, k, v, factors, solver, scores,
        documents.cu_seqlens, out, corrections, states, last_states, VALUE_SIZE=value_size, **sizes, **settings,
    )  # fmt: skip
    if corrections is None or states is None:
        return RuleResult(out, last_states, saved=())
    return RuleResult(out, last_states, saved=(q, k, beta_logit, factors, solver, scores, corrections, states))


def _sum_over_groups(by_value_head: Tensor, key_heads: int) -> Tensor:
    if by_value_head.shape[1] == key_heads:
        return by_value_head
    return by_value_head.unflatten(1, (key_heads, -1)).sum(2)


def backward(grad: Tensor, saved: tuple[Tensor, ...], documents: Documents) -> RuleInputs:
    q, k, beta_logit, factors, solver, scores, corrections, states = saved
    grad = grad.contiguous()
    tokens, heads, value_size = grad.shape
    _, key_heads, key_size = k.shape
    chunks = len(states)
    sizes = _head_sizes(k, heads) | {"VALUE_SIZE": value_size}

    grad_v = torch.empty_like(grad)
    grad_states = torch.empty_like(states)
    settings = HOPPER_BACKWARD_SCAN if is_hopper(grad.device) else LAUNCH["backward scan"]
    launch(
        backward_kernels.rule_backward_scan_kernel, _scan_grid(grad, documents, settings), grad, q, k, factors, solver,
        scores, documents.cu_seqlens, grad_v, grad_states, tokens, **sizes, **settings,
    )  # fmt: skip

    grad_q = q.new_empty(tokens, heads, key_size)
    grad_k = torch.empty_like(grad_q)
    terms = factors.new_empty(chunks, heads, backward_kernels.TERMS.value, CHUNK)
    settings = LAUNCH["reads"]
    launch(
        backward_kernels.rule_reads_kernel, _rows_grid(factors, settings), grad, grad_v, q, k, factors,
        corrections, states, documents.positions, grad_q, grad_k, terms, tokens, **sizes, **settings,
    )  # fmt: skip
    settings = LAUNCH["writes"]
    launch(
        backward_kernels.rule_writes_kernel, _rows_grid(factors, settings), grad, grad_v, q, k, factors,
        corrections, grad_states, documents.positions, grad_k, terms, tokens, **sizes, **settings,
    )  # fmt: skip

    grad_log_decay = torch.empty_like(beta_logit)
    grad_beta_logit = torch.empty_like(beta_logit)
    launch(
        backward_kernels.rule_gates_kernel, (chunks * heads,), terms, factors, states, grad_states, beta_logit,
        documents.positions, grad_log_decay, grad_beta_logit, tokens, HEADS=heads, STATE_SIZE=value_size * key_size,
        **LAUNCH["gates"],
    )  # fmt: skip
    grad_q, grad_k = (_sum_over_groups(x, key_heads) for x in (grad_q, grad_k))
    return RuleInputs(grad_q, grad_k, grad_v, grad_log_decay, grad_beta_logit)
