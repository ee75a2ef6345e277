"""Every loss and option against the float64 formula, on each back end."""

import pytest
import torch
import torch.distributed as dist

from stillhouse.kernels.head import vocabulary
from stillhouse.kernels.losses import linear_cross_entropy, linear_kd, linear_topk, linear_topk_kd
from tests.support.heads import BACKENDS, check_loss, interpreted, make_case, plain_logits
from tests.support.oracle import capped, outcomes, relative_error, token_losses
from tests.support.ranks import run_ranks

DIVERGENCES = ["forward_kl", "reverse_kl", "jsd", "total_variation"]
MIXES = [
    pytest.param({}, id="plain"),
    pytest.param({"kd_weight": 0.7, "ce_weight": 0.4}, id="with-ce"),
    pytest.param({"kd_weight": 0.7, "ce_weight": 0.4, "temperature": 2.0, "softcap": 5.0, "jsd_beta": 0.2}, id="all"),
    pytest.param({"ce_weight": 0.4, "softcap": 5.0, "affine": True}, id="bias-and-scale"),
]


@pytest.mark.parametrize("where", BACKENDS)
@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize(("kind", "tail"), [("topk", {}), ("topk", {"tail": "renormalize"}), ("exact", {})])
def test_distillation(small_tiles, where, divergence, mix, kind, tail):
    check_loss(make_case(device=where[1]), kind, where[0], divergence=divergence, **mix, **tail)


@pytest.mark.parametrize("where", BACKENDS)
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("affine", [False, True])
def test_cross_entropy(small_tiles, where, softcap, affine):
    check_loss(make_case(device=where[1]), "ce", where[0], softcap=softcap, affine=affine)


def test_a_scale_without_a_bias_and_a_bias_that_forbids_tokens():
    case = make_case()
    hidden, labels = case.hidden.requires_grad_(), case.labels.clamp_min(2)
    for options in ({"logit_scale": 0.25}, {"bias": torch.tensor([-torch.inf] * 2 + [0.0] * 43)}):
        loss = linear_cross_entropy(hidden, case.weight, labels, **options).loss
        expected = token_losses(plain_logits(hidden, case.weight, **options), None, labels)[1].sum()
        assert relative_error(*(torch.autograd.grad(value, hidden)[0] for value in (loss, expected))) < 1e-5
        assert relative_error(loss, expected) < 1e-6


@pytest.mark.parametrize("where", BACKENDS)
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_top_k_of_the_whole_vocabulary_has_no_tail(where, divergence):
    check_loss(make_case(vocab=9, device=where[1]), "topk", where[0], k=9, divergence=divergence, ce_weight=0.5)


@pytest.mark.parametrize("where", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["topk", "exact", "ce"])
def test_half_precision(small_tiles, where, dtype, kind):
    options = {} if kind == "ce" else {"ce_weight": 0.5, "temperature": 2.0}
    check_loss(make_case(dtype=dtype, device=where[1]), kind, where[0], affine=kind == "topk", **options)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["topk", "exact", "ce"])
@pytest.mark.parametrize("vocab", [50_257, 151_936])
def test_production_widths_on_the_gpu(monkeypatch, kind, vocab):
    monkeypatch.setitem(vocabulary.CHUNK_ROWS, "cuda", 256)
    check_loss(make_case(600, 256, vocab, torch.bfloat16, "cuda"), kind, "auto", k=64)


def test_fp16_keeps_tiny_token_weights_and_tiny_probabilities():
    case = make_case(tokens=4, vocab=40_000, dtype=torch.float16)
    weight = case.weight.requires_grad_()
    out = linear_cross_entropy(case.hidden, weight, case.labels, token_weights=torch.full((4,), 1e-9))
    (out.loss * 1e12).backward()
    exact = weight.detach().double().requires_grad_()
    (1e3 * token_losses(case.hidden.double() @ exact.T, None, case.labels)[1].sum()).backward()
    # Row by row, so that the label rows cannot hide the many rare ones.
    errors = (weight.grad - exact.grad).norm(dim=1) / exact.grad.norm(dim=1)
    assert errors.quantile(0.99) < 0.01


@pytest.mark.parametrize("where", BACKENDS)
@pytest.mark.parametrize("softcap", [None, 4.0])
def test_linear_topk(small_tiles, where, softcap):
    case = make_case(device=where[1])
    top = linear_topk(case.hidden, case.weight, 6, temperature=0.7, softcap=softcap, backend=where[0])
    expected = (capped(case.hidden.double() @ case.weight.double().T, softcap) / 0.7).log_softmax(1)
    assert torch.equal(top.ids, expected.topk(6).indices)
    torch.testing.assert_close(top.logprobs, expected.topk(6).values.float())
    torch.testing.assert_close(top.tail_logprob, expected.scatter(1, top.ids, -torch.inf).logsumexp(1).float())


