"""What the losses promise besides their values: memory, work, side effects and errors."""

import pytest
import torch
import torch.utils.checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from stillhouse.kernels.head import memory, vocabulary
from stillhouse.kernels.head.dense import DenseHead
from stillhouse.kernels.head.divergence import DistillationOptions
from stillhouse.kernels.head.sparse import SparseHead
from stillhouse.kernels.losses import linear_cross_entropy, linear_kd, linear_topk, linear_topk_kd
from stillhouse.tools.benchmarks.measure import peak_bytes
from tests.support.heads import BACKENDS, check_loss, make_case
from tests.support.oracle import relative_error

KINDS = ["topk", "exact", "ce"]


def loss_of(kind, case):
    """A function that does the student's work alone."""
    if kind == "ce":
        return lambda: linear_cross_entropy(case.hidden, case.weight, case.labels).loss
    if kind == "exact":
        return lambda: linear_kd(case.hidden, case.weight, case.teacher_hidden, case.teacher_weight).loss
    top = linear_topk(case.teacher_hidden, case.teacher_weight, 4)
    return lambda: linear_topk_kd(case.hidden, case.weight, top.ids, top.logprobs, labels=case.labels).loss


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})

    def count(self, *names):
        return sum(name in names for name in self.names)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("hidden", "weight", "enabled", "matmuls"),
    [(True, True, True, 3), (True, False, True, 2), (False, True, True, 2), (True, True, False, 1)],
)
def test_only_the_needed_matmuls_run(kind, hidden, weight, enabled, matmuls):
    case = make_case()
    case.hidden.requires_grad_(hidden), case.weight.requires_grad_(weight)
    run = loss_of(kind, case)
    with torch.set_grad_enabled(enabled), Operations() as operations:
        loss = run()
        if enabled:
            loss.backward()
    assert operations.count("mm", "addmm", "addmm_") == matmuls + (kind == "exact")


@pytest.mark.parametrize("kind", KINDS)
def test_host_reads_do_not_grow_with_the_chunks(small_tiles, kind):
    reads = []
    for tokens in (3, 30):
        case = make_case(tokens)
        case.weight.requires_grad_()
        run = loss_of(kind, case)
        with Operations() as operations:
            run().backward()
        reads.append(operations.count("_local_scalar_dense", "nonzero", "is_nonzero", "item"))
    assert reads[0] == reads[1]


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_no_host_sync_on_the_gpu(small_tiles, kind):
    case = make_case(dtype=torch.bfloat16, device="cuda")
    case.hidden.requires_grad_(), case.weight.requires_grad_()
    run = loss_of(kind, case)
    run().backward()  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        run().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert case.weight.grad.isfinite().all()


@pytest.mark.parametrize("kind", [*KINDS, "find"])
def test_memory_does_not_grow_with_tokens_times_vocabulary(monkeypatch, kind):
    monkeypatch.setitem(vocabulary.CHUNK_ROWS, "cpu", 32)
    peaks = []
    for tokens in (64, 512):
        case = make_case(tokens, vocab=4000)
        case.hidden.requires_grad_(), case.weight.requires_grad_()
        run = (lambda c=case: linear_topk(c.hidden, c.weight, 4)) if kind == "find" else loss_of(kind, case)
        peaks.append(peak_bytes(run, torch.device("cpu")))
    assert peaks[0] > 32 * 4000 * 4
    assert peaks[1] - peaks[0] < (512 - 64) * 256  # a row of logits would be 16,000 bytes


@pytest.mark.parametrize("kind", KINDS)
def test_no_side_effects_and_backward_can_repeat(kind):
    case = make_case()
    case.hidden.requires_grad_(), case.weight.requires_grad_(), case.teacher_weight.requires_grad_()
    before = {name: value.detach().clone() for name, value in vars(case).items()}
    loss = loss_of(kind, case)()
    assert case.weight.grad is None
    loss.backward(retain_graph=True)
    once = case.weight.grad.clone()
    loss.backward(retain_graph=True)
    (-3 * loss).backward()
    torch.testing.assert_close(case.weight.grad, -once)
    assert case.teacher_weight.grad is None
    assert all(torch.equal(value, before[name]) for name, value in vars(case).items())


@pytest.mark.parametrize("kind", KINDS)
def test_inside_activation_checkpointing_and_on_a_top_k_from_inference_mode(kind):
    case = make_case()
    case.hidden.requires_grad_()
    expected = torch.autograd.grad(loss_of(kind, case)(), case.hidden)
    with torch.inference_mode():
        run = loss_of(kind, case)
    loss = torch.utils.checkpoint.checkpoint(run, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(loss, case.hidden), expected)


def test_no_rows_give_zero():
    weight = torch.randn(5, 4, requires_grad=True)
    out = linear_cross_entropy(torch.empty(0, 4), weight, torch.empty(0, dtype=torch.long))
    out.loss.backward()
    assert out.loss == 0 and not weight.grad.any()


