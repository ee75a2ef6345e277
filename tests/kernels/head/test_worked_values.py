"""Small inputs with known answers, each of a kind that other trainers have got wrong."""

import math

import pytest
import torch

from stillhouse.kernels.head import vocabulary
from stillhouse.kernels.losses import linear_cross_entropy, linear_kd, linear_topk, linear_topk_kd
from tests.support.heads import BACKENDS, check_loss, make_case
from tests.support.oracle import relative_error, token_losses

pytestmark = pytest.mark.parametrize("where", BACKENDS)
P4 = (0.5, 0.3, 0.15, 0.05)


def logs(*probabilities):
    return [math.log(p) for p in probabilities]


def distil(where, logits, ids, logprobs, **options):
    """With an identity head, the hidden states are the logits. Returns the loss and their gradient."""
    backend, device = where
    hidden = torch.tensor([logits], device=device, requires_grad=True)
    teacher = torch.tensor([ids], device=device), torch.tensor([logprobs], device=device)
    out = linear_topk_kd(hidden, torch.eye(len(logits), device=device), *teacher, backend=backend, **options)
    out.loss.backward()
    return out.loss.item(), hidden.grad[0].tolist()


def test_the_tail_is_an_outcome(where):
    loss, grad = distil(where, logs(0.6, 0.35, 0.03, 0.02), [0, 1], logs(*P4[:2]))
    assert loss == pytest.approx(0.139853, abs=1e-6)
    assert grad == pytest.approx([0.10, 0.05, -0.09, -0.06], abs=1e-6)


@pytest.mark.parametrize("tail", ["bucket", "renormalize"])
@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
def test_equal_distributions_give_zero(where, tail, divergence):
    loss, grad = distil(where, logs(*P4), [0, 1], logs(*P4[:2]), tail=tail, divergence=divergence)
    assert [loss, *grad] == pytest.approx([0] * 5, abs=1e-6)


@pytest.mark.parametrize(
    ("divergence", "beta", "expected"),
    [
        ("forward_kl", 0.5, 0.226289),
        ("reverse_kl", 0.5, 0.311239),
        ("jsd", 0.1, 0.020737),
        ("jsd", 0.5, 0.063288),
        ("jsd", 0.9, 0.026511),
        ("total_variation", 0.5, 0.3),
    ],
)
def test_two_outcomes(where, divergence, beta, expected):
    loss, _ = distil(where, logs(0.6, 0.4), [0, 1], logs(0.9, 0.1), divergence=divergence, jsd_beta=beta)
    assert loss == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("beta", [0.0, 1.0, -0.1, math.nan])
def test_beta_outside_the_open_interval_is_refused(where, beta):
    with pytest.raises(ValueError, match="jsd_beta"):
        distil(where, logs(0.6, 0.4), [0, 1], logs(0.9, 0.1), divergence="jsd", jsd_beta=beta)


@pytest.mark.parametrize("k", [0, 2, 3])
def test_jsd_with_vanishing_probabilities(where, k):
    backend, device = where
    teacher, eye = torch.tensor([[0.0, -1, -200]], device=device), torch.eye(3, device=device)
    hidden = torch.tensor([[-1.0, 0, -200]], device=device, requires_grad=True)
    if k:
        ids, logprobs, tail = linear_topk(teacher, eye, k, backend=backend)
        out = linear_topk_kd(hidden, eye, ids, logprobs, tail_logprob=tail, divergence="jsd", backend=backend)
    else:
        out = linear_kd(hidden, eye, teacher, eye, divergence="jsd", backend=backend)
    out.loss.backward()
    assert out.loss.item() == pytest.approx(0.110944, abs=1e-6)
    assert hidden.grad[0].tolist() == pytest.approx([-0.098306, 0.098306, 0], abs=1e-6)


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd", "total_variation"])
@pytest.mark.parametrize("tail", ["bucket", "renormalize"])
def test_empty_slots_change_nothing(where, divergence, tail):
    logits, options = logs(0.6, 0.35, 0.03, 0.02), {"divergence": divergence, "tail": tail}
    loss, grad = distil(where, logits, [0, 1], logs(*P4[:2]), **options)
    for empty_id, empty_logprob in [(-1, -math.inf), (-1, 0.0), (-1, math.nan), (0, -math.inf), (3, -math.inf)]:
        padded = distil(where, logits, [0, empty_id, 1], [math.log(0.5), empty_logprob, math.log(0.3)], **options)
        assert [padded[0], *padded[1]] == pytest.approx([loss, *grad], abs=1e-6)
    loss, grad = distil(where, logits, [-1, -1], [-math.inf] * 2, **options)
    assert [loss, *grad] == pytest.approx([0] * 5, abs=1e-6)


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
@pytest.mark.parametrize("mass", [1.0, 1.000001])
@pytest.mark.parametrize("tail_given", [False, True])
def test_a_top_k_that_holds_all_the_mass_stays_finite(where, divergence, mass, tail_given):
    tail = torch.tensor([-math.inf], device=where[1]) if tail_given else None
    loss, grad = distil(where, logs(*P4), [0, 1], logs(mass / 2, mass / 2), divergence=divergence, tail_logprob=tail)
    assert 0 < loss < 100 and all(map(math.isfinite, grad))
    assert grad[2] > 0  # the student's own tail is pushed down


