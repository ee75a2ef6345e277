import importlib.machinery
import importlib.util
import sys
import types
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import flex_attention, varlen

from stillhouse.core.checkpoint.models import open_model
from stillhouse.core.model import attention
from tests.support.models import make_pack
from tests.support.oracle import relative_error

LENGTHS = [150, 1, 37]


def formula(q, k, v, bounds, scale, left, cap):
    """Attention over the whole pack with one mask. `left` is how many earlier tokens each one sees."""
    index = torch.arange(len(q), device=q.device)
    document = torch.bucketize(index, bounds, right=True)
    distance = index[:, None] - index
    mask = (document[:, None] == document) & (distance >= 0) & (distance <= (len(q) if left < 0 else left))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * scale
    scores = cap * torch.tanh(scores / cap) if cap else scores
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(~mask, -torch.inf).softmax(-1), v)


def check_path(path, window, cap, device="cpu", dtype=torch.float32, tolerance=1e-5, backward=True, lengths=LENGTHS):
    torch.manual_seed(0)
    pack = make_pack(lengths, device)
    inputs = [torch.randn(sum(lengths), heads, 64, device=device).to(dtype) for heads in (4, 2, 2)]
    exact = [x.double().requires_grad_() for x in inputs]
    out = attention.PATHS[path](*(x.requires_grad_(backward) for x in inputs), pack, attention.Scores(0.2, window, cap))
    expected = formula(*exact, pack.cumulative.long(), 0.2, -1 if window is None else window - 1, cap)
    assert relative_error(out, expected) < tolerance
    if backward:
        upstream = torch.randn_like(out)
        out.backward(upstream), expected.backward(upstream.double())
        assert all(
            relative_error(ours.grad, theirs.grad) < tolerance for ours, theirs in zip(inputs, exact, strict=True)
        )


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(("path", "cap"), [("sdpa", None), ("maths", None), ("maths", 2.0)])
def test_cpu_paths(path, cap, window):
    check_path(path, window, cap)


@pytest.mark.cuda
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(
    ("path", "cap"),
    [("flash-attn", None), ("flash-attn", 2.0), ("varlen", None), ("flex", 2.0), ("sdpa", None), ("maths", 2.0)],
)
def test_gpu_paths_in_bf16(path, cap, window):
    if path == "flash-attn":
        pytest.importorskip("flash_attn")
    for lengths in (LENGTHS, [200, 90]):
        check_path(path, window, cap, "cuda", torch.bfloat16, 1.5e-2, lengths=lengths)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [None, 5])
def test_flex_mask_and_cap_without_the_compiler(monkeypatch, window):
    monkeypatch.setattr(
        attention, "_compiled_flex", lambda: (flex_attention.flex_attention, flex_attention.create_block_mask)
    )
    check_path("flex", window, 2.0, backward=False)


@pytest.fixture
def stand_in_kernels(monkeypatch):
    """The GPU kernels' documented conventions, on the CPU: this checks how they are called, not the kernels."""

    def flash(q, k, v, cu_q, cu_k, max_q, max_k, *, softmax_scale, causal, window_size, softcap, dropout_p=0):
        assert causal and cu_q.dtype == torch.int32 and max_q == max_k == max(LENGTHS) and window_size[1] == 0
        return formula(q, k, v, cu_q.long(), softmax_scale, window_size[0], softcap)

    def torch_varlen(q, k, v, *bounds, scale, window_size):
        assert q.shape == k.shape == v.shape
        return flash(q, k, v, *bounds, softmax_scale=scale, causal=True, window_size=window_size, softcap=0)

    module = types.ModuleType("flash_attn")
    module.flash_attn_varlen_func, module.__spec__ = flash, importlib.machinery.ModuleSpec("flash_attn", None)
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    monkeypatch.setattr(varlen, "varlen_attn", torch_varlen)


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(("path", "cap"), [("flash-attn", 2.0), ("varlen", None)])
def test_calls_to_the_gpu_kernels(stand_in_kernels, path, cap, window):
    check_path(path, window, cap)


@pytest.mark.parametrize(
    ("device", "dtype", "installed", "plain", "capped"),
    [
        ("cuda", torch.bfloat16, True, "flash-attn", "flash-attn"),
        ("cuda", torch.bfloat16, False, "varlen", "flex"),
        ("cuda", torch.float32, True, "sdpa", "flex"),
        ("cpu", torch.bfloat16, True, "sdpa", "maths"),
    ],
)
def test_choice_of_path(zoo, monkeypatch, stand_in_kernels, device, dtype, installed, plain, capped):
    spec = replace(open_model(str(zoo()), None, "model.path").spec, head_dim=64)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: installed)
    assert attention.choose_path(spec, torch.device(device), dtype) == plain
    assert attention.choose_path(replace(spec, attention_softcap=50.0), torch.device(device), dtype) == capped