def test_tail_is_exact_where_one_minus_the_sum_is_zero():
    top = linear_topk(torch.tensor([[0.0, -40.0, -41.0]]), torch.eye(3), 1)
    assert top.logprobs.exp().sum() == 1
    assert top.tail_logprob.item() == pytest.approx(torch.tensor([-40.0, -41.0]).logsumexp(0).item())


def test_slots_past_the_vocabulary_are_empty():
    case = make_case(vocab=4)
    top = linear_topk(case.teacher_hidden, case.teacher_weight, 6)
    assert (top.ids[:, 4:] == -1).all()
    sparse = linear_topk_kd(case.hidden, case.weight, top.ids, top.logprobs, divergence="reverse_kl")
    exact = linear_kd(case.hidden, case.weight, case.teacher_hidden, case.teacher_weight, divergence="reverse_kl")
    torch.testing.assert_close(sparse.loss, exact.loss)


@pytest.mark.parametrize("where", BACKENDS)
def test_reported_sums(small_tiles, where):
    case = make_case(tokens=12, device=where[1])
    teacher_hidden = case.hidden + 0.4 * torch.randn_like(case.hidden)
    student_logits, p = case.hidden @ case.weight.T, (teacher_hidden @ case.weight.T).softmax(1)
    agree = student_logits.argmax(1) == p.argmax(1)
    assert 0 < agree.sum() < 12
    ids, logprobs, tail = linear_topk(teacher_hidden, case.weight, 3)
    common = {"token_weights": case.token_weights, "backend": where[0]}
    sparse = linear_topk_kd(case.hidden, case.weight, ids.flip(1), logprobs.flip(1), tail_logprob=tail, **common)
    exact = linear_kd(case.hidden, case.weight, teacher_hidden, case.weight, **common)
    for out, seen, mass in ((sparse, outcomes(p, ids, "bucket"), p.gather(1, ids)), (exact, p, p)):
        torch.testing.assert_close(out.teacher_entropy, -(seen * seen.log()).sum(1) @ case.token_weights)
        torch.testing.assert_close(out.teacher_mass, mass.sum(1) @ case.token_weights)
        torch.testing.assert_close(out.top1_agreement, agree.float() @ case.token_weights)


@pytest.mark.parametrize(("student_rows", "teacher_rows"), [(64, 72), (72, 64)])
def test_heads_of_different_sizes_are_cut_to_the_shared_rows(student_rows, teacher_rows):
    case = make_case(vocab=72)
    weight = case.weight[:student_rows].requires_grad_()
    biases = {"bias": case.bias[:student_rows], "teacher_bias": case.teacher_bias[:teacher_rows]}
    linear_kd(case.hidden, weight, case.teacher_hidden, case.teacher_weight[:teacher_rows], **biases).loss.backward()
    exact = weight.detach().double().requires_grad_()
    teacher_logits = case.teacher_hidden @ case.teacher_weight[:64].T + case.teacher_bias[:64]
    token_losses(case.hidden.double() @ exact[:64].T + case.bias[:64], teacher_logits, None)[0].sum().backward()
    assert relative_error(weight.grad, exact.grad) < 1e-5


def _check_sharded(cuts, backend):
    vocabulary.CHUNK_ROWS["cpu"] = 4
    rank, case = dist.get_rank(), make_case()
    shard = {"rows": slice(cuts[rank], cuts[rank + 1]), "group": dist.group.WORLD}
    check_loss(case, "ce", backend, **shard)
    for kind in ("topk", "exact"):
        check_loss(case, kind, backend, affine=True, **shard)
        for divergence in DIVERGENCES:
            check_loss(case, kind, backend, divergence=divergence, ce_weight=0.5, temperature=2.0, softcap=5.0, **shard)
    # All picked ids on the first shard, which they exhaust.
    case.teacher_hidden[:, 0], case.teacher_weight[: cuts[1], 0] = 3.0, 4.0
    check_loss(case, "topk", backend, k=cuts[1], ce_weight=0.5, **shard)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=interpreted)])
def test_vocabulary_sharded_unevenly(backend):
    run_ranks(3, _check_sharded, [0, 3, 30, 45], backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["topk", "ce"])
@pytest.mark.parametrize("rise", [12.0, 20.0, 120.0])
def test_logits_that_rise_far_above_the_first_blocks(small_tiles, backend, kind, rise):
    """The kernel that keeps its exponentials must then rescale those that it has written, or they would overflow."""
    backend, device = backend
    case = make_case(vocab=100, device=device)
    case.bias += rise / 0.6 * (torch.arange(100, device=device) // 40) - 2 * rise / 0.6
    check_loss(case, kind, backend, affine=True)
