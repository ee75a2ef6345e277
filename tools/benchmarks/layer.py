"""The layer kernels, the update, the teacher's top-k and the draw, beside PyTorch, torch.compile and Liger."""

import argparse
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.families.named_sizes import SIZES
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.kernels.head.topk import largest
from stillhouse.kernels.layer import ops
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.optim.update_torch import AdamStep
from stillhouse.tools.benchmarks.harness import OURS, Options, Rows, Work, time_in_turns
from stillhouse.tools.benchmarks.models import MODELS, compute_dtype

CALLS = 10  # in each round
EPS = 1e-6
NORM = NormSettings(eps=EPS, offset=0.0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default={"cpu": 2048, "cuda": 8192})
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes a while")


def _liger(name: str) -> Any:
    import liger_kernel.ops

    return getattr(liger_kernel.ops, name).apply


class _Operation(NamedTuple):
    contenders: dict[str, Work]
    inputs: tuple[Tensor, ...] = ()  # if there are any, the backward pass to them is timed too


class _Layer:
    """Makes each operation, with random inputs of the sizes of the device's model."""

    def __init__(self, tokens: int, device: torch.device) -> None:
        config = SIZES[MODELS[device.type]]
        self.tokens = tokens
        self.hidden = config["hidden_size"]
        self.mlp_width = config["intermediate_size"]
        self.heads = config["num_attention_heads"]
        self.vocab = config["vocab_size"]
        self.device = device
        self.kernels = ops.select_kernels("auto", device)
        self.random = partial(torch.randn, device=device, dtype=compute_dtype(device), requires_grad=True)

    def norm(self) -> _Operation:
        hidden = self.random(self.tokens, self.hidden)
        residual = self.random(self.tokens, self.hidden)
        weight = self.random(self.hidden)

        def pytorch() -> tuple[Tensor, Tensor]:
            total = hidden + residual
            return total, F.rms_norm(total, weight.shape, weight, EPS)

        contenders = {
            "pytorch": pytorch,
            OURS: lambda: ops.add_rms_norm(hidden, residual, weight, NORM, self.kernels),
            "liger": lambda: _liger("LigerFusedAddRMSNormFunction")(hidden, residual, weight, EPS),
        }
        return _Operation(contenders, (hidden, residual, weight))

    def rope(self) -> _Operation:
        """Gives the others q and k apart, as separate projections do. Ours also copies v's grad into the fused one."""
        head_dim = self.hidden // self.heads
        kv_heads = self.heads // 2
        qkv = self.random(self.tokens, self.heads + 2 * kv_heads, head_dim)
        q = self.random(self.tokens, self.heads, head_dim)
        k = self.random(self.tokens, kv_heads, head_dim)
        weight = self.random(head_dim)
        angles = torch.randn(self.tokens, head_dim // 2, device=self.device)
        rotation = torch.stack([angles.cos(), angles.sin()], 1)  # [tokens, 2, head_dim / 2]
        cos, sin = rotation.repeat(1, 1, 2).to(q.dtype).unbind(1)  # each [tokens, head_dim]

        def norm_and_rotate(heads: Tensor) -> Tensor:
            heads = F.rms_norm(heads, weight.shape, weight, EPS)
            first, second = heads.chunk(2, -1)
            return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

        def liger_norm(heads: Tensor) -> Tensor:
            return _liger("LigerRMSNormFunction")(heads, weight, EPS).transpose(0, 1)[None]  # [1, heads, tokens, dim]

        contenders = {
            "pytorch": lambda: (norm_and_rotate(q), norm_and_rotate(k)),
            OURS: lambda: ops.rope(qkv, kv_heads, rotation, weight, weight, NORM, self.kernels),
            "liger": lambda: _liger("LigerRopeFunction")(liger_norm(q), liger_norm(k), cos[None], sin[None]),
        }
        return _Operation(contenders, (qkv, q, k, weight))

    def gate(self) -> _Operation:
        gate_up = self.random(self.tokens, 2 * self.mlp_width)
        gate = self.random(self.tokens, self.mlp_width)
        up = self.random(self.tokens, self.mlp_width)
        contenders = {
            "pytorch": lambda: [F.silu(gate) * up],
            OURS: lambda: [ops.gated(gate_up, "silu", self.kernels)],
            "liger": lambda: [_liger("LigerSiLUMulFunction")(gate, up)],
        }
        return _Operation(contenders, (gate_up, gate, up))

    def adamw(self) -> _Operation:
        """Takes step 5 of AdamW (Loshchilov and Hutter, 2019, arXiv:1711.05101)."""
        step = AdamStep(number=5, lr=1e-3, weight_decay=0.1, beta1=0.9, beta2=0.95, eps=1e-8, grad_scale=1.0)
        size = 2 * self.tokens * self.hidden
        master, grad, exp_avg, exp_avg_sq = (torch.rand(size, device=self.device) for _ in range(4))
        rounded = master.bfloat16()

        def pytorch() -> None:
            exp_avg_sq.mul_(0.95).addcmul_(grad, grad, value=0.05)
            denominator = exp_avg_sq.sqrt().div_(0.476).add_(1e-8)  # 0.476 is sqrt(1 - 0.95**5)
            master.mul_(0.9999)  # 1 - lr * weight_decay
            exp_avg.lerp_(grad, 0.1)
            master.addcdiv_(exp_avg, denominator, value=-2.4e-3)  # -lr / (1 - 0.9**5)
            rounded.copy_(master)

        def fused(backend: str) -> Work:
            update = select_twin("optim.update", backend, self.device).adamw_update
            return partial(update, master, grad, exp_avg, exp_avg_sq, rounded, step)

        return _Operation({"pytorch": pytorch, "pytorch-fused": fused("torch"), OURS: fused("auto")})

    def top_k(self) -> _Operation:
        passes = select_twin("head.passes", "auto", self.device)
        logits = self.random(self.tokens // 4, self.vocab).detach()
        return _Operation({"pytorch": lambda: logits.topk(64, sorted=False), OURS: lambda: largest(logits, 64, passes)})

    def draw(self, top_p: float) -> _Operation:
        logits = 3 * self.random(max(1, self.tokens // 32), self.vocab).detach()
        uniforms = torch.rand(len(logits), dtype=torch.float64, device=self.device)
        draw = select_twin("decode.draw", "auto", self.device).draw

        def pytorch() -> Tensor:
            probabilities = logits.float().softmax(1)  # [rows, vocab]
            if top_p == 1:
                return probabilities.multinomial(1)
            ranked, ids = probabilities.sort(1, descending=True)
            outside_nucleus = ranked.cumsum(1) - ranked >= top_p
            return ids.gather(1, ranked.masked_fill(outside_nucleus, 0).multinomial(1))

        ours = partial(draw, logits, uniforms=uniforms, params=SamplingParams(top_p=top_p), softcap=None)
        return _Operation({"pytorch": pytorch, OURS: ours})


def _call(contender: Work, inputs: tuple[Tensor, ...]) -> None:
    outputs = contender()
    if inputs:
        torch.autograd.grad(list(outputs), inputs, [output.detach() for output in outputs], allow_unused=True)


def _compare(operation: _Operation, options: Options) -> Rows:
    contenders, inputs = operation
    if not options.no_compile:
        contenders["pytorch-compile"] = torch.compile(contenders["pytorch"])
    works = {name: partial(_call, contender, inputs) for name, contender in contenders.items()}
    others = works.keys() - {OURS, "pytorch"}
    timings = time_in_turns(works, options.device, options.repeats, calls=CALLS, may_fail=others)
    for name, timing in timings.items():
        if timing.failure:
            yield {"name": name, "skipped": timing.failure}
        else:
            ratio = timing.ratio_to(timings["pytorch"])
            yield {"name": name, "milliseconds": 1000 * timing.median / CALLS, "ratio_to_pytorch": ratio}


def run(options: Options) -> Rows:
    layer = _Layer(options.tokens, options.device)
    operations: dict[str, Work] = {
        "add and RMS norm": layer.norm,
        "QK-norm and rope": layer.rope,
        "gated SiLU": layer.gate,
        "AdamW, with rounding to bf16": layer.adamw,
        "top 64": layer.top_k,
        "draw, for a 32nd of the tokens": partial(layer.draw, top_p=1.0),
        "draw with top-p, for a 32nd of the tokens": partial(layer.draw, top_p=0.9),
    }
    for name, make in operations.items():  # one at a time, so that their inputs are not all in memory at once
        for row in _compare(make(), options):
            yield {"case": f"{name}, {options.tokens} tokens", **row}
