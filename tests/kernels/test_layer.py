"""The layer kernels, the update, the two-stage top-k and the delta rule, against float64 formulas."""

import pytest
import torch
import torch.nn.functional as F

from stillhouse.kernels import matmul
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.head.sparse import largest
from stillhouse.kernels.layer import delta_rule, gate_torch, ops
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.optim.update_torch import AdamStep
from tests.support.heads import BACKENDS
from tests.support.oracle import relative_error

PRECISIONS = [(torch.float32, 1e-5), (torch.bfloat16, 1.5e-2)]


def compare(ours, formula, shapes, device, dtype, tolerance):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    found, expected = (torch.cat([y.flatten() for y in f(*xs)]) for f, xs in ((ours, inputs), (formula, exact)))
    upstream = torch.randn_like(found)
    found.backward(upstream), expected.backward(upstream.double())
    for actual, wanted in [(found, expected), *((a.grad, b.grad) for a, b in zip(inputs, exact, strict=True))]:
        assert wanted is None or relative_error(actual, wanted) < tolerance
    with torch.no_grad():  # which takes a shorter path
        assert relative_error(torch.cat([y.flatten() for y in ours(*inputs)]), expected) < tolerance
    # And so does backward with frozen weights.
    first = inputs[0].detach().requires_grad_()
    torch.cat([y.flatten() for y in ours(first, *(x.detach() for x in inputs[1:]))]).backward(upstream)
    assert relative_error(first.grad, exact[0].grad) < tolerance


def normed(x, weight, offset):
    return x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * (offset + weight)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize(("tokens", "width", "offset"), [(70, 576, 0.0), (1, 24, 1.0)])
def test_norm_with_and_without_the_residual(backend, dtype, tolerance, tokens, width, offset):
    options = NormSettings(1e-3, offset), ops.select_kernels(backend[0], torch.device(backend[1]))
    compare(
        lambda x, y, w: (*ops.add_rms_norm(x, y, w, *options), ops.rms_norm(y, w, *options)),
        lambda x, y, w: (x + y, normed(x + y, w, offset), normed(y, w, offset)),
        [(tokens, width), (tokens, width), (width,)], backend[1], dtype, tolerance,
    )  # fmt: skip


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize(
    ("heads", "size", "pairs", "norms"), [(3, 80, 40, False), (3, 128, 64, True), (17, 24, 3, True), (17, 24, 6, False)]
)
def test_rope_on_a_slice_of_the_heads(backend, dtype, tolerance, heads, size, pairs, norms):
    kernels = ops.select_kernels(backend[0], torch.device(backend[1]))
    angles = torch.randn(3, pairs, device=backend[1])

    def turn(x, weight):
        x = normed(x, weight, 1.0) if norms else x
        turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * (1j * angles.double()).exp()[:, None]
        return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1)

    def formula(x, q_weight, k_weight):
        q, k, v = x[:, 1:].split([2 * heads, heads, heads], 1)
        return turn(q, q_weight), turn(k, k_weight), v

    def ours(x, *weights):
        rotation = torch.stack([angles.cos(), angles.sin()], 1)
        return ops.rope(
            x[:, 1:], heads, rotation, *weights if norms else (None, None), NormSettings(1e-3, 1.0), kernels
        )

    compare(ours, formula, [(3, 1 + 4 * heads, size), (size,), (size,)], backend[1], dtype, tolerance)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("kind", ["silu", "gelu_tanh"])
def test_gated_activation(monkeypatch, backend, dtype, tolerance, kind):
    monkeypatch.setattr(gate_torch, "BLOCK_ELEMENTS", 5000)
    kernels = ops.select_kernels(backend[0], torch.device(backend[1]))
    act = F.silu if kind == "silu" else torch.nn.GELU("tanh")
    compare(
        lambda x: [ops.gated(4 * x, kind, kernels)],
        lambda x: [act(4 * x[:, :1100]) * 4 * x[:, 1100:]],
        [(3, 2200)],
        backend[1],
        dtype,
        tolerance,
    )
    assert ops.gated(torch.empty(0, 8, device=backend[1]), kind, kernels).shape == (0, 4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(13, 24), (70, 130)])
