"""The layer kernels, the update and the two-stage top-k, against float64 formulas.

A 16-bit result is held to the error that the same formula makes in that dtype, in plain PyTorch. Triton's
interpreter truncates to bf16 where a GPU rounds, which alone doubles the error.
"""

import pytest
import torch
import torch.nn.functional as F

from stillhouse.kernels import matmul
from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.head.topk import largest
from stillhouse.kernels.layer import clamped_gate_torch, gate_torch, ops
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.optim.update_torch import AdamStep
from tests.support.heads import BACKENDS
from tests.support.oracle import relative_error
from tests.support.precision import assert_as_precise_as_pytorch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def outputs_and_grads(function, inputs, trained):
    """By name. Only the first `trained` inputs get a gradient."""
    inputs = [x.detach().requires_grad_(index < trained) for index, x in enumerate(inputs)]
    with torch.set_grad_enabled(trained > 0):
        outputs = list(function(*inputs))
    results = {f"output {index}": output.detach().clone() for index, output in enumerate(outputs)}
    if trained:
        generator = torch.Generator().manual_seed(1)
        # Values that every dtype holds exactly.
        upstream = [(torch.randn(y.shape, generator=generator) * 32).round().to(y) / 32 for y in outputs]
        sum((y * grad).sum() for y, grad in zip(outputs, upstream, strict=True)).backward()
    return results | {f"gradient {index}": x.grad for index, x in enumerate(inputs) if x.grad is not None}


def compare(ours, formula, shapes, device, dtype, fp32_tolerance=1e-5):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
    exact = outputs_and_grads(formula, [x.double() for x in inputs], trained=len(inputs))
    plain = outputs_and_grads(formula, inputs, trained=len(inputs))
    # Frozen weights, and no gradient at all, each take a shorter path.
    for trained in {len(inputs), 1, 0}:
        found = outputs_and_grads(ours, inputs, trained)
        frozen = {f"gradient {index}" for index in range(trained, len(inputs))}
        for name in exact.keys() - frozen:
            if dtype == torch.float32:
                assert relative_error(found[name], exact[name]) < fp32_tolerance, name
            else:
                assert_as_precise_as_pytorch(found[name], plain[name], exact[name], name=name)


def normed(x, weight, offset):
    return F.rms_norm(x, weight.shape, offset + weight, eps=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "width", "offset"), [(70, 576, 0.0), (1, 24, 1.0)])
def test_norm_with_and_without_the_residual(backend, dtype, tokens, width, offset):
    options = NormSettings(1e-3, offset), ops.select_kernels(backend[0], torch.device(backend[1]))
    compare(
        lambda x, y, w: (*ops.add_rms_norm(x, y, w, *options), ops.rms_norm(y, w, *options)),
        lambda x, y, w: (x + y, normed(x + y, w, offset), normed(y, w, offset)),
        [(tokens, width), (tokens, width), (width,)], backend[1], dtype,
    )  # fmt: skip


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "size", "pairs", "norms"), [(3, 80, 40, False), (3, 128, 64, True), (17, 24, 3, True), (17, 24, 6, False)]
)
def test_rope_on_a_slice_of_the_heads(backend, dtype, heads, size, pairs, norms):
    kernels = ops.select_kernels(backend[0], torch.device(backend[1]))
    angles = torch.randn(3, pairs, device=backend[1])

    def turn(x, weight):
        x = normed(x, weight, 1.0) if norms else x
        first, second, rest = x.split([pairs, pairs, size - 2 * pairs], -1)
        cos, sin = (table(angles.double()).to(x.dtype)[:, None] for table in (torch.cos, torch.sin))
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def formula(x, q_weight, k_weight):
        q, k, v = x[:, 1:].split([2 * heads, heads, heads], 1)
        return turn(q, q_weight), turn(k, k_weight), v

    def ours(x, *weights):
        rotation = torch.stack([angles.cos(), angles.sin()], 1)
        return ops.rope(
            x[:, 1:], heads, rotation, *weights if norms else (None, None), NormSettings(1e-3, 1.0), kernels
        )

    compare(ours, formula, [(3, 1 + 4 * heads, size), (size,), (size,)], backend[1], dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["silu", "gelu_tanh"])
