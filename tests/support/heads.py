"""Inputs for the fused losses, and their comparison with the float64 formula."""

from dataclasses import dataclass

import pytest
import torch

from stillhouse.kernels.losses import linear_cross_entropy, linear_kd, linear_topk, linear_topk_kd
from tests.support.oracle import capped, relative_error, token_losses

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the kernels run there instead")
BACKENDS = [
    pytest.param(("torch", "cpu"), id="torch"),
    pytest.param(("triton", "cpu"), id="triton", marks=interpreted),
    pytest.param(("auto", "cuda"), id="cuda", marks=pytest.mark.cuda),
]


@dataclass
class Case:
    hidden: torch.Tensor
    weight: torch.Tensor
    teacher_hidden: torch.Tensor
    teacher_weight: torch.Tensor
    labels: torch.Tensor
    token_weights: torch.Tensor


def make_case(tokens=7, width=8, vocab=45, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    shapes = (tokens, width), (vocab, width), (tokens, width + 8), (vocab, width + 8)
    matrices = [(torch.randn(shape) * 1.5 * shape[1] ** -0.25).to(device, dtype) for shape in shapes]
    labels = torch.randint(vocab, (tokens,), device=device)
    labels[0] = (matrices[2][0].float() @ matrices[3].float().T).argmax()  # one among the teacher's ids
    labels[1] = -100
    matrices[0][2] *= 0.1
    return Case(*matrices, labels, torch.randn(tokens, device=device))


def check_loss(case, kind, backend, tolerance=1e-5, rows=slice(None), group=None, k=5, softcap=None, **options):
    """`kind` is topk, exact or ce. With a group, this rank holds `rows` of both heads."""
    hidden, weight = case.hidden.clone().requires_grad_(), case.weight[rows].clone().requires_grad_()
    common = {"token_weights": case.token_weights, "softcap": softcap, "backend": backend, "group": group}
    teacher_cap, teacher, ids = softcap and softcap + 1, (case.teacher_hidden, case.teacher_weight[rows]), None
    if kind == "ce":
        out = linear_cross_entropy(hidden, weight, case.labels, **common)
    elif kind == "exact":
        out = linear_kd(hidden, weight, *teacher, labels=case.labels, teacher_softcap=teacher_cap, **common, **options)
    else:
        temperature = options.get("temperature", 1.0)
        ids, logprobs, tail = linear_topk(
            *teacher, k, temperature=temperature, softcap=teacher_cap, backend=backend, group=group
        )
        out = linear_topk_kd(hidden, weight, ids, logprobs, tail_logprob=tail, labels=case.labels, **common, **options)
    (out.loss * 0.75).backward()

    kd_weight, ce_weight = (0, 1) if kind == "ce" else (options.pop("kd_weight", 1), options.pop("ce_weight", 0))
    h, w = case.hidden.double().requires_grad_(), case.weight.double().requires_grad_()
    teacher_logits = capped(case.teacher_hidden.double() @ case.teacher_weight.double().T, teacher_cap)
    per_token = token_losses(
        capped(h @ w.T, softcap), None if kind == "ce" else teacher_logits, case.labels, ids, **options
    )
    kd, ce = ((values * case.token_weights).sum() for values in per_token)
    loss = kd_weight * kd + ce_weight * ce
    (loss * 0.75).backward()

    size = sum((values * case.token_weights).abs().sum().item() for values in per_token)  # the weights have both signs
    for actual, expected in ((out.loss, loss), (out.kd, kd), (out.ce, ce)):
        assert actual.item() == pytest.approx(expected.item(), abs=0.2 * tolerance * size)
    assert relative_error(hidden.grad, h.grad) < tolerance
    assert relative_error(weight.grad, w.grad[rows]) < tolerance
