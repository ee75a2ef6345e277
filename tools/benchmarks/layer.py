"""The layer kernels, the update, the teacher's top-k and the draw, beside PyTorch, torch.compile and Liger."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.kernels.head.topk import largest
from stillhouse.kernels.layer import ops
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.optim.update_torch import AdamStep
from stillhouse.tools.benchmarks.measure import Work, compute_dtype, median_ratio, skip_reason, time_in_turns


@dataclass(frozen=True)
class LayerSizes:
    tokens: int
    hidden: int
    intermediate: int  # the MLP's width
    head_dim: int
    vocab: int


# Those of SmolLM2-135M, and of Qwen3-1.7B.
SIZES = {
    "cpu": LayerSizes(tokens=2048, hidden=576, intermediate=1536, head_dim=64, vocab=49_152),
    "cuda": LayerSizes(tokens=8192, hidden=2048, intermediate=6144, head_dim=128, vocab=151_936),
}
CALLS = 10  # in each timed round
EPS = 1e-6
NORM = NormSettings(eps=EPS, offset=0.0)

Contenders = dict[str, Callable[..., Any]]


class Operation(NamedTuple):
    """One operation to time. Every contender is called with all the inputs, and uses those that it needs."""

    name: str
    inputs: list[Tensor]  # if the first requires a grad, backward is timed too
    contenders: Contenders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes a while")


def _liger(name: str) -> Any:
    import liger_kernel.ops

    return getattr(liger_kernel.ops, name).apply


def _random(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=compute_dtype(device), requires_grad=True)


def _norm_case(sizes: LayerSizes, device: torch.device) -> Operation:
    kernels = ops.select_kernels("auto", device)

    def pytorch(hidden: Tensor, residual: Tensor, weight: Tensor) -> Any:
        total = hidden + residual
        return total, F.rms_norm(total, weight.shape, weight, EPS)

    def stillhouse(hidden: Tensor, residual: Tensor, weight: Tensor) -> Any:
        return ops.add_rms_norm(hidden, residual, weight, NORM, kernels)

    def liger(hidden: Tensor, residual: Tensor, weight: Tensor) -> Any:
        return _liger("LigerFusedAddRMSNormFunction")(hidden, residual, weight, EPS)

    hidden = _random(device, sizes.tokens, sizes.hidden)
    residual = _random(device, sizes.tokens, sizes.hidden)
    weight = _random(device, sizes.hidden)
    contenders: Contenders = {"pytorch": pytorch, "stillhouse": stillhouse, "liger": liger}
    return Operation("add and RMS norm", [hidden, residual, weight], contenders)


def _rope_case(sizes: LayerSizes, device: torch.device) -> Operation:
    """Gives the others q and k apart, as from separate projections. Ours also copies v's grad into the fused one."""
    kernels = ops.select_kernels("auto", device)
    q_heads = sizes.hidden // sizes.head_dim
    kv_heads = q_heads // 2
    angles = torch.randn(sizes.tokens, sizes.head_dim // 2, device=device)
    rotation = torch.stack([angles.cos(), angles.sin()], 1)  # [tokens, 2, head_dim / 2]
    cos, sin = rotation.repeat(1, 1, 2).to(compute_dtype(device)).unbind(1)  # each [tokens, head_dim]

    def norm_and_rotate(heads: Tensor, weight: Tensor) -> Tensor:
        heads = F.rms_norm(heads, weight.shape, weight, EPS)
        first, second = heads.chunk(2, -1)
        return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    def pytorch(qkv: Tensor, q: Tensor, k: Tensor, weight: Tensor) -> Any:
        return norm_and_rotate(q, weight), norm_and_rotate(k, weight)

    def stillhouse(qkv: Tensor, q: Tensor, k: Tensor, weight: Tensor) -> Any:
        return ops.rope(qkv, kv_heads, rotation, weight, weight, NORM, kernels)

    def liger(qkv: Tensor, q: Tensor, k: Tensor, weight: Tensor) -> Any:
        rms_norm = _liger("LigerRMSNormFunction")
        q = rms_norm(q, weight, EPS).transpose(0, 1)[None]  # [1, heads, tokens, head_dim]
        k = rms_norm(k, weight, EPS).transpose(0, 1)[None]
        return _liger("LigerRopeFunction")(q, k, cos[None], sin[None])

    qkv = _random(device, sizes.tokens, q_heads + 2 * kv_heads, sizes.head_dim)
    q = _random(device, sizes.tokens, q_heads, sizes.head_dim)
    k = _random(device, sizes.tokens, kv_heads, sizes.head_dim)
    weight = _random(device, sizes.head_dim)
    contenders: Contenders = {"pytorch": pytorch, "stillhouse": stillhouse, "liger": liger}
    return Operation("QK-norm and rope", [qkv, q, k, weight], contenders)


def _gate_case(sizes: LayerSizes, device: torch.device) -> Operation:
    kernels = ops.select_kernels("auto", device)
    gate_up = _random(device, sizes.tokens, 2 * sizes.intermediate)
    gate = _random(device, sizes.tokens, sizes.intermediate)
    up = _random(device, sizes.tokens, sizes.intermediate)
    contenders = {
        "pytorch": lambda gate_up, gate, up: [F.silu(gate) * up],
        "stillhouse": lambda gate_up, gate, up: [ops.gated(gate_up, "silu", kernels)],
        "liger": lambda gate_up, gate, up: [_liger("LigerSiLUMulFunction")(gate, up)],
    }
    return Operation("gated SiLU", [gate_up, gate, up], contenders)


def _plain_adamw(master: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, rounded: Tensor) -> None:
    """Takes step 5 of AdamW (Loshchilov and Hutter, 2019, arXiv:1711.05101), with the settings of `_adamw_case`."""
    exp_avg_sq.mul_(0.95).addcmul_(grad, grad, value=0.05)
    denominator = exp_avg_sq.sqrt().div_(0.476).add_(1e-8)  # 0.476 is sqrt(1 - 0.95**5)
    master.mul_(0.9999)  # 1 - lr * weight_decay
    exp_avg.lerp_(grad, 0.1)
    master.addcdiv_(exp_avg, denominator, value=-2.4e-3)  # -lr / (1 - 0.9**5)
    rounded.copy_(master)


def _adamw_case(sizes: LayerSizes, device: torch.device) -> Operation:
    step = AdamStep(number=5, lr=1e-3, weight_decay=0.1, beta1=0.9, beta2=0.95, eps=1e-8, grad_scale=1.0)
    fused_update = select_twin("optim.update", "torch", device).adamw_update
    update = select_twin("optim.update", "auto", device).adamw_update
    master, grad, exp_avg, exp_avg_sq = (torch.rand(sizes.tokens * sizes.hidden * 2, device=device) for _ in range(4))
    contenders: Contenders = {
        "pytorch": _plain_adamw,
        "pytorch-fused": lambda *tensors: fused_update(*tensors, step),
        "stillhouse": lambda *tensors: update(*tensors, step),
    }
    return Operation("AdamW, with rounding to bf16", [master, grad, exp_avg, exp_avg_sq, master.bfloat16()], contenders)


def _topk_case(sizes: LayerSizes, device: torch.device) -> Operation:
    passes = select_twin("head.passes", "auto", device)
    logits = _random(device, sizes.tokens // 4, sizes.vocab).detach()
    contenders = {
        "pytorch": lambda logits: logits.topk(64, sorted=False),
        "stillhouse": lambda logits: largest(logits, 64, passes),
    }
    return Operation("top 64", [logits], contenders)


def _plain_draw(logits: Tensor, top_p: float) -> Tensor:
    probabilities = logits.float().softmax(1)  # [rows, vocab]
    if top_p == 1:
        return probabilities.multinomial(1)
    ranked, ids = probabilities.sort(1, descending=True)
    outside_nucleus = ranked.cumsum(1) - ranked >= top_p
    return ids.gather(1, ranked.masked_fill(outside_nucleus, 0).multinomial(1))


def _draw_cases(sizes: LayerSizes, device: torch.device) -> Iterator[Operation]:
    rows = max(1, sizes.tokens // 32)
    logits = 3 * _random(device, rows, sizes.vocab).detach()
    uniforms = torch.rand(rows, dtype=torch.float64, device=device)
    draw = select_twin("decode.draw", "auto", device).draw
    for name, top_p in (("draw", 1.0), ("draw with top-p", 0.9)):
        contenders: Contenders = {
            "pytorch": partial(_plain_draw, top_p=top_p),
            "stillhouse": partial(draw, uniforms=uniforms, params=SamplingParams(top_p=top_p), softcap=None),
        }
        yield Operation(f"{name}, for a 32nd of the tokens", [logits], contenders)


def _cases(sizes: LayerSizes, device: torch.device) -> Iterator[Operation]:
    """Yields the operations one by one, so that their inputs are not all in memory at once."""
    for make_case in (_norm_case, _rope_case, _gate_case, _adamw_case, _topk_case):
        yield make_case(sizes, device)
    yield from _draw_cases(sizes, device)


def _work(function: Callable[..., Any], inputs: list[Tensor]) -> Work:
    def work() -> None:
        for _ in range(CALLS):
            outputs = function(*inputs)
            if inputs[0].requires_grad:
                grad_outputs = [output.detach() for output in outputs]
                torch.autograd.grad(list(outputs), inputs, grad_outputs, allow_unused=True)

    return work


def _compare(case: Operation, arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    contenders = dict(case.contenders)
    if not arguments.no_compile:
        contenders["pytorch-compile"] = torch.compile(contenders["pytorch"])
    works = {}
    skipped = {}
    for name, function in contenders.items():
        work = _work(function, case.inputs)
        try:
            work()  # the warm-up
            works[name] = work
        except Exception as error:
            if name in ("stillhouse", "pytorch"):
                raise
            skipped[name] = skip_reason(error, max_length=60)

    seconds = time_in_turns(works, device, arguments.repeats)
    for name in works:
        yield {
            "name": name,
            "milliseconds": 1000 * statistics.median(seconds[name]) / CALLS,
            "ratio_to_pytorch": median_ratio(seconds[name], seconds["pytorch"]),
        }
    for name, reason in skipped.items():
        yield {"name": name, "skipped": reason}


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    sizes = SIZES[device.type]
    if arguments.tokens:
        sizes = replace(sizes, tokens=arguments.tokens)
    for case in _cases(sizes, device):
        for row in _compare(case, arguments, device):
            yield {"case": f"{case.name}, {sizes.tokens} tokens", **row}
