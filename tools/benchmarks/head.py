"""The fused head, forward plus backward, beside its bare matmuls, plain PyTorch and other libraries."""

import argparse
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from stillhouse.kernels.head.memory import large_empty
from stillhouse.kernels.losses import linear_cross_entropy, linear_kd, linear_topk, linear_topk_kd
from stillhouse.kernels.matmul import add_matmul, linear_into
from stillhouse.tools.benchmarks.harness import OURS, Options, Row, Rows, time_in_turns
from stillhouse.tools.benchmarks.measure import peak_bytes
from stillhouse.tools.benchmarks.models import compute_dtype

# Each is T, D, V and K.
SHAPES = {
    "cpu": [(2048, 576, 49_152, 32)],
    "cuda": [(16_384, width, 151_936, top_k) for width in (1024, 4096) for top_k in (32, 128)],
}
# In training, the host launches the head while the GPU still runs the layers. A lone call would find the GPU idle.
CALLS = {"cpu": 1, "cuda": 10}


def _plain_topk_kl(hidden: Tensor, weight: Tensor, ids: Tensor, log_p: Tensor, tail_log_p: Tensor) -> Tensor:
    """Returns KL(p ‖ q) from the teacher p to the student q, over the teacher's top k and one bucket for the rest."""
    logits = (hidden @ weight.T).float()  # [T, V]
    log_q = logits.gather(1, ids) - logits.logsumexp(1, keepdim=True)  # [T, K]
    tail_log_q = (1 - log_q.exp().sum(1)).clamp_min(1e-7).log()  # [T]
    return (log_p.exp() * (log_p - log_q)).sum() + (tail_log_p.exp() * (tail_log_p - tail_log_q)).sum()


class _Head:
    """Holds the random inputs that all contenders share. Each contender returns its loss, summed over the tokens."""

    def __init__(self, tokens: int, width: int, vocab: int, top_k: int, device: torch.device) -> None:
        torch.manual_seed(0)
        random = partial(torch.randn, device=device, dtype=compute_dtype(device))
        self.tokens = tokens
        self.hidden = random(tokens, width).requires_grad_()
        self.teacher_hidden = random(tokens, width)
        self.weight = (random(vocab, width) * 3 * width**-0.5).requires_grad_()  # the logits' standard deviation is 3
        self.teacher_weight = random(vocab, width) * 3 * width**-0.5
        self.labels = torch.randint(vocab, (tokens,), device=device)
        self.teacher_topk = linear_topk(self.teacher_hidden, self.teacher_weight, top_k)
        self.logits = self.hidden.new_zeros(tokens, vocab)  # the floor's buffer. It also stands in for its own grad

    @torch.no_grad()
    def floor(self) -> None:
        """Runs the three matmuls that any head needs, by the head's own routines, which may beat PyTorch's default."""
        hidden = self.hidden
        weight = self.weight
        linear_into(self.logits, hidden, weight)
        grad_hidden = large_empty(hidden.shape, hidden, hidden.dtype)
        grad_weight = large_empty(weight.shape, weight, weight.dtype)
        add_matmul(grad_hidden, self.logits, weight, overwrite=True)
        add_matmul(grad_weight, self.logits.T, hidden, overwrite=True)

    def forward_backward(self, contender: Callable[["_Head"], Tensor]) -> Tensor:
        loss = contender(self)
        torch.autograd.grad(loss, (self.hidden, self.weight))
        return loss.detach()

    def our_topk(self) -> Tensor:
        ids, logprobs, tail_logprob = self.teacher_topk
        return linear_topk_kd(self.hidden, self.weight, ids, logprobs, tail_logprob=tail_logprob).loss

    def pytorch_topk(self) -> Tensor:
        return _plain_topk_kl(self.hidden, self.weight, *self.teacher_topk)

    @cached_property
    def _compiled(self) -> Callable[..., Tensor]:
        return torch.compile(_plain_topk_kl, dynamic=False)

    def compiled_topk(self) -> Tensor:
        return self._compiled(self.hidden, self.weight, *self.teacher_topk)

    def our_ce(self) -> Tensor:
        return linear_cross_entropy(self.hidden, self.weight, self.labels).loss

    def liger_ce(self) -> Tensor:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        return LigerFusedLinearCrossEntropyLoss(reduction="sum")(self.weight, self.hidden, self.labels)

    def our_exact(self) -> Tensor:
        return linear_kd(self.hidden, self.weight, self.teacher_hidden, self.teacher_weight).loss

    def liger_exact(self) -> Tensor:
        from liger_kernel.transformers import LigerFusedLinearJSD

        mean = LigerFusedLinearJSD(jsd_beta=0.0)  # at beta 0, these libraries' JSD is the forward KL
        return self.tokens * mean(self.hidden, self.weight, self.teacher_hidden, self.teacher_weight, None)

    def liger_chunked_exact(self) -> Tensor:
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        mean = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=0.0)
        return self.tokens * mean(self.hidden, self.weight, self.teacher_hidden, self.teacher_weight, self.labels)

    def trl_exact(self) -> Tensor:
        from trl.trainer.distillation_trainer import _chunked_divergence_loss

        inputs = (self.hidden[None], self.teacher_hidden[None], self.weight, self.teacher_weight)
        mask = torch.ones_like(self.labels)[None]  # [1, T]
        return _chunked_divergence_loss(*inputs, mask, beta=0.0, num_items_in_batch=1)[0]


TOP_K_KL = "top-k forward KL"
EXACT_KL = "exact forward KL (4 matmuls)"
CONTENDERS = {
    "stillhouse": (TOP_K_KL, _Head.our_topk),
    "pytorch": (TOP_K_KL, _Head.pytorch_topk),
    "pytorch-compile": (TOP_K_KL, _Head.compiled_topk),
    "stillhouse-ce": ("cross-entropy", _Head.our_ce),
    "liger-ce": ("cross-entropy", _Head.liger_ce),
    "stillhouse-exact": (EXACT_KL, _Head.our_exact),
    "liger-jsd": (EXACT_KL, _Head.liger_exact),
    "liger-chunked-jsd": (EXACT_KL, _Head.liger_chunked_exact),
    "trl": (EXACT_KL, _Head.trl_exact),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", type=int, nargs=4, action="append", metavar=("T", "D", "V", "K"))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="besides the floor")


def _compare(head: _Head, options: Options) -> Rows:
    calls = CALLS[options.device.type]
    works = {name: partial(head.forward_backward, CONTENDERS[name][1]) for name in options.only}
    peers = [name for name in works if not name.startswith(OURS)]
    timings = time_in_turns(
        {"floor": head.floor, **works}, options.device, options.repeats, calls=calls, may_fail=peers
    )
    floor = timings.pop("floor")
    yield {"name": "floor", "objective": "three bare matmuls", "seconds": floor.median / calls, "ratio_to_floor": 1.0}
    for name, timing in timings.items():
        row: Row = {"name": name, "objective": CONTENDERS[name][0]}
        if timing.failure:
            yield row | {"skipped": timing.failure}
            continue
        yield row | {
            "seconds": timing.median / calls,
            "ratio_to_floor": timing.ratio_to(floor),
            "peak_bytes": peak_bytes(works[name], options.device),
            "loss": timing.results[0].item() / head.tokens,  # to show that those of one objective compute the same
        }


def run(options: Options) -> Rows:
    for tokens, width, vocab, top_k in options.shape or SHAPES[options.device.type]:
        for row in _compare(_Head(tokens, width, vocab, top_k, options.device), options):
            yield {"case": f"T={tokens} D={width} V={vocab} K={top_k}", **row}
