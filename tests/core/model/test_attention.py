import sys
import types
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import flex_attention, varlen

from stillhouse.core.checkpoint.models import open_model
from stillhouse.core.config.validation import ATTENTION_PATHS
from stillhouse.core.errors import UserError
from stillhouse.core.model import attention, attention_choice
from stillhouse.core.model.spec import Dropout
from tests.support.models import make_pack
from tests.support.oracle import relative_error
from tests.support.runs import assert_same_weights, refusal

LENGTHS = [150, 1, 37]


def formula(q, k, v, bounds, scale, left, cap, causal=True):
    """Attention over the whole pack with one mask. `left` is how many earlier tokens each one sees."""
    index = torch.arange(len(q), device=q.device)
    document = torch.bucketize(index, bounds, right=True)
    distance = index[:, None] - index
    mask = (
        (document[:, None] == document)
        & ((distance >= 0) | (not causal))
        & (distance <= (len(q) if left < 0 else left))
    )
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * scale
    scores = cap * torch.tanh(scores / cap) if cap else scores
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(~mask, -torch.inf).softmax(-1), v)


def choose(zoo, wanted="auto", device="cuda", dtype=torch.bfloat16, **changes):
    spec = replace(open_model(str(zoo()), None, "model.path").spec, **{"head_dim": 64} | changes)
    return attention_choice.choose_path(spec, torch.device(device), dtype, wanted)


def check_path(
    path, window, cap, device="cpu", dtype=torch.float32, tolerance=1e-5, backward=True, lengths=LENGTHS, causal=True
):
    torch.manual_seed(0)
    pack = replace(make_pack(lengths, device), causal=causal)
    inputs = [torch.randn(sum(lengths), heads, 64, device=device).to(dtype) for heads in (4, 2, 2)]
    exact = [x.double().requires_grad_() for x in inputs]
    out = attention.PATHS[path](*(x.requires_grad_(backward) for x in inputs), pack, attention.Scores(0.2, window, cap))
    expected = formula(*exact, pack.cumulative.long(), 0.2, -1 if window is None else window - 1, cap, causal)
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


@pytest.mark.parametrize("path", ["sdpa", "maths"])
def test_cpu_paths_without_the_causal_mask(path):
    check_path(path, None, None, causal=False)


FLASH_CASES = [(path, cap) for path in attention.FLASH_MODULES for cap in (None, 2.0)] + [("varlen", None)]


@pytest.mark.cuda
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(("path", "cap"), [*FLASH_CASES, ("flex", 2.0), ("sdpa", None), ("maths", 2.0)])
def test_gpu_paths_in_bf16(zoo, path, cap, window):
    try:
        choose(zoo, path, head_dim=64)
    except UserError as error:
        pytest.skip(str(error))
    for lengths in (LENGTHS, [200, 90]):
        check_path(path, window, cap, "cuda", torch.bfloat16, 1.5e-2, lengths=lengths)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("window", "causal"), [(None, True), (5, True), (None, False)])
def test_flex_mask_and_cap_without_the_compiler(monkeypatch, window, causal):
    monkeypatch.setattr(
        attention, "_compiled_flex", lambda: (flex_attention.flex_attention, flex_attention.create_block_mask)
    )
    check_path("flex", window, 2.0, backward=False, causal=causal)


def flash_2(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    """These stand-ins have the kernels' signatures and conventions: they check the calls, not the kernels."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32 and max_seqlen_q == max_seqlen_k == max(LENGTHS)
    assert window_size[1] in (-1, 0)
    return formula(q, k, v, cu_seqlens_q.long(), softmax_scale, window_size[0], softcap, causal or not window_size[1])


def flash_3(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, **options):
    assert "dropout_p" not in options
    return flash_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options)


def flash_4(q, k, v, qv=None, *, window_size, **options):
    assert qv is None and -1 not in window_size
    return flash_3(q, k, v, window_size=[-1 if side is None else side for side in window_size], **options), None


def varlen_with_grouped_heads(q, k, v, *bounds, scale, window_size, enable_gqa=False):
    assert enable_gqa and k.shape[1] < q.shape[1]
    return flash_2(q, k, v, *bounds, softmax_scale=scale, window_size=window_size)


def varlen_of_torch_2_11(q, k, v, *bounds, scale, window_size):
    assert q.shape == k.shape == v.shape
    return flash_2(q, k, v, *bounds, softmax_scale=scale, window_size=window_size)


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Lays out the named packages as pip does. Version 4 alone leaves `flash_attn` without an `__init__.py`."""
    files = {
        "flash-attn": ("flash_attn/__init__.py", flash_2),
        "flash-attn-3": ("flash_attn_interface.py", flash_3),
        "flash-attn-4": ("flash_attn/cute/__init__.py", flash_4),
    }
    if any(map(attention_choice._is_installed, files)):
        pytest.skip("a real flash-attn is installed")

    def lay_out(*packages, capability=(9, 0)):
        for package in packages:
            name, function = files[package]
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"from stand_ins import {function.__name__} as flash_attn_varlen_func")
            (tmp_path / f"{package.replace('-', '_')}-1.dist-info").mkdir()
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    monkeypatch.setitem(sys.modules, "stand_ins", types.SimpleNamespace(**{f.__name__: f for _, f in files.values()}))
    yield lay_out
    for name in attention.FLASH_MODULES.values():
        sys.modules.pop(name, None)