def test_gated_activation(monkeypatch, backend, dtype, kind):
    monkeypatch.setattr(gate_torch, "BLOCK_ELEMENTS", 5000)
    kernels = ops.select_kernels(backend[0], torch.device(backend[1]))
    act = F.silu if kind == "silu" else torch.nn.GELU("tanh")
    compare(
        lambda x: [ops.gated(4 * x, kind, kernels)],
        lambda x: [act(4 * x[:, :1100]) * 4 * x[:, 1100:]],
        [(3, 2200)],
        backend[1],
        dtype,
    )
    assert ops.gated(torch.empty(0, 8, device=backend[1]), kind, kernels).shape == (0, 4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_clamped_gate(monkeypatch, backend, dtype):
    monkeypatch.setattr(clamped_gate_torch, "BLOCK_ELEMENTS", 2200)  # two rows
    kernels = ops.select_kernels(backend[0], torch.device(backend[1]))

    def formula(x):
        gate = (4 * x[:, ::2]).clamp(max=3)
        return [gate * (1.702 * gate).sigmoid() * ((4 * x[:, 1::2]).clamp(-3, 3) + 1)]

    compare(lambda x: [ops.clamped_gate(4 * x, 1.702, 3.0, kernels)], formula, [(3, 1100)], backend[1], dtype)
    assert ops.clamped_gate(torch.empty(0, 8, device=backend[1]), 1.702, 3.0, kernels).shape == (0, 4)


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


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("layout", [torch.clone, lambda x: x.T.contiguous().T, lambda x: F.pad(x, (1, 2))[:, 1:-2]])
def test_onednn_adds_a_product_in_blocks(monkeypatch, layout, overwrite):
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", True)
    for name in ("ONEDNN_MIN_ELEMENTS", "ONEDNN_MIN_SIDE", "ONEDNN_BLOCK_ROWS"):
        monkeypatch.setattr(matmul, name, 8)
    torch.manual_seed(0)
    out, left, right = (layout(torch.randn(shape)) for shape in [(19, 21), (19, 70), (70, 21)])
    expected = torch.addmm(out.double(), left.double(), right.double(), beta=0 if overwrite else 1, alpha=0.3)
    matmul.add_matmul(out.fill_(torch.nan) if overwrite else out, left, right, alpha=0.3, overwrite=overwrite)
    assert relative_error(out, expected) < 1e-6


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 5, 70])
@pytest.mark.parametrize(("has_bias", "scale"), [(False, 1.0), (False, 0.3), (True, 0.3)])
def test_a_product_is_written_into_padded_rows(monkeypatch, onednn, rows, has_bias, scale):
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", onednn and torch.backends.mkldnn.is_available())
    monkeypatch.setattr(matmul, "ONEDNN_MIN_ELEMENTS", 0)
    monkeypatch.setattr(matmul, "ONEDNN_BLOCK_ROWS", 8)
    torch.manual_seed(0)
    x, matrix, bias = torch.randn(rows, 50)[:, 3:40], torch.randn(19, 37), torch.randn(19) * has_bias
    padded = torch.full((rows, 24), torch.nan)
    matmul.linear_into(padded[:, :19], x, matrix, bias if has_bias else None, scale)
    torch.testing.assert_close(padded[:, :19], scale * F.linear(x.double(), matrix.double(), bias.double()).float())
    assert padded[:, 19:].isnan().all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_adamw_update(backend):
    torch.manual_seed(0)
    master = torch.randn(2500, device=backend[1])
    update = select_twin("optim.update", backend[0], torch.device(backend[1])).adamw_update
    exact, start = master.double().requires_grad_(), master.clone()
    optimizer = torch.optim.AdamW([exact], 0.01, (0.8, 0.999), 1e-6, 0.1)
    exp_avg = torch.zeros_like(master)
    exp_avg_sq = torch.zeros_like(master)
    rounded = torch.zeros_like(master, dtype=torch.float16)
    for number in (1, 2, 3):
        exact.grad = torch.randn_like(master).double()
        update(
            master,
            exact.grad.float() * 4,
            exp_avg,
            exp_avg_sq,
            rounded,
            AdamStep(number, 0.01, 0.1, 0.8, 0.999, 1e-6, 0.25),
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
