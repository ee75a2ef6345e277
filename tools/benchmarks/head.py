"""The fused head, forward plus backward, beside its bare matmuls, plain PyTorch and other libraries."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stillhouse.kernels.head.memory import large_empty
from stillhouse.kernels.head.topk import TopK
from stillhouse.kernels.losses import linear_cross_entropy, linear_kd, linear_topk, linear_topk_kd
from stillhouse.kernels.matmul import add_matmul, linear_into
from stillhouse.tools.benchmarks.measure import (
    Work,
    compute_dtype,
    median_ratio,
    peak_bytes,
    skip_reason,
    time_in_turns,
)


class Shape(NamedTuple):
    tokens: int  # T
    hidden: int  # D
    vocab: int  # V
    top_k: int  # K


SHAPES = {
    "cpu": [Shape(tokens=2048, hidden=576, vocab=49_152, top_k=32)],
    "cuda": [
        Shape(tokens=16_384, hidden=1024, vocab=151_936, top_k=32),
        Shape(tokens=16_384, hidden=1024, vocab=151_936, top_k=128),
        Shape(tokens=16_384, hidden=4096, vocab=151_936, top_k=32),
        Shape(tokens=16_384, hidden=4096, vocab=151_936, top_k=128),
    ],
}
# In training, the host launches the head while the GPU still runs the layers. A lone call would find the GPU idle.
CALLS_IN_A_ROUND = {"cpu": 1, "cuda": 10}


@dataclass(frozen=True)
class HeadProblem:
    """The inputs that all contenders share."""

    hidden: Tensor  # [T, D]
    weight: Tensor  # [V, D]
    teacher_hidden: Tensor  # [T, D]
    teacher_weight: Tensor  # [V, D]
    labels: Tensor  # [T]
    teacher_topk: TopK  # ids [T, K], their log-probabilities [T, K], and the tail's [T]


def _random_problem(shape: Shape, device: torch.device) -> HeadProblem:
    torch.manual_seed(0)
    dtype = compute_dtype(device)

    def random_hidden() -> Tensor:
        return torch.randn(shape.tokens, shape.hidden, device=device, dtype=dtype)

    def random_weight() -> Tensor:
        """Returns a head whose logits have a standard deviation of 3."""
        return torch.randn(shape.vocab, shape.hidden, device=device, dtype=dtype) * 3 * shape.hidden**-0.5

    hidden = random_hidden()
    teacher_hidden = random_hidden()
    weight = random_weight()
    teacher_weight = random_weight()
    return HeadProblem(
        hidden=hidden.requires_grad_(),
        weight=weight.requires_grad_(),
        teacher_hidden=teacher_hidden,
        teacher_weight=teacher_weight,
        labels=torch.randint(shape.vocab, (shape.tokens,), device=device),
        teacher_topk=linear_topk(teacher_hidden, teacher_weight, shape.top_k),
    )


def _floor(problem: HeadProblem) -> Work:
    """Returns the three matmuls that any head needs. The logits' buffer exists beforehand, and the grads are new."""
    hidden = problem.hidden.detach()
    weight = problem.weight.detach()
    logits = hidden.new_zeros(len(hidden), len(weight))  # [T, V]; it also stands in for its own grad

    def matmuls() -> tuple[Tensor, Tensor]:
        # These are the head's own routines, which on some processors are faster than PyTorch's default.
        linear_into(logits, hidden, weight)
        grad_hidden = large_empty(hidden.shape, hidden, hidden.dtype)
        grad_weight = large_empty(weight.shape, weight, weight.dtype)
        add_matmul(grad_hidden, logits, weight, overwrite=True)
        add_matmul(grad_weight, logits.T, hidden, overwrite=True)
        return grad_hidden, grad_weight

    return matmuls


def _plain_topk_kl(hidden: Tensor, weight: Tensor, ids: Tensor, log_p: Tensor, tail_log_p: Tensor) -> Tensor:
    """Returns KL(p ‖ q) from the teacher p to the student q, over the teacher's top k and one bucket for the rest."""
    logits = (hidden @ weight.T).float()  # [T, V]
    log_q = logits.gather(1, ids) - logits.logsumexp(1, keepdim=True)  # [T, K]
    tail_log_q = (1 - log_q.exp().sum(1)).clamp_min(1e-7).log()  # [T]
    return (log_p.exp() * (log_p - log_q)).sum() + (tail_log_p.exp() * (tail_log_p - tail_log_q)).sum()


@cache
def _compiled_topk_kl() -> Callable[..., Tensor]:
    return torch.compile(_plain_topk_kl, dynamic=False)


# The contenders. Each returns the loss summed over the tokens, so those that give a mean are multiplied by T.


def _stillhouse_topk(problem: HeadProblem) -> Tensor:
    ids, logprobs, tail_logprob = problem.teacher_topk
    return linear_topk_kd(problem.hidden, problem.weight, ids, logprobs, tail_logprob=tail_logprob).loss


