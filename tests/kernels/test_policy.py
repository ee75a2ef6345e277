"""GRPO's terms and the sampled-token term, in the fused head."""

import pytest
import torch

from stillhouse.kernels.head.chunks import run_head
from stillhouse.kernels.head.dense import DenseLoss
from stillhouse.kernels.head.divergence import LossOptions
from stillhouse.kernels.head.policy import Policy, PolicyOptions
from stillhouse.kernels.head.sparse import SparseLoss, score_rows
from stillhouse.kernels.head.vocabulary import VocabShard, select_passes
from tests.support.heads import BACKENDS, make_case
from tests.support.oracle import capped, divergence_of, grpo_terms, relative_error, token_losses


def fused(hidden, loss, token_weights=None):
    gradients = torch.empty_like(hidden), torch.zeros_like(loss.vocab.weight)
    return run_head(
        hidden, loss, token_weights=token_weights, grad_hidden=gradients[0], grad_weight=gradients[1]
    ), *gradients


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("teacher", ["none", "topk", "exact"])
@pytest.mark.parametrize(("sampled_at", "distilled_at", "cap"), [(0.7, 2.0, 5.0), (1.0, 1.0, None), (0.5, 0.5, None)])
def test_grpo_with_a_stale_sampler_beside_distillation_and_cross_entropy(
    small_tiles, backend, teacher, sampled_at, distilled_at, cap
):
    case = make_case(tokens=12, device=backend[1])
    labels, passes = case.labels.clamp_min(0), select_passes(backend[0], case.weight)
    h, w = case.hidden.double().requires_grad_(), case.weight.double().requires_grad_()
    logits = capped(h @ w.T, cap)
    teacher_logits = capped(case.teacher_hidden.double() @ case.teacher_weight.double().T, cap)
    log_q = (logits / sampled_at).log_softmax(1).gather(1, labels[:, None])[:, 0]
    # Ratios below, inside and above the clip, and past the cap, each with advantages of both signs.
    ratios, advantages = h.new_tensor([0.5, 0.9, 1.1, 1.5, 3.0, 1.0] * 2), h.new_tensor([1.3] * 6 + [-0.7] * 6)
    sampler = log_q.detach() - ratios.log()
    reference = log_q.detach() + case.token_weights
    counted = (ratios != 1).double()

    vocab, theirs = (VocabShard(weight, 0, 45, None, cap) for weight in (case.weight, case.teacher_weight))
    top = score_rows(case.teacher_hidden, theirs, 5, distilled_at, passes, None)[0] if teacher == "topk" else None
    options = LossOptions(0.6 * (teacher != "none"), 0.3, temperature=distilled_at, policy_weight=0.8)
    policy = Policy(PolicyOptions(sampled_at, 0.1), *(x.float() for x in (sampler, advantages, counted, reference)))
    common = vocab, options, passes, labels
    loss = (
        DenseLoss(*common, case.teacher_hidden, theirs, policy)
        if teacher == "exact"
        else SparseLoss(*common, top, policy)
    )
    sums, *gradients = fused(case.hidden, loss)

    kd, ce = token_losses(logits, teacher_logits, labels, top and top.ids, temperature=distilled_at)
    surrogate, kl = (terms[counted > 0].sum() for terms in grpo_terms(log_q, sampler, advantages, reference))
    (options.kd_weight * kd.sum() + 0.3 * ce.sum() + 0.8 * (surrogate + 0.1 * kl)).backward()
    assert sums[-4:].tolist() == pytest.approx(
        [surrogate.item(), kl.item(), 3, ratios.log().abs().sum().item()], rel=1e-4
    )
    assert relative_error(gradients[0], h.grad) < 2e-5 and relative_error(gradients[1], w.grad) < 2e-5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("sampled_at", "distilled_at"), [(1.0, 1.0), (0.7, 2.0)])
def test_sparse_reverse_kl_is_unbiased_over_all_the_tokens_that_could_be_sampled(backend, sampled_at, distilled_at):
    case = make_case(device=backend[1])
    labels, passes = torch.arange(45, device=backend[1]), select_passes(backend[0], case.weight)
    h, w = case.hidden[3].double().requires_grad_(), case.weight.double().requires_grad_()
    p, q = (
        (z / distilled_at).softmax(0) for z in (case.teacher_weight.double() @ case.teacher_hidden[3].double(), w @ h)
    )
    exact = distilled_at**2 * divergence_of(p, q, "reverse_kl")
    exact.backward()

    chances = ((w @ h).detach() / sampled_at).softmax(0).float()
    vocab, theirs = (VocabShard(weight, 0, 45) for weight in (case.weight, case.teacher_weight))
    top, own = score_rows(case.teacher_hidden[3].repeat(45, 1), theirs, 4, distilled_at, passes, labels)
    options, errors = LossOptions(1.0, 0.0, "reverse_kl", temperature=distilled_at), []
    for teacher_logprobs in (None, own):
        policy = Policy(PolicyOptions(sampled_at), chances.log(), chances * 0, chances * 0, None, teacher_logprobs)
        loss = SparseLoss(vocab, options, passes, labels, top, policy)
        sums, grad_hidden, grad_weight = fused(case.hidden[3].repeat(45, 1), loss, chances)
        errors.append(
            max(
                relative_error(*pair)
                for pair in ((sums[0], exact), (grad_hidden.sum(0), h.grad), (grad_weight, w.grad))
            )
        )
    assert errors[0] > 0.3 and errors[1] < 2e-5
