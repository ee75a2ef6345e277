"""GRPO's terms and the sampled-token term, on stale and foreign samples, through the objective and the fused head."""

from types import SimpleNamespace

import pytest
import torch

from stillhouse.core.config.schema import GrpoConfig
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.objectives.builtin_terms import cross_entropy_term, distillation_term, grpo_terms, logprob_gap_term
from stillhouse.core.objectives.interface import Counts, LossBatch, Term
from stillhouse.core.objectives.objective import Objective, metric_names
from stillhouse.core.teacher.interface import TeacherScores, TeacherStates
from stillhouse.kernels import backends
from stillhouse.kernels.head import vocabulary
from stillhouse.kernels.head.chunks import HeadGradients
from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.kernels.head.topk import find_topk_with_labels
from stillhouse.kernels.head.vocabulary import VocabShard, select_passes
from stillhouse.parallel.mesh import Mesh
from tests.support import oracle
from tests.support.heads import BACKENDS, make_case
from tests.support.oracle import capped, divergence_of, relative_error, token_losses


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    backend, device = request.param
    monkeypatch.setitem(vocabulary.CHUNK_ROWS, device, 5)
    if backend != "auto":
        monkeypatch.setattr(backends, "auto_backend", lambda device: backend)
    return device


def run_objective(hidden, vocab, terms, options, sampled_at, labels, teacher, **tensors):
    """The sums of the metrics, and the gradients of the summed loss."""
    model = SimpleNamespace(vocab=lambda: vocab, mesh=Mesh(hidden.device))
    objective = Objective(model, terms, options, sampled_at)
    tensors = {name: tensor.float() for name, tensor in tensors.items()}
    batch = LossBatch(MicroBatch([], None, labels=labels), teacher, tensors, sample_tensors=tensors)
    gradients = HeadGradients(torch.empty_like(hidden), torch.zeros_like(vocab.weight))
    ones = Counts.of_one_sample(targets=1, policy_tokens=1)
    rows = objective.run(batch, hidden, ones, gradients)
    return objective.metrics([float(rows[name].sum()) for name in metric_names(terms)], ones), gradients