def test_columns_past_the_end_of_a_tile_are_not_zeros(where):
    backend, device = where
    hidden, label = -torch.arange(10.0, 15, device=device)[None], torch.tensor([0], device=device)
    out = linear_cross_entropy(hidden, torch.eye(5, device=device), label, backend=backend)
    assert out.loss.item() == pytest.approx(0.451914, abs=1e-6)


@pytest.mark.parametrize("kind", ["topk", "exact", "ce"])
def test_each_row_has_its_own_weight(where, kind):
    case = make_case(tokens=4, device=where[1])
    case.token_weights = torch.tensor([0.0, 1, 2, -1], device=where[1])
    check_loss(case, kind, where[0])


def test_a_masked_chunk_changes_nothing(where, small_tiles):
    case, kept = make_case(device=where[1]), [0, 1, 2, 6]
    case.labels[1], case.labels[3:6] = 4, -100
    ids, logprobs, tail = linear_topk(case.teacher_hidden, case.teacher_weight, 5)
    case.hidden[3:6], ids[3:6], logprobs[3:6], tail[3:6] = math.nan, 10**6, math.nan, math.nan
    hidden, weight = case.hidden.requires_grad_(), case.weight.requires_grad_()
    out = linear_topk_kd(
        hidden, weight, ids, logprobs, tail_logprob=tail, labels=case.labels, ce_weight=1.0, backend=where[0]
    )
    (out.loss / 4).backward()

    h, w = hidden.detach()[kept].requires_grad_(), weight.detach().clone().requires_grad_()
    kd, ce = token_losses(h @ w.T, case.teacher_hidden[kept] @ case.teacher_weight.T, case.labels[kept], ids[kept])
    (kd + ce).mean().backward()
    assert out.loss.item() / 4 == pytest.approx((kd + ce).mean().item(), rel=1e-5)
    assert relative_error(weight.grad, w.grad) < 1e-5 and relative_error(hidden.grad[kept], h.grad) < 1e-5
    assert not hidden.grad[3:6].any()


def test_bf16_weight_gradient_does_not_decay_with_the_number_of_chunks(where, monkeypatch):
    backend, device = where
    case = make_case(tokens=1024, vocab=16, dtype=torch.bfloat16, device=device)
    exact = case.weight.double().requires_grad_()
    token_losses(case.hidden.double() @ exact.T, None, case.labels)[1].sum().backward()
    errors = []
    for rows in (1024, 8 if (backend, device) == ("triton", "cpu") else 1):  # the interpreter is slow to launch
        monkeypatch.setitem(vocabulary.CHUNK_ROWS, device, rows)
        weight = case.weight.clone().requires_grad_()
        linear_cross_entropy(case.hidden, weight, case.labels, backend=backend).loss.backward()
        errors.append(relative_error(weight.grad, exact.grad))
    plain = case.weight.clone().requires_grad_()
    token_losses(case.hidden @ plain.T, None, case.labels)[1].sum().backward()
    assert errors[1] < 1.1 * errors[0] < 3 * relative_error(plain.grad, exact.grad)


def test_row_offsets_are_64_bit(where):
    """Three rows that lie as far apart as rows 0, 7,100 and 14,200 of 151,936 logits. Only they are touched."""
    backend, device = where
    stride = 151_936 * 7_100
    logits = torch.empty(2 * stride + 32, dtype=torch.float16, device=device).as_strided((3, 32), (stride, 1))
    values = torch.randn(3, 32, device=device).half()
    logits.copy_(values)
    passes = vocabulary.select_passes(backend, logits)
    row_max, exp_sums, _ = passes.row_sums(logits, (1.0,), None, consume=True)
    torch.testing.assert_close(row_max + exp_sums[0].log(), values.float().logsumexp(1))
    passes.sparse_gradient(logits, row_max, 1 / exp_sums, (1.0,), None)
    torch.testing.assert_close(logits, values.float().softmax(1).half())
