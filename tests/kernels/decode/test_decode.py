"""Decode attention against a float64 formula, and the draw against transformers' warpers."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TopKLogitsWarper, TopPLogitsWarper

from stillhouse.kernels.backends import select_twin
from stillhouse.kernels.decode import attention_torch, attention_triton, draw_torch, draw_triton
from stillhouse.kernels.decode.attention_torch import DecodeRows
from stillhouse.kernels.decode.draw_torch import SamplingParams
from tests.support.heads import BACKENDS
from tests.support.oracle import capped, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on masked lanes


def attention_formula(q, keys, values, window, softcap, sinks=None):
    """One row's, in the inputs' dtype."""
    keys, values = (x[-(window or len(x)) :].repeat_interleave(len(q) // x.shape[1], 1) for x in (keys, values))
    scores = capped(torch.einsum("hd,thd->ht", q, keys) * 0.3, softcap)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None].to(q.dtype)], 1)
    weights = scores.softmax(1)[:, : len(keys)]
    return torch.einsum("ht,thd->hd", weights, values)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "softcap", "splits"),
    [(4, 2, 64, None, None, 1), (6, 2, 24, None, None, 3), (2, 2, 8, 150, 2.0, 2), (20, 1, 128, 5, None, 1)],
)
def test_attention_reads_each_rows_own_pages(
    monkeypatch, backend, dtype, heads, kv_heads, head_dim, window, softcap, splits
):
    if (backend, dtype) == (("triton", "cpu"), torch.bfloat16):
        pytest.skip("Triton's interpreter has no bf16 matmul")
    monkeypatch.setattr(attention_triton, "count_splits", lambda *_: splits)
    monkeypatch.setattr(attention_torch, "GATHERED_BYTES", 3 * 300 * 2 * 24 * 4)  # blocks of 1, 2, 3 or all 4 rows
    torch.manual_seed(0)
    device, lengths, slots = torch.device(backend[1]), [300, 1, 129, 70], [2, 4, 0, 3]
    table = torch.randperm(5 * 300, device=device).view(5, 300).int()
    table[3, :60] = table[2, :60]  # two samples of one prompt
    cache = torch.full((2, 5 * 300, kv_heads, head_dim), torch.nan, device=device, dtype=dtype)
    row_pages = [table[slot, :length].long() for slot, length in zip(slots, lengths, strict=True)]
    for pages in row_pages:
        cache[:, pages[:-1]] = torch.randn(2, len(pages) - 1, kv_heads, head_dim, device=device).to(dtype)
    q, k, v = torch.randn(4, heads + 2 * kv_heads, head_dim, device=device).to(dtype).split([heads, *[kv_heads] * 2], 1)
    expected_cache = cache.clone()
    expected_cache[:, torch.stack([pages[-1] for pages in row_pages])] = torch.stack([k, v])

    rows = DecodeRows(table, torch.tensor(slots, device=device), torch.tensor(lengths, device=device) - 1, 300)
    sinks = torch.linspace(-3, 8, heads, device=device).to(dtype) if heads in (6, 20) else None
    out = select_twin("decode.attention", backend[0], device).attend(q, k, v, *cache, rows, 0.3, window, softcap, sinks)

    torch.testing.assert_close(cache, expected_cache, atol=0, rtol=0, equal_nan=True)
    for row, pages in enumerate(row_pages):
        inputs = q[row], *expected_cache[:, pages]
        exact = attention_formula(*(x.double() for x in inputs), window, softcap, sinks)
        plain_error = relative_error(attention_formula(*inputs, window, softcap, sinks), exact)
        assert relative_error(out[row], exact) <= 2 * plain_error + 1e-6


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "heads", "splits"), [(torch.float32, 18, 2), (torch.float16, 3, 1)])
def test_latent_attention_reads_one_vector_as_key_and_value(monkeypatch, backend, dtype, heads, splits):
    monkeypatch.setattr(attention_triton, "count_splits", lambda *_: splits)
    monkeypatch.setattr(attention_torch, "GATHERED_BYTES", 2 * 140 * 30 * 2)  # in fp32, a row at a time
    torch.manual_seed(0)
    device = torch.device(backend[1])
    lengths = [140, 1]
    table = torch.randperm(2 * 140, device=device).view(2, 140).int()
    latents = [torch.randn(length, 24 + 6, device=device).to(dtype) for length in lengths]
    cache = torch.full((2 * 140, 30), torch.nan, device=device, dtype=dtype)
    cache[table[0, :139].long()] = latents[0][:-1]
    q = torch.randn(2, heads, 30, device=device).to(dtype)
    rows = DecodeRows(table, torch.arange(2, device=device), torch.tensor(lengths, device=device) - 1, 140)
    newest = torch.stack([latent[-1] for latent in latents])

    out = select_twin("decode.attention", backend[0], device).attend_latent(q, newest, cache, rows, 24, 0.3)

    for row, latent in enumerate(latents):
        assert torch.equal(cache[table[row, : len(latent)].long()], latent)
        inputs = q[row], latent[:, None], latent[:, None, :24]
        exact = attention_formula(*(x.double() for x in inputs), None, None)
        plain_error = relative_error(attention_formula(*inputs, None, None), exact)
        assert relative_error(out[row], exact) <= 2 * plain_error + 1e-6


def test_keys_are_split_for_a_small_batch_or_a_long_row():
    assert attention_triton.count_splits(8, 100) == attention_triton.count_splits(2048, 2000) == 1
    assert attention_triton.count_splits(64, 2000) == attention_triton.count_splits(2048, 32_000) == 8
    assert attention_triton.count_splits(8, 10**6) == attention_triton.MAX_SPLITS


@pytest.fixture
def draw(backend, monkeypatch):
    """In small blocks, so that a small vocabulary has several."""
    monkeypatch.setattr(draw_torch, "BLOCK", 64)
    for table in ("BLOCK_LAUNCH", "CUTOFF_LAUNCH"):
        monkeypatch.setattr(draw_triton, table, {math.inf: {"BLOCK": 64 if table == "BLOCK_LAUNCH" else 256}})
    device = torch.device(backend[1])

    def run(logits, uniforms, params, softcap=None):
        uniforms = torch.as_tensor(uniforms, dtype=torch.float64, device=device)
        results = select_twin("decode.draw", backend[0], device).draw(logits.to(device), uniforms, params, softcap)
        return [result.cpu() for result in results]

    return run


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("params", "softcap", "dtype"),
    [
        (SamplingParams(), None, torch.bfloat16),
        (SamplingParams(0.5, 0.8), None, torch.float32),
        (SamplingParams(2.0, 0.9), 3.0, torch.float16),
        (SamplingParams(1.5, top_k=4), None, torch.float32),
        (SamplingParams(0.9, 0.6, 40), None, torch.float32),
        (SamplingParams(1.0, 1e-6, 1000), None, torch.bfloat16),
    ],
)
def test_a_uniform_number_picks_from_transformers_warped_distribution(draw, params, softcap, dtype):
    generator = torch.Generator().manual_seed(0)
    uniforms = torch.tensor([0, 1 - 2**-53, *torch.rand(6, generator=generator)], dtype=torch.float64)
    # Distinct values that every dtype holds exactly, on both sides of zero.
    logits = torch.stack([torch.randperm(300, generator=generator) - 150 for _ in uniforms]) / 32
    logits[1::2] -= 3
    scaled = capped(logits.double(), softcap) / params.temperature
    warped = TopPLogitsWarper(params.top_p)(None, TopKLogitsWarper(params.top_k or 300)(None, scaled))
    cumulative = warped.softmax(1).cumsum(1)
    expected = torch.searchsorted(cumulative, (1 - uniforms[:, None]) * cumulative[:, -1:])

    tokens, logprobs = draw(logits.to(dtype), uniforms, params, softcap)
    assert tokens.tolist() == expected[:, 0].tolist()
    torch.testing.assert_close(logprobs, scaled.log_softmax(1).gather(1, expected)[:, 0].float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_greedy_takes_the_first_of_the_largest_even_hundreds_apart(draw):
    logits = torch.randn(2, 300, generator=torch.Generator().manual_seed(0)) * 200
    logits[1, [70, 71, 299]] = 900
    tokens, logprobs = draw(logits, [0.5, 0.5], SamplingParams(0, top_k=3))
    assert tokens.tolist() == [int(logits[0].argmax()), 70]
    torch.testing.assert_close(logprobs, logits.log_softmax(1).amax(1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("params", [SamplingParams(top_k=2), SamplingParams(top_p=0.6)])
def test_tokens_that_tie_at_the_cutoff_are_all_kept(draw, params):
    logits = torch.full((4, 200), -30.0)
    logits[:, [5, 100, 150, 199]] = torch.tensor([0.0, 1.0, -0.0, 0.0])
    assert draw(logits.bfloat16(), [0.99, 0.5, 0.25, 0.01], params)[0].tolist() == [5, 100, 150, 199]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_token_too_rare_for_an_fp32_running_sum_can_be_drawn(draw):
    logits = torch.full((1, 300), -torch.inf)
    logits[0, [0, 200, 201]] = torch.tensor([1.0, 1e-10, 1e-10]).log()
    assert [int(draw(logits, [u], SamplingParams())[0]) for u in (3e-10, 1.5e-10, 0.5e-10)] == [0, 200, 201]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("params", [SamplingParams(), SamplingParams(0), SamplingParams(1, 0.9, 5)])
def test_nan_reaches_the_log_probability_and_the_token_stays_in_range(draw, params):
    logits = torch.zeros(3, 100)
    logits[0] = torch.nan
    logits[1, 70] = torch.inf
    tokens, logprobs = draw(logits, [0.3] * 3, params)
    assert logprobs.isnan().tolist() == [True, True, False] and 0 <= tokens.min() <= tokens.max() < 100


def test_the_twin_sorts_nothing_and_keeps_float64_short():
    class HeartbeatWatcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            assert function.overloadpacket not in (torch.ops.aten.sort, torch.ops.aten.topk)
            assert getattr(result, "dtype", None) != torch.float64 or result.numel() <= draw_torch.BLOCK
            return result

    with HeartbeatWatcher():
        draw_torch.draw(torch.randn(1, 50_000), torch.rand(1, dtype=torch.float64), SamplingParams(top_p=0.9), None)