@pytest.mark.parametrize("teacher", ["none", "topk", "exact"])
@pytest.mark.parametrize(("sampled_at", "distilled_at", "cap"), [(0.7, 2.0, 5.0), (1.0, 1.0, None), (0.5, 0.5, None)])
def test_a_stale_sampler_beside_distillation_and_cross_entropy(device, teacher, sampled_at, distilled_at, cap):
    case = make_case(tokens=12, device=device)
    labels = case.labels.clamp_min(0)
    h, w = case.hidden.double().requires_grad_(), case.weight.double().requires_grad_()
    logits = capped(h @ w.T, cap)
    teacher_logits = capped(case.teacher_hidden.double() @ case.teacher_weight.double().T, cap)
    log_q = (logits / sampled_at).log_softmax(1).gather(1, labels[:, None])[:, 0]
    # Ratios below, inside and above the clip, and past the cap, each with advantages of both signs.
    ratios, advantages = h.new_tensor([0.5, 0.9, 1.1, 1.5, 3.0, 1.0] * 2), h.new_tensor([1.3] * 6 + [-0.7] * 6)
    sampler, reference, mask = log_q.detach() - ratios.log(), log_q.detach() + case.token_weights, ratios != 1

    vocab, theirs = (VocabShard(weight, 0, 45, None, cap) for weight in (case.weight, case.teacher_weight))
    passes, options = select_passes("auto", case.weight), DistillationOptions(temperature=distilled_at)
    top = find_topk_with_labels(case.teacher_hidden, theirs, 5, distilled_at, passes, None).top
    top = top if teacher == "topk" else None
    terms = [cross_entropy_term(0.3), logprob_gap_term(), *grpo_terms(0.8, GrpoConfig(kl_weight=0.1))]
    if teacher != "none":
        terms.append(distillation_term(0.6, options, is_exact=teacher == "exact", on_own_samples=True))
    scores = TeacherScores(top, states=TeacherStates(case.teacher_hidden, theirs))
    tensors = {"sampler_logprobs": sampler, "advantages": advantages, "reference_logprobs": reference}
    sums, gradients = run_objective(
        case.hidden, vocab, terms, options, sampled_at, labels, scores, policy_mask=mask, **tensors
    )

    kd, ce = token_losses(logits, teacher_logits, labels, top and top.ids, temperature=distilled_at)
    surrogate, kl = (values[mask].sum() for values in oracle.grpo_terms(log_q, sampler, advantages, reference))
    loss = 0.6 * (teacher != "none") * kd.sum() + 0.3 * ce.sum() + 0.8 * (surrogate + 0.1 * kl)
    loss.backward()
    expected = {"loss": loss.item(), "policy_loss": surrogate.item(), "reference_kl": kl.item(), "clipped_share": 3}
    expected["logprob_gap"] = ratios.log().abs().sum().item()
    assert {name: sums[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert relative_error(gradients.hidden, h.grad) < 2e-5 and relative_error(gradients.weight, w.grad) < 2e-5


@pytest.mark.parametrize(("teacher", "cap"), [("topk", None), ("topk", 5.0), ("exact", 5.0)])
def test_whole_rows_of_logits_beside_each_head_on_each_backend(device, teacher, cap):
    def squared_error(student_logits, teacher_logits):
        return (student_logits - teacher_logits).square().mean(1), {}

    case = make_case(device=device)
    labels = case.labels.clamp_min(0)
    vocab, theirs = (VocabShard(weight, 0, 45, None, cap) for weight in (case.weight, case.teacher_weight))
    passes, options = select_passes("auto", case.weight), DistillationOptions()
    top = find_topk_with_labels(case.teacher_hidden, theirs, 5, 1.0, passes, None).top if teacher == "topk" else None
    distillation = distillation_term(0.6, options, is_exact=teacher == "exact", on_own_samples=False)
    terms = [cross_entropy_term(0.3), distillation, Term("error_loss", squared_error, 0.2)]
    scores = TeacherScores(top, states=TeacherStates(case.teacher_hidden, theirs))
    sums, gradients = run_objective(case.hidden, vocab, terms, options, 1.0, labels, scores)

    h, w = case.hidden.double().requires_grad_(), case.weight.double().requires_grad_()
    logits = capped(h @ w.T, cap)
    teacher_logits = capped(case.teacher_hidden.double() @ case.teacher_weight.double().T, cap)
    kd, ce = token_losses(logits, teacher_logits, labels, top and top.ids)
    loss = (0.6 * kd + 0.3 * ce + 0.2 * squared_error(logits, teacher_logits)[0]).sum()
    loss.backward()
    assert sums["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert relative_error(gradients.hidden, h.grad) < 2e-5 and relative_error(gradients.weight, w.grad) < 2e-5


@pytest.mark.parametrize(("sampled_at", "distilled_at"), [(1.0, 1.0), (0.7, 2.0)])
def test_sparse_reverse_kl_is_unbiased_over_all_the_tokens_that_could_be_sampled(device, sampled_at, distilled_at):
    case = make_case(device=device)
    h, w = case.hidden[3].double().requires_grad_(), case.weight.double().requires_grad_()
    teacher_logits = case.teacher_weight.double() @ case.teacher_hidden[3].double()
    p, q = ((logits / distilled_at).softmax(0) for logits in (teacher_logits, w @ h))
    exact = distilled_at**2 * divergence_of(p, q, "reverse_kl")
    exact.backward()

    labels, passes = torch.arange(45, device=device), select_passes("auto", case.weight)
    chances = ((w @ h).detach() / sampled_at).softmax(0).float()
    vocab, theirs = (VocabShard(weight, 0, 45) for weight in (case.weight, case.teacher_weight))
    found = find_topk_with_labels(case.teacher_hidden[3].repeat(45, 1), theirs, 4, distilled_at, passes, labels)
    options, errors = DistillationOptions("reverse_kl", temperature=distilled_at), []
    for on_own_samples in (False, True):
        term = distillation_term(1.0, options, is_exact=False, on_own_samples=on_own_samples)

        def weighted(chance, function=term.function, **tensors):
            return function(**tensors)[0] * chance, {}

        expectation = Term("kd_loss", weighted, 1.0, inputs=(*term.inputs, *term.sample_tensors, "chance"))
        sums, gradients = run_objective(
            case.hidden[3].repeat(45, 1), vocab, [expectation], options, sampled_at, labels, TeacherScores(*found),
            sampler_logprobs=chances.log(), chance=chances,
        )  # fmt: skip
        pairs = (torch.tensor(sums["loss"]), exact), (gradients.hidden.sum(0), h.grad), (gradients.weight, w.grad)
        errors.append(max(relative_error(*pair) for pair in pairs))
    assert errors[0] > 0.3 and errors[1] < 2e-5
