import sys
import types
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import varlen

from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.config.schema import ATTENTION_PATHS
from stillhouse.core.model.attention import paths as attention_paths
from stillhouse.core.model.attention.paths import flash_with_sinks
from stillhouse.core.model.memory.recompute import SavedTensors
from stillhouse.core.model.spec import Dropout
from stillhouse.core.utils.errors import UserError
from tests.support.attention import LENGTHS, check_path, formula
from tests.support.oracle import relative_error
from tests.support.runs import assert_same_weights, refusal

QUERIES = [70, 1, 2]  # of `LENGTHS`, as in a tree


def choose(zoo, wanted="auto", device="cuda", dtype=torch.bfloat16, dropout=None, **last_layer):
    """For a model with heads of 64, of which only the last layer's attention is changed."""
    spec = open_model(str(zoo()), None, "model.path").spec
    usual = replace(spec.layer_specs[0], mixer=replace(spec.layer_specs[0].mixer, head_dim=64))
    last = replace(usual, mixer=replace(usual.mixer, **last_layer))
    spec = replace(spec, layer_specs=(usual, last), dropout=dropout or Dropout())
    return attention_paths.choose_path(spec, torch.device(device), dtype, wanted)


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(("path", "cap"), [("sdpa", None), ("maths", None), ("maths", 2.0)])
def test_cpu_paths(path, cap, window):
    check_path(path, window, cap)
    check_path(path, window, cap, sinks=True)
    check_path(path, window, cap, sinks=True, queries=QUERIES)


@pytest.mark.parametrize(("path", "cap"), [("sdpa", None), ("maths", 2.0)])
def test_cpu_paths_in_bf16(path, cap):
    check_path(path, 5, cap, dtype=torch.bfloat16, lengths=[20, 1, 9])
    check_path(path, 5, cap, dtype=torch.bfloat16, lengths=[20, 1, 9], sinks=True)


@pytest.mark.parametrize("path", ["sdpa", "maths"])
def test_cpu_paths_without_the_causal_mask(path):
    check_path(path, None, None, causal=False)


@pytest.mark.parametrize("path", ["sdpa", "maths"])
@pytest.mark.parametrize("dims", [(24, 16), (16, 24)])
def test_values_of_another_width_than_keys(path, dims):
    check_path(path, None, None, dims=dims)


FLASH_CASES = [(path, cap) for path in attention_paths.FLASH_MODULES for cap in (None, 2.0)] + [("varlen", None)]


@pytest.mark.cuda
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(
    ("path", "cap"), [*FLASH_CASES, ("triton", 2.0), ("blocked", 2.0), ("sdpa", None), ("maths", 2.0)]
)
def test_gpu_paths_in_bf16(zoo, path, cap, window):
    try:
        choose(zoo, path, head_dim=64)
    except UserError as error:
        pytest.skip(str(error))
    for lengths in (LENGTHS, [200, 90]):
        check_path(path, window, cap, "cuda", torch.bfloat16, lengths=lengths)
    check_path(path, window, cap, "cuda", torch.bfloat16, sinks=True)
    for queries in (QUERIES, [1, 1, 1]):
        check_path(path, window, cap, "cuda", torch.bfloat16, sinks=True, queries=queries)


def flash_2(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, return_attn_probs=False, sinks=None,
):  # fmt: skip
    """These stand-ins have the kernels' signatures and conventions: they check the calls, not the kernels."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), max(LENGTHS))
    assert window_size[1] in (-1, 0)
    causal = causal or not window_size[1]
    return formula(
        q,
        k,
        v,
        cu_seqlens_k.long(),
        softmax_scale,
        window_size[0],
        softcap,
        causal,
        sinks,
        return_attn_probs,
        cu_seqlens_q,
    )


def flash_3(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, **options):
    assert "dropout_p" not in options
    return flash_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options)


def flash_4(q, k, v, qv=None, *, window_size, learnable_sink=None, **options):
    assert qv is None and -1 not in window_size
    options["sinks"] = learnable_sink
    return flash_3(q, k, v, window_size=[-1 if side is None else side for side in window_size], **options), None


def varlen_with_grouped_heads(q, k, v, *bounds, scale, window_size, enable_gqa=False, return_aux=None):
    assert enable_gqa and k.shape[1] < q.shape[1]
    with_lse = return_aux is not None and return_aux.lse
    return flash_2(q, k, v, *bounds, softmax_scale=scale, window_size=window_size, return_attn_probs=with_lse)


def varlen_of_torch_2_11(q, k, v, *bounds, scale, window_size):
    assert k.shape[1] < q.shape[1]
    return flash_2(q, k, v, *bounds, softmax_scale=scale, window_size=window_size)


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Lays out the named packages as pip does. Version 4 alone leaves `flash_attn` without an `__init__.py`."""
    files = {
        "flash-attn": ("flash_attn/__init__.py", flash_2),
        "flash-attn-3": ("flash_attn_interface.py", flash_3),
        "flash-attn-4": ("flash_attn/cute/__init__.py", flash_4),
    }
    if any(map(attention_paths._is_installed, files)):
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
    for name in attention_paths.FLASH_MODULES.values():
        sys.modules.pop(name, None)


ALL = "flash-attn", "flash-attn-3", "flash-attn-4"


@pytest.mark.parametrize(("window", "causal"), [(None, True), (5, True), (None, False)])
def test_calls_to_the_gpu_kernels(install, monkeypatch, window, causal):
    install(*ALL)
    for path in attention_paths.FLASH_MODULES:
        check_path(path, window, 2.0, causal=causal)
    for stand_in in (varlen_with_grouped_heads, varlen_of_torch_2_11):
        monkeypatch.setattr(varlen, "varlen_attn", stand_in)
        check_path("varlen", window, None, causal=causal)


