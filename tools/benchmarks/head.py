"""The fused head, forward plus backward, beside its bare products, plain PyTorch and other libraries."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.errors import first_line
from stillhouse.kernels.losses import TopK, linear_cross_entropy, linear_kd, linear_topk, linear_topk_kd
from stillhouse.tools.benchmarks.measure import Work, median_ratio, peak_bytes, time_in_turns

# tokens, hidden, vocabulary, k
SHAPES = {
    "cpu": [(2048, 576, 49_152, 32)],
    "cuda": [(16_384, hidden, 151_936, k) for hidden in (1024, 4096) for k in (32, 128)],
}
TOP_K, EXACT, CE = "top-k forward KL", "exact forward KL (4 products)", "cross-entropy"


@dataclass(frozen=True)
class Problem:
    hidden: Tensor
    weight: Tensor
    teacher_hidden: Tensor
    teacher_weight: Tensor
    labels: Tensor
    top: TopK


def _problem(tokens: int, width: int, vocab: int, k: int, device: torch.device) -> Problem:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    hidden, teacher_hidden = (torch.randn(tokens, width, device=device, dtype=dtype) for _ in range(2))
    weight, teacher = (torch.randn(vocab, width, device=device, dtype=dtype) * 3 * width**-0.5 for _ in range(2))
    labels, top = torch.randint(vocab, (tokens,), device=device), linear_topk(teacher_hidden, teacher, k)
    return Problem(hidden.requires_grad_(), weight.requires_grad_(), teacher_hidden, teacher, labels, top)


def _floor(p: Problem) -> Work:
    """Its logits buffer exists beforehand. Like every contender, it returns new gradients."""
    hidden, weight = p.hidden.detach(), p.weight.detach()
    logits = hidden.new_zeros(len(hidden), len(weight))
    return lambda: (torch.mm(hidden, weight.T, out=logits) @ weight, logits.T @ hidden)


def _plain(hidden: Tensor, weight: Tensor, ids: Tensor, logprobs: Tensor, tail: Tensor) -> Tensor:
    logits = (hidden @ weight.T).float()
    log_q = logits.gather(1, ids) - logits.logsumexp(1, keepdim=True)
    tail_q = (1 - log_q.exp().sum(1)).clamp_min(1e-7).log()
    return (logprobs.exp() * (logprobs - log_q)).sum() + (tail.exp() * (tail - tail_q)).sum()


@cache
def _compiled_plain() -> Callable[..., Tensor]:
    return torch.compile(_plain, dynamic=False)


def _liger_ce(p: Problem) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss(reduction="sum")(p.weight, p.hidden, p.labels)


def _liger_kd(p: Problem) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearJSD

    loss = LigerFusedLinearJSD(jsd_beta=0.0)
    return loss(p.hidden, p.weight, p.teacher_hidden, p.teacher_weight, None) * len(p.hidden)


def _liger_chunked_kd(p: Problem) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=0.0)
    return loss(p.hidden, p.weight, p.teacher_hidden, p.teacher_weight, p.labels) * len(p.hidden)


def _trl_kd(p: Problem) -> Tensor:
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    states, mask = (p.hidden[None], p.teacher_hidden[None]), torch.ones_like(p.labels)[None]
    return _chunked_divergence_loss(*states, p.weight, p.teacher_weight, mask, beta=0.0, num_items_in_batch=1)[0]


CONTENDERS: dict[str, tuple[str, Callable[[Problem], Tensor]]] = {
    "stillhouse": (TOP_K, lambda p: linear_topk_kd(p.hidden, p.weight, *p.top[:2], tail_logprob=p.top[2]).loss),
    "pytorch": (TOP_K, lambda p: _plain(p.hidden, p.weight, *p.top)),
    "pytorch-compile": (TOP_K, lambda p: _compiled_plain()(p.hidden, p.weight, *p.top)),
    "stillhouse-ce": (CE, lambda p: linear_cross_entropy(p.hidden, p.weight, p.labels).loss),
    "liger-ce": (CE, _liger_ce),
    "stillhouse-exact": (EXACT, lambda p: linear_kd(p.hidden, p.weight, p.teacher_hidden, p.teacher_weight).loss),
    "liger-jsd": (EXACT, _liger_kd),
    "liger-chunked-jsd": (EXACT, _liger_chunked_kd),
    "trl": (EXACT, _trl_kd),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", type=int, nargs=4, action="append", metavar=("T", "D", "V", "K"))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="besides the floor")


def _compare(problem: Problem, names: list[str], device: torch.device, repeats: int) -> Iterator[dict[str, Any]]:
    def forward_backward(loss: Callable[[Problem], Tensor]) -> Tensor:
        value = loss(problem)
        torch.autograd.grad(value, (problem.hidden, problem.weight))
        return value.detach()

    works = {"floor": _floor(problem)}
    works["floor"]()
    rows: dict[str, dict[str, Any]] = {"floor": {"objective": "three bare products"}}
    for name in names:
        objective, loss = CONTENDERS[name]
        try:  # also the warm-up; the loss shows that those with one objective compute one thing
            rows[name] = {"objective": objective, "loss": forward_backward(loss).item() / len(problem.hidden)}
            works[name] = lambda loss=loss: forward_backward(loss)  # type: ignore[misc]
        except Exception as error:
            if name.startswith("stillhouse"):
                raise
            reason = "not installed" if isinstance(error, ModuleNotFoundError) else first_line(error)[:100]
            rows[name] = {"objective": objective, "skipped": reason}
    seconds = time_in_turns(works, device, repeats)
    for name, row in rows.items():
        if name in works:
            row |= {"seconds": statistics.median(seconds[name])}
            row |= {"ratio_to_floor": median_ratio(seconds[name], seconds["floor"])}
            row |= {"peak_bytes": None if name == "floor" else peak_bytes(works[name], device)}
        yield {"name": name, **row}


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    for shape in arguments.shape or SHAPES[device.type]:
        label = " ".join(f"{letter}={size}" for letter, size in zip("TDVK", shape, strict=True))
        tokens, width, vocab, k = shape
        for row in _compare(_problem(tokens, width, vocab, k, device), arguments.only, device, arguments.repeats):
            yield {"case": label, **row}
