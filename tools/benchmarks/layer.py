"""The layer kernels, the update, the teacher's top-k and the draw, beside PyTorch, torch.compile and Liger."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.errors import first_line
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.kernels.head.sparse import largest
from stillhouse.kernels.layer import ops
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.optim.update_torch import AdamStep
from stillhouse.tools.benchmarks.measure import Work, median_ratio, time_in_turns

# Tokens, hidden, MLP width, head size and vocabulary: SmolLM2-135M's, and Qwen3-1.7B's.
SHAPES = {"cpu": (2048, 576, 1536, 64, 49_152), "cuda": (8192, 2048, 6144, 128, 151_936)}
CALLS = 10  # in each timed round
Case = tuple[str, list[Tensor], dict[str, Callable[..., Any]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes a while")


def _liger(name: str) -> Any:
    import liger_kernel.ops

    return getattr(liger_kernel.ops, name).apply


def _cases(tokens: int, device: torch.device) -> Iterator[Case]:
    (_, hidden, width, size, vocab) = SHAPES[device.type]
    kernels = ops.select_kernels("auto", device)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    settings = NormSettings(eps=1e-6, offset=0.0)

    def inputs(*shapes: tuple[int, ...]) -> list[Tensor]:
        return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]

    yield "add and RMS norm", inputs((tokens, hidden), (tokens, hidden), (hidden,)), {
        "pytorch": lambda x, y, w: (total := x + y, F.rms_norm(total, w.shape, w, 1e-6)),
        "stillhouse": lambda x, y, w: ops.add_rms_norm(x, y, w, settings, kernels),
        "liger": lambda x, y, w: _liger("LigerFusedAddRMSNormFunction")(x, y, w, 1e-6),
    }  # fmt: skip
    angles = torch.randn(tokens, size // 2, device=device)
    rotation = torch.stack([angles.cos(), angles.sin()], 1)
    cos, sin = rotation.repeat(1, 1, 2).to(dtype).unbind(1)

    def plain_rope(x: Tensor, w: Tensor) -> Tensor:
        first, second = (x := F.rms_norm(x, w.shape, w, 1e-6)).chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    def liger_rope(q: Tensor, k: Tensor, w: Tensor) -> Any:
        normed = (_liger("LigerRMSNormFunction")(x, w, 1e-6).transpose(0, 1)[None] for x in (q, k))
        return _liger("LigerRopeFunction")(*normed, cos[None], sin[None])

    q_heads = hidden // size
    kv_heads = q_heads // 2
    # The others get q and k apart, as from separate projections. Ours also carries v's gradient into the fused one.
    shapes = [(tokens, heads, size) for heads in (q_heads + 2 * kv_heads, q_heads, kv_heads)]
    yield "QK-norm and rope", inputs(*shapes, (size,)), {
        "pytorch": lambda qkv, q, k, w: (plain_rope(q, w), plain_rope(k, w)),
        "stillhouse": lambda qkv, q, k, w: ops.rope(qkv, kv_heads, rotation, w, w, settings, kernels),
        "liger": lambda qkv, q, k, w: liger_rope(q, k, w),
    }  # fmt: skip
    yield "gated SiLU", inputs((tokens, 2 * width), (tokens, width), (tokens, width)), {
        "pytorch": lambda wide, gate, up: [F.silu(gate) * up],
        "stillhouse": lambda wide, gate, up: [ops.gated(wide, "silu", kernels)],
        "liger": lambda wide, gate, up: [_liger("LigerSiLUMulFunction")(gate, up)],
    }  # fmt: skip
    state = [torch.rand(tokens * hidden * 2, device=device) for _ in range(4)]
    step, update = (
        AdamStep(5, 1e-3, 0.1, 0.9, 0.95, 1e-8, 1.0),
        select_twin("optim.update", "auto", device).adamw_update,
    )

    def plain_update(master: Tensor, grad: Tensor, mean: Tensor, square: Tensor, rounded: Tensor) -> None:
        spread = square.mul_(0.95).addcmul_(grad, grad, value=0.05).sqrt().div_(0.476).add_(1e-8)
        rounded.copy_(master.mul_(0.9999).addcdiv_(mean.lerp_(grad, 0.1), spread, value=-2.4e-3))

    yield "AdamW, with rounding to bf16", [*state, state[0].bfloat16()], {
        "pytorch": plain_update,
        "pytorch-fused": lambda *flat: select_twin("optim.update", "torch", device).adamw_update(*flat, step),
        "stillhouse": lambda *flat: update(*flat, step),
    }  # fmt: skip
    yield "top 64", [inputs((tokens // 4, vocab))[0].detach()], {
        "pytorch": lambda logits: logits.topk(64, sorted=False),
        "stillhouse": lambda logits: largest(logits, 64, select_twin("head.passes", "auto", device)),
    }  # fmt: skip
    logits = 3 * inputs((max(1, tokens // 32), vocab))[0].detach()
    uniforms = torch.rand(len(logits), dtype=torch.float64, device=device)
    draw = select_twin("decode.draw", "auto", device).draw
    for name, top_p in (("draw", 1.0), ("draw with top-p", 0.9)):
        yield f"{name}, for a 32nd of the tokens", [logits], {
            "pytorch": partial(_plain_draw, top_p=top_p),
            "stillhouse": partial(draw, uniforms=uniforms, params=SamplingParams(top_p=top_p), softcap=None),
        }  # fmt: skip


def _plain_draw(logits: Tensor, top_p: float) -> Tensor:
    probabilities = logits.float().softmax(1)
    if top_p == 1:
        return probabilities.multinomial(1)
    ranked, order = probabilities.sort(1, descending=True)
    return order.gather(1, ranked.masked_fill(ranked.cumsum(1) - ranked >= top_p, 0).multinomial(1))


def _work(function: Callable[..., Any], inputs: list[Tensor]) -> Work:
    def work() -> None:
        for _ in range(CALLS):
            outs = function(*inputs)
            if inputs[0].requires_grad:
                torch.autograd.grad(list(outs), inputs, [out.detach() for out in outs], allow_unused=True)

    return work


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    tokens = arguments.tokens or SHAPES[device.type][0]
    for case, inputs, contenders in _cases(tokens, device):
        if not arguments.no_compile:
            contenders["pytorch-compile"] = torch.compile(contenders["pytorch"])
        works, skipped = {}, {}
        for name, function in contenders.items():
            try:
                (work := _work(function, inputs))()
                works[name] = work
            except Exception as error:
                if name in ("stillhouse", "pytorch"):
                    raise
                skipped[name] = "not installed" if isinstance(error, ModuleNotFoundError) else first_line(error)[:60]
        seconds, label = time_in_turns(works, device, arguments.repeats), f"{case}, {tokens} tokens"
        for name, own in seconds.items():
            ratio = median_ratio(own, seconds["pytorch"])
            yield {
                "case": label,
                "name": name,
                "milliseconds": 1000 * statistics.median(own) / CALLS,
                "ratio_to_pytorch": ratio,
            }
        yield from ({"case": label, "name": name, "skipped": reason} for name, reason in skipped.items())