def test_experts_weight_gradients_are_never_rounded_to_16_bits(backend, dtype, outputs, inputs):
    if (backend, dtype) == (("triton", "cpu"), torch.bfloat16):
        pytest.skip("Triton's interpreter has no bf16 matmul")
    torch.manual_seed(0)
    counts, device = [0, 150, 1, 0, 9], torch.device(backend[1])
    grad, x = (torch.randn(sum(counts), width, device=device).to(dtype) for width in (outputs, inputs))
    weight_grad = torch.randn(len(counts), outputs, inputs, device=device)
    by_expert = zip(grad.double().split(counts), x.double().split(counts), strict=True)
    expected = weight_grad + torch.stack([left.T @ right for left, right in by_expert])
    ends = torch.tensor(counts, device=device).cumsum(0).int()
    select_twin("layer.expert_grad", backend[0], device).add_weight_grad(weight_grad, grad, x, ends)
    assert relative_error(weight_grad, expected) < 2e-6  # one rounding to fp16 would give 2e-4


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 5, 70])
@pytest.mark.parametrize("input_major", [False, True])
def test_each_cpu_matmul_routine(monkeypatch, onednn, rows, input_major):
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", onednn and torch.backends.mkldnn.is_available())
    monkeypatch.setattr(matmul, "ONEDNN_MIN_ELEMENTS", 0)
    torch.manual_seed(0)
    x, bias = torch.randn(rows, 50)[:, 3:40], torch.randn(19)
    matrix = torch.randn(37, 19).T if input_major else torch.randn(19, 37)
    out = matmul.linear(x, matrix, bias)
    assert out.is_contiguous()
    torch.testing.assert_close(out, F.linear(x.double(), matrix.double(), bias.double()).float())


@pytest.mark.parametrize("backend", BACKENDS)
def test_adamw_update(backend):
    torch.manual_seed(0)
    master = torch.randn(2500, device=backend[1])
    update = select_twin("optim.update", backend[0], torch.device(backend[1])).adamw_update
    exact, start = master.double().requires_grad_(), master.clone()
    optimizer = torch.optim.AdamW([exact], 0.01, (0.8, 0.999), 1e-6, 0.1)
    mean = torch.zeros_like(master)
    square = torch.zeros_like(master)
    rounded = torch.zeros_like(master, dtype=torch.float16)
    for number in (1, 2, 3):
        exact.grad = torch.randn_like(master).double()
        update(
            master, exact.grad.float() * 4, mean, square, rounded, AdamStep(number, 0.01, 0.1, 0.8, 0.999, 1e-6, 0.25)
        )
        optimizer.step()
    assert relative_error(master - start, exact - start) < 2e-5 and torch.equal(rounded, master.half())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("width", "k"), [(5003, 16), (1024, 8), (700, 1)])
def test_top_k_in_two_stages(backend, width, k):
    torch.manual_seed(0)
    logits = torch.randn(4, width + 64, device=backend[1])[:, :width] - 9
    logits[1, -k:] += 20  # all in the last, short block
    logits[2] = logits[2].round()  # ties
    values, columns = largest(logits, k, select_twin("head.passes", backend[0], logits.device))
    assert torch.equal(values.sort(descending=True).values, logits.topk(k).values)
    assert torch.equal(logits.gather(1, columns), values) and all(len(set(row)) == k for row in columns.tolist())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_delta_rule_restarts_with_each_document(device):
    lengths, on_gpu = [150, 1, 64], device == "cuda" and pytest.importorskip("fla")

    def formula(q, k, v, g, beta):
        q, k, outs = F.normalize(q, dim=-1) / 32**0.5, F.normalize(k, dim=-1), []
        for token in range(len(q)):
            if token in (0, 150, 151):
                state = q.new_zeros(2, 32, 32)
            state = state * (-3 * g[token].square()).exp()[:, None, None]
            error = v[token] - torch.einsum("hkv,hk->hv", state, k[token])
            state = state + torch.einsum("h,hk,hv->hkv", beta[token].sigmoid(), k[token], error)
            outs.append(torch.einsum("hkv,hk->hv", state, q[token]))
        return outs

    def ours(q, k, v, g, beta):
        rule = delta_rule.through_fla if on_gpu else delta_rule.chunked
        bounds = torch.tensor([0, 150, 151, 215], device=device)
        return rule(q, k, v, -3 * g.float().square(), beta.sigmoid(), lengths, bounds)[:1]

    compare(
        ours,
        formula,
        [(215, 2, 32)] * 3 + [(215, 2)] * 2,
        device,
        *((torch.bfloat16, 4e-2) if on_gpu else (torch.float32, 5e-5)),
    )