def test_sinks_on_the_gpu_kernels(install, monkeypatch):
    install(*ALL)
    monkeypatch.setattr(varlen, "varlen_attn", varlen_with_grouped_heads)
    for path, cap in FLASH_CASES:
        check_path(path, 5 if cap else None, cap, sinks=True)
        check_path(path, 5 if cap else None, cap, sinks=True, queries=QUERIES)


@pytest.mark.parametrize("recompute", [[], ["attn"]])
def test_sinks_through_a_real_flash_kernels_backward(recompute):
    """torch's kernel for the CPU takes its gradients as those for GPUs do."""
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(40, 4, 16)] * 3 + [(4,)]]
    upstream = torch.randn(40, 4, 16)

    def attend(q, k, v, sinks):
        def kernel():
            batched = (x.transpose(0, 1)[None] for x in (q, k, v))
            out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*batched, is_causal=True, scale=0.2)
            return out[0].transpose(0, 1), lse[0]

        return flash_with_sinks(kernel, sinks)

    saved_tensors = SavedTensors(recompute)
    with saved_tensors.layer():
        out = saved_tensors.run("attn", attend, *leaves)
    q, k, v, sinks = (x.double() for x in leaves)
    exact = formula(q, k, v, torch.tensor([0, 40]), 0.2, -1, None, sinks=sinks)
    gradients = (torch.autograd.grad(result, leaves, upstream.to(result.dtype)) for result in (out, exact))
    assert all(relative_error(*pair) < 1e-5 for pair in zip(*gradients, strict=True))


def test_flash_attn_4_runs_when_it_is_installed_alone(zoo, install):
    install("flash-attn-4")
    check_path(choose(zoo), None, None)
    assert choose(zoo) == "flash-attn-4" and choose(zoo, dropout=Dropout(attention=0.1)) == "sdpa"


@pytest.mark.parametrize(
    ("packages", "capability", "changes", "expected"),
    [
        (ALL, (9, 0), {}, "flash-attn-4"),
        (ALL, (10, 0), {"softcap": 50.0}, "flash-attn-4"),
        (ALL[:2], (9, 0), {}, "flash-attn-3"),
        (ALL, (9, 0), {"head_dim": 192}, "flash-attn-3"),
        (ALL, (8, 0), {}, "flash-attn-2"),
        (ALL, (9, 0), {"dropout": Dropout(attention=0.1)}, "flash-attn-2"),
        (ALL, (9, 0), {"dropout": Dropout(attention=0.1), "softcap": 50.0}, "maths"),
        (ALL[1:], (12, 0), {}, "varlen"),
        ((), (8, 0), {}, "varlen"),
        ((), (9, 0), {}, "triton"),
        (ALL[:1], (9, 0), {}, "triton"),
        ((), (9, 0), {"softcap": 50.0}, "triton"),
        ((), (8, 0), {"softcap": 50.0, "dtype": torch.float32}, "triton"),
        (ALL, (9, 0), {"head_dim": 512}, "triton"),
        (ALL, (9, 0), {"head_dim": 512, "softcap": 50.0, "dtype": torch.float32}, "blocked"),
        (ALL, (7, 5), {"softcap": 50.0}, "blocked"),
        (ALL, (7, 5), {}, "sdpa"),
        (ALL, (9, 0), {"dtype": torch.float32}, "sdpa"),
        (ALL, (9, 0), {"device": "cpu"}, "blocked"),
        (ALL, (9, 0), {"device": "cpu", "dropout": Dropout(attention=0.1)}, "sdpa"),
        (ALL, (9, 0), {"device": "cpu", "softcap": 50.0}, "blocked"),
        (ALL, (9, 0), {"wanted": "varlen"}, "varlen"),
    ],
)
def test_choice_of_path(zoo, install, packages, capability, changes, expected):
    install(*packages, capability=capability)
    assert choose(zoo, **changes) == expected


def test_a_path_that_cannot_run_is_refused_with_the_cause(zoo, install, tmp_path):
    install("flash-attn", "flash-attn-4", capability=(8, 0))
    assert "flash-attn-4 needs a Hopper" in refusal(choose, zoo, "flash-attn-4")
    assert "These can run: sdpa, triton, blocked, maths" in refusal(choose, zoo, "varlen", "cuda", torch.float32)
    install(capability=(9, 0))
    assert "flash-attn-3, which is not installed" in refusal(choose, zoo, "flash-attn-3")
    (tmp_path / "flash_attn/cute/__init__.py").write_text("raise OSError('no libcuda')")
    assert "(no libcuda). Install it again, or set model.attention=triton" in refusal(choose, zoo)


def test_the_config_names_each_models_path(bench, monkeypatch):
    assert {"auto", *attention_paths.PATHS} == set(ATTENTION_PATHS)
    settings = {"teacher.path": bench.zoo(seed=1), "optim.name": "sgd", "optim.lr": 0.1}
    expected = bench.train(settings)
    monkeypatch.setitem(attention_paths.PATHS, "blocked", None)
    run = bench.train(settings | {"model.attention": "maths", "teacher.attention": "maths"})
    assert_same_weights(run / "final", expected / "final", atol=1e-6)
    assert "model.attention=flash-attn-4 needs a GPU" in bench.refused({"model.attention": "flash-attn-4"})
    capped = {"teacher.path": bench.zoo("gemma2"), "teacher.attention": "sdpa"}
    assert "teacher.attention=sdpa needs a model without a soft cap" in bench.refused(capped)