def test_autocast_is_honoured():
    case = make_case()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = linear_cross_entropy(case.hidden, case.weight.requires_grad_(), case.labels).loss
    mixed.backward()
    assert mixed == linear_cross_entropy(case.hidden.bfloat16(), case.weight.bfloat16(), case.labels).loss
    assert case.weight.grad.dtype == torch.float32


def test_float64_passes_gradcheck():
    case = make_case(4, 3, 6, torch.float64)
    top = linear_topk(case.teacher_hidden, case.teacher_weight, 2)

    def loss(hidden, weight):
        return linear_topk_kd(hidden, weight, *top[:2], labels=case.labels, ce_weight=0.3, divergence="jsd").loss

    assert torch.autograd.gradcheck(loss, (case.hidden.requires_grad_(), case.weight.requires_grad_()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": torch.zeros(1, 7, 8)}, r"\[T, D\]"),
        ({"hidden": torch.zeros(7, 8).half()}, "float16"),
        ({"ids": torch.full((7, 2), 45)}, "ids holds 45"),
        ({"ids": torch.zeros(7, 2)}, "integers"),
        ({"logprobs": torch.zeros(7, 3)}, "logprobs"),
        ({"labels": torch.full((7,), -1)}, "labels holds -1"),
        ({"labels": torch.zeros(6, dtype=torch.long)}, "labels"),
        ({"ce_weight": 1.0}, "needs labels"),
        ({"divergence": "kl"}, "forward_kl"),
        ({"tail": "drop"}, "bucket"),
        ({"temperature": 0.0}, "temperature"),
        ({"softcap": -1.0}, "softcap"),
        ({"backend": "cuda"}, "backend"),
        ({"bias": torch.zeros(44)}, r"bias must have shape \[45\]"),
        ({"bias": torch.zeros(45).half()}, "bias is torch.float16"),
        ({"logit_scale": 0.0}, "logit_scale"),
        ({"logit_scale": torch.ones((), requires_grad=True)}, "Python number"),
        ({"token_weights": torch.ones(7, requires_grad=True)}, "detach"),
    ],
)
def test_bad_arguments_are_named(change, message):
    case = make_case()
    top = linear_topk(case.teacher_hidden, case.teacher_weight, 2)
    arguments = {"hidden": case.hidden, "weight": case.weight, "ids": top.ids, "logprobs": top.logprobs}
    with pytest.raises(ValueError, match=message):
        linear_topk_kd(**arguments | change)


def test_cpu_scratch_is_reused_but_never_shared(monkeypatch):
    monkeypatch.setattr(memory, "LARGE_BYTES", 1)
    memory.spare_scratch.clear()
    with torch.inference_mode():
        loss_of("exact", make_case())()
    kept = {raw.data_ptr() for raw in memory.spare_scratch}
    check_loss(make_case(tokens=5), "exact", "torch")
    assert len(kept) == 2 and {raw.data_ptr() for raw in memory.spare_scratch} == kept
    check_loss(make_case(tokens=9), "exact", "torch")  # outgrows them


@pytest.mark.parametrize("gap", [30.0, 95.0, 400.0])
def test_a_label_hundreds_above_or_below_the_rest_keeps_its_gradient(gap):
    """On the CPU the label's gradient is stored divided by the factor of the other columns, which here vanishes."""
    hidden = torch.tensor([[1.0, 0.0], [-1.0, 0.0], [1.0, 0.0]], requires_grad=True)
    weight = torch.tensor([[gap, 1.0], [0.0, 2.0], [1.0, -1.0], [gap - 1, 0.5]], requires_grad=True)
    ids, logprobs = torch.tensor([[0, 3]] * 3), torch.tensor([[0.3, 0.7]] * 3).log()
    loss = linear_topk_kd(hidden, weight, ids, logprobs, tail_logprob=torch.full((3,), -200.0)).loss
    exact = [x.detach().double().requires_grad_() for x in (hidden, weight)]
    expected = -(logprobs.exp() * (exact[0] @ exact[1].T).log_softmax(1).gather(1, ids)).sum()
    for found, wanted in zip(
        torch.autograd.grad(loss, (hidden, weight)), torch.autograd.grad(expected, exact), strict=True
    ):
        assert relative_error(found, wanted) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["exact", "sparse"])
def test_a_label_that_is_the_argmax_counts_as_one_under_a_soft_cap(kind, backend):
    """Each row's largest logit stands twice, so the sparse head too compares the label's with an equal one."""
    backend, device = backend
    case = make_case(tokens=40, device=device)
    vocab = vocabulary.VocabShard(case.weight.repeat(2, 1), 0, 2 * len(case.weight), softcap=3.0)
    chunk = vocabulary.LogitBuffer(vocab, 40).project(case.hidden)
    labels, passes = chunk.logits.argmax(1), vocabulary.select_passes(backend, case.weight)
    head = SparseHead(vocab, passes, labels=labels)
    if kind == "exact":
        head = DenseHead(vocab, passes, case.hidden, vocab, DistillationOptions(), labels)
    assert head.read(chunk, slice(0, 40), for_gradient=True).outputs()["label_is_argmax"].all()