ALL = "flash-attn", "flash-attn-3", "flash-attn-4"


@pytest.mark.parametrize(("window", "causal"), [(None, True), (5, True), (None, False)])
def test_calls_to_the_gpu_kernels(install, monkeypatch, window, causal):
    install(*ALL)
    for path in attention.FLASH_MODULES:
        check_path(path, window, 2.0, causal=causal)
    for stand_in in (varlen_with_grouped_heads, varlen_of_torch_2_11):
        monkeypatch.setattr(varlen, "varlen_attn", stand_in)
        check_path("varlen", window, None, causal=causal)


def test_flash_attn_4_runs_when_it_is_installed_alone(zoo, install):
    install("flash-attn-4")
    check_path(choose(zoo), None, None)
    assert choose(zoo) == "flash-attn-4" and choose(zoo, dropout=Dropout(attention=0.1)) == "sdpa"


@pytest.mark.parametrize(
    ("packages", "capability", "changes", "expected"),
    [
        (ALL, (9, 0), {}, "flash-attn-4"),
        (ALL, (10, 0), {"attention_softcap": 50.0}, "flash-attn-4"),
        (ALL[:2], (9, 0), {}, "flash-attn-3"),
        (ALL, (9, 0), {"head_dim": 192}, "flash-attn-3"),
        (ALL, (8, 0), {}, "flash-attn-2"),
        (ALL, (9, 0), {"dropout": Dropout(attention=0.1)}, "flash-attn-2"),
        (ALL, (9, 0), {"dropout": Dropout(attention=0.1), "attention_softcap": 50.0}, "maths"),
        (ALL[1:], (12, 0), {}, "varlen"),
        ((), (9, 0), {}, "varlen"),
        ((), (9, 0), {"attention_softcap": 50.0}, "flex"),
        (ALL, (7, 5), {}, "sdpa"),
        (ALL, (9, 0), {"dtype": torch.float32}, "sdpa"),
        (ALL, (9, 0), {"device": "cpu"}, "sdpa"),
        (ALL, (9, 0), {"device": "cpu", "attention_softcap": 50.0}, "maths"),
        (ALL, (9, 0), {"wanted": "varlen"}, "varlen"),
    ],
)
def test_choice_of_path(zoo, install, packages, capability, changes, expected):
    install(*packages, capability=capability)
    assert choose(zoo, **changes) == expected


def test_a_path_that_cannot_run_is_refused_with_the_cause(zoo, install, tmp_path):
    install("flash-attn", "flash-attn-4", capability=(8, 0))
    assert "flash-attn-4 needs a Hopper" in refusal(choose, zoo, "flash-attn-4")
    assert "These can run: sdpa, flex, maths" in refusal(choose, zoo, "varlen", "cuda", torch.float32)
    install(capability=(9, 0))
    assert "flash-attn-3, which is not installed" in refusal(choose, zoo, "flash-attn-3")
    (tmp_path / "flash_attn/cute/__init__.py").write_text("raise OSError('no libcuda')")
    assert "(no libcuda). Install it again, or set model.attention=flash-attn-2" in refusal(choose, zoo)


def test_the_config_names_each_models_path(bench, monkeypatch):
    assert {"auto", *attention.PATHS} == set(ATTENTION_PATHS)
    settings = {"teacher.path": bench.zoo(seed=1), "optim.name": "sgd", "optim.lr": 0.1}
    expected = bench.train(settings)
    monkeypatch.setitem(attention.PATHS, "sdpa", None)
    run = bench.train(settings | {"model.attention": "maths", "teacher.attention": "maths"})
    assert_same_weights(run / "final", expected / "final", atol=1e-6)
    assert "model.attention=flash-attn-4 needs a GPU" in bench.refused({"model.attention": "flash-attn-4"})
    capped = {"teacher.path": bench.zoo("gemma2"), "teacher.attention": "sdpa"}
    assert "teacher.attention=sdpa needs a model without a soft cap" in bench.refused(capped)