def _pytorch_topk(problem: HeadProblem) -> Tensor:
    return _plain_topk_kl(problem.hidden, problem.weight, *problem.teacher_topk)


def _compiled_topk(problem: HeadProblem) -> Tensor:
    return _compiled_topk_kl()(problem.hidden, problem.weight, *problem.teacher_topk)


def _stillhouse_ce(problem: HeadProblem) -> Tensor:
    return linear_cross_entropy(problem.hidden, problem.weight, problem.labels).loss


def _liger_ce(problem: HeadProblem) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss(reduction="sum")(problem.weight, problem.hidden, problem.labels)


def _stillhouse_exact(problem: HeadProblem) -> Tensor:
    return linear_kd(problem.hidden, problem.weight, problem.teacher_hidden, problem.teacher_weight).loss


def _liger_exact(problem: HeadProblem) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearJSD

    loss = LigerFusedLinearJSD(jsd_beta=0.0)  # at beta 0, these libraries' JSD is the forward KL
    mean = loss(problem.hidden, problem.weight, problem.teacher_hidden, problem.teacher_weight, None)
    return mean * len(problem.hidden)


def _liger_chunked_exact(problem: HeadProblem) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=0.0)
    mean = loss(problem.hidden, problem.weight, problem.teacher_hidden, problem.teacher_weight, problem.labels)
    return mean * len(problem.hidden)


def _trl_exact(problem: HeadProblem) -> Tensor:
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    hidden = problem.hidden[None]  # [1, T, D]
    teacher_hidden = problem.teacher_hidden[None]
    mask = torch.ones_like(problem.labels)[None]  # [1, T]
    loss, *_ = _chunked_divergence_loss(
        hidden, teacher_hidden, problem.weight, problem.teacher_weight, mask, beta=0.0, num_items_in_batch=1
    )
    return loss


class Contender(NamedTuple):
    objective: str
    loss: Callable[[HeadProblem], Tensor]


TOP_K_KL = "top-k forward KL"
EXACT_KL = "exact forward KL (4 matmuls)"
CROSS_ENTROPY = "cross-entropy"
CONTENDERS = {
    "stillhouse": Contender(TOP_K_KL, _stillhouse_topk),
    "pytorch": Contender(TOP_K_KL, _pytorch_topk),
    "pytorch-compile": Contender(TOP_K_KL, _compiled_topk),
    "stillhouse-ce": Contender(CROSS_ENTROPY, _stillhouse_ce),
    "liger-ce": Contender(CROSS_ENTROPY, _liger_ce),
    "stillhouse-exact": Contender(EXACT_KL, _stillhouse_exact),
    "liger-jsd": Contender(EXACT_KL, _liger_exact),
    "liger-chunked-jsd": Contender(EXACT_KL, _liger_chunked_exact),
    "trl": Contender(EXACT_KL, _trl_exact),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", type=int, nargs=4, action="append", metavar=("T", "D", "V", "K"))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="besides the floor")


def _forward_backward(contender: Contender, problem: HeadProblem) -> Tensor:
    loss = contender.loss(problem)
    torch.autograd.grad(loss, (problem.hidden, problem.weight))
    return loss.detach()


def _repeat(work: Work, calls: int) -> None:
    for _ in range(calls):
        work()


def _compare(problem: HeadProblem, names: list[str], device: torch.device, repeats: int) -> Iterator[dict[str, Any]]:
    # Each runs once to warm up. Its loss is shown, to prove that those with one objective compute the same thing.
    works = {"floor": _floor(problem)}
    works["floor"]()
    rows: dict[str, dict[str, Any]] = {"floor": {"objective": "three bare matmuls"}}
    for name in names:
        rows[name] = {"objective": CONTENDERS[name].objective}
        work = partial(_forward_backward, CONTENDERS[name], problem)
        try:
            rows[name]["loss"] = work().item() / len(problem.hidden)
            works[name] = work
        except Exception as error:
            if name.startswith("stillhouse"):
                raise
            rows[name]["skipped"] = skip_reason(error, max_length=100)

    calls = CALLS_IN_A_ROUND[device.type]
    rounds = {name: partial(_repeat, work, calls) for name, work in works.items()}
    seconds = time_in_turns(rounds, device, repeats)
    for name, row in rows.items():
        if name in works:
            row["seconds"] = statistics.median(seconds[name]) / calls
            row["ratio_to_floor"] = median_ratio(seconds[name], seconds["floor"])
            row["peak_bytes"] = None if name == "floor" else peak_bytes(works[name], device)
        yield {"name": name, **row}


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    for shape in map(Shape._make, arguments.shape or SHAPES[device.type]):
        case = f"T={shape.tokens} D={shape.hidden} V={shape.vocab} K={shape.top_k}"
        for row in _compare(_random_problem(shape, device), arguments.only, device, arguments.repeats):
            yield {"case": case, **row}
