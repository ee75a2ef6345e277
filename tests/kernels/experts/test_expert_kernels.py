"""The grouped matmuls and the permutations, against float64 formulas."""

import pytest
import torch
import torch.nn.functional as F

from stillhouse.kernels import backends, matmul
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.experts.permutation import Permutation
from tests.support.heads import BACKENDS
from tests.support.oracle import relative_error

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def one_rounding(dtype):
    """Bounds the relative error of sums in fp32 that are rounded once. The interpreter truncates to bf16."""
    return max(2e-6, torch.finfo(dtype).eps * (0.6 if dtype == torch.bfloat16 else 0.3))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("counts", "inputs", "outputs", "input_major", "biased"),
    [
        ([0, 150, 1, 0, 9], 24, 13, False, range(0)),
        ([64, 63, 65, 0], 70, 130, True, range(40, 110)),
        ([129, 2], 136, 264, False, range(264)),
        ([0], 8, 8, True, range(8)),
    ],
)
def test_grouped_matmuls_round_only_their_result(
    monkeypatch, backend, dtype, counts, inputs, outputs, input_major, biased
):
    if (backend, dtype) == (("triton", "cpu"), torch.bfloat16):
        pytest.skip("Triton's interpreter has no bf16 matmul")
    torch.manual_seed(0)
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", torch.backends.mkldnn.is_available())  # which takes the widest case
    device = torch.device(backend[1])
    kernels = select_twin("experts.matmul", backend[0], device)

    def stack():
        stored = torch.randn(len(counts), *((inputs, outputs) if input_major else (outputs, inputs)), device=device)
        return stored if input_major else stored.mT

    x, grad = (torch.randn(sum(counts), width, device=device).to(dtype) for width in (inputs, outputs))
    matrices = stack().to(dtype)
    bias = torch.randn(len(counts), len(biased), device=device).to(dtype)
    ends = torch.tensor(counts, device=device).cumsum(0).int()
    exact_x, exact_matrices, exact_bias = (tensor.double().requires_grad_() for tensor in (x, matrices, bias))
    whole_bias = F.pad(exact_bias, (biased.start, outputs - biased.stop))
    exact = torch.cat([rows @ exact_matrices[e] + whole_bias[e] for e, rows in enumerate(exact_x.split(counts))])
    exact.backward(grad.double())

    out = kernels.multiply(x, matrices, ends, bias if biased else None, biased.start)
    assert out.shape == exact.shape and out.dtype == dtype
    if len(x):
        roundings = 2 if biased and backend[0] == "torch" else 1
        assert relative_error(out, exact) < roundings * one_rounding(dtype)
        assert relative_error(kernels.multiply(grad, matrices.mT, ends), exact_x.grad) < one_rounding(dtype)
        total = x.clone()
        kernels.add_product(total, grad, matrices.mT, ends)
        assert relative_error(total, x.double() + exact_x.grad) < one_rounding(dtype)

    # Each buffer is added to twice: once with the other, and once while that is frozen.
    matrices_grad, bias_grad = stack(), torch.randn(bias.shape, device=device)
    expected_matrices, expected_bias = matrices_grad + 2 * exact_matrices.grad, bias_grad + 2 * exact_bias.grad
    kernels.add_grads(x, grad, ends, matrices_grad, bias_grad if biased else None, biased.start)
    kernels.add_grads(x, grad, ends, matrices_grad, None)
    assert relative_error(matrices_grad, expected_matrices) < 2e-6  # one rounding to fp16 would give 2e-4
    if biased:
        kernels.add_grads(None, grad, ends, None, bias_grad, biased.start)
        assert relative_error(bias_grad, expected_bias) < 2e-6


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("tokens", "per_token", "experts"), [(0, 2, 3), (1, 1, 1), (7, 3, 9), (3000, 3, 2)])
def test_the_sort_is_stable_and_puts_choices_of_no_expert_last(backend, tokens, per_token, experts):
    torch.manual_seed(0)
    chosen = torch.randint(experts + 1, (tokens, per_token), device=backend[1])
    row_of_choice, ends = select_twin("experts.permute", backend[0], chosen.device).sort(chosen, experts)
    flat = chosen.flatten().tolist()
    choice_of_row = sorted(range(len(flat)), key=flat.__getitem__)
    assert row_of_choice.flatten()[choice_of_row].tolist() == list(range(len(flat)))
    assert ends.tolist() == [sum(value <= expert for value in flat) for expert in range(experts)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("per_token", "width", "choices", "is_weighted"),
    [(3, 24, range(5), True), (6, 1100, range(2, 6), True), (1, 7, range(5), False), (2, 8, range(5, 6), True)],
    ids=["all", "some are left out", "unweighted", "all are left out"],
)
def test_permutations_round_only_their_result(monkeypatch, backend, dtype, per_token, width, choices, is_weighted):
    torch.manual_seed(0)
    tokens, experts, device = 5, 5, backend[1]
    if device == "cpu":
        monkeypatch.setattr(backends, "auto_backend", lambda device: backend[0])
    chosen = torch.randint(choices.start, choices.stop, (tokens, per_token), device=device)
    kept = chosen.flatten().argsort(stable=True)[: int((chosen < experts).sum())]
    is_copy = F.one_hot(kept // per_token, tokens).double()  # [rows, tokens]

    def draw(rows):
        return torch.randn(rows, width, device=device).to(dtype)

    x, rows, grad_rows, grad_sums = draw(tokens), draw(len(kept)), draw(len(kept)), draw(tokens)
    weights = torch.rand(tokens, per_token, device=device) if is_weighted else torch.ones(tokens, 1, device=device)
    exact = [tensor.double().requires_grad_() for tensor in (x, rows, weights)]
    expected = is_copy @ exact[0], is_copy.T @ (exact[1] * exact[2].flatten()[kept, None])
    torch.autograd.backward(expected, (grad_rows.double(), grad_sums.double()))

    permutation = Permutation(chosen, experts)
    permuted = permutation.permute(x.requires_grad_(), len(kept))
    sums = permutation.unpermute(rows.requires_grad_(), weights.requires_grad_() if is_weighted else None)
    torch.autograd.backward((permuted, sums), (grad_rows, grad_sums))
    assert torch.equal(permuted.double(), expected[0])
    for found, wanted in [(sums, expected[1]), (x.grad, exact[0].grad), (rows.grad, exact[1].grad)]:
        assert found.dtype == dtype and (found - wanted).norm() <= one_rounding(dtype) * wanted.norm()
    if is_weighted:
        assert (weights.grad - exact[2].grad).norm() <= 2e-6 * exact[2].grad.norm()
