import random
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from stillhouse.core.device import Replayer
from stillhouse.core.inference import decoder
from stillhouse.core.inference.choosing import Choice, choose
from stillhouse.core.inference.sampler import Request, Sampling, sample
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.mesh import open_mesh
from tests.support.models import build_model
from tests.support.oracle import load_reference
from tests.support.ranks import run_ranks
from tests.support.runs import refusal
from tests.support.tiny import FAMILIES, NEWER_FAMILIES

STOPS = frozenset({2, 9, 30})
GREEDY = Sampling(Choice(0), STOPS, max_batch=3, prefill_tokens=12)
WARM = replace(GREEDY, choice=Choice(0.8))


def requests(samples=1, lengths=(5, 1, 12, 3, 2, 9, 7)):
    rng = random.Random(0)
    prompts = [[rng.randrange(3, 60) for _ in range(length)] for length in lengths]
    return [Request(ids, rng.randint(1, 14), [(i, n) for n in range(samples)]) for i, ids in enumerate(prompts)]


def ids_of(completions):
    return [[done.ids for done in own] for own in completions]


def assert_logprobs_are_the_models(folder, asked, completions, temperature, tolerance=1e-4):
    model = load_reference(folder)
    for request, own in zip(asked, completions, strict=True):
        for done in own:
            logits = model(torch.tensor([[*request.prompt, *done.ids[:-1]]])).logits[0, len(request.prompt) - 1 :]
            expected = (logits / temperature).log_softmax(1)[range(len(done.ids)), done.ids]
            assert done.logprobs == pytest.approx(expected.tolist(), abs=tolerance)
            assert not STOPS & set(done.ids[:-1]) and done.truncated == (done.ids[-1] not in STOPS)
            assert len(done.ids) == request.max_new_tokens or not done.truncated


@pytest.mark.parametrize("family", FAMILIES | NEWER_FAMILIES)
def test_greedy_output_equals_transformers(zoo, family):
    reference, expected = load_reference(zoo(family)), []
    for request in requests():
        options = {"max_new_tokens": request.max_new_tokens, "do_sample": False, "eos_token_id": list(STOPS)}
        prompt = torch.tensor([request.prompt])
        whole = reference.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **options)
        expected.append([whole[0, len(request.prompt) :].tolist()])
    assert ids_of(sample(build_model(zoo(family)), requests(), GREEDY)[0]) == expected


@pytest.mark.parametrize("family", FAMILIES | NEWER_FAMILIES)
def test_samples_are_seeded_one_by_one_and_carry_their_log_probabilities(zoo, family):
    model, asked = build_model(zoo(family)), requests(4)
    completions = sample(model, asked, WARM)[0]
    assert_logprobs_are_the_models(zoo(family), asked, completions, 0.8)
    assert ids_of(sample(model, asked[::-1], replace(WARM, max_batch=50))[0])[::-1] == ids_of(completions)
    assert all(len({tuple(done.ids) for done in own}) > 1 for own in completions)


@pytest.mark.parametrize(("temperature", "top_p", "top_k"), [(1, 1, 0), (0.5, 0.8, 0), (1.5, 1, 4), (0.9, 0.6, 7)])
def test_tokens_follow_transformers_warped_distribution(temperature, top_p, top_k):
    logits, draws = torch.randn(1, 20, generator=torch.Generator().manual_seed(0)) * 2, 20_000
    warped = TemperatureLogitsWarper(float(temperature))(None, logits)
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 20)(None, warped)).softmax(1)[0]
    uniforms = torch.arange(draws, dtype=torch.float64) / draws
    shares = (
        choose(logits.expand(draws, -1), uniforms, Choice(temperature, top_p, top_k))[0].bincount(minlength=20) / draws
    )
    torch.testing.assert_close(shares, warped, atol=2 / draws, rtol=0)
    assert not shares[warped == 0].any()


@pytest.fixture
def passes(monkeypatch):
    """The tokens of each forward pass, and whether it decoded."""
    seen, forward = [], Transformer.forward

    def spy(self, index, x, pack):
        seen.append((len(x), bool(pack.cache.span), weakref.ref(next(iter(pack.cache.states.values()))[0])))
        return forward(self, index, x, pack)

    monkeypatch.setattr(Transformer, "forward", spy)
    return seen


def test_a_prompt_is_prefilled_once_the_batch_stays_full_and_the_cache_is_freed(zoo, passes):
    asked = requests(5)
    completions, steps = sample(build_model(zoo()), asked, WARM)
    assert sum(tokens for tokens, decoded, _ in passes if not decoded) == sum(len(r.prompt) - 1 for r in asked)
    rows = [tokens for tokens, decoded, _ in passes if decoded]
    assert rows == sorted(rows, reverse=True) and rows[0] == 3 and len(rows) == steps
    assert sum(rows) == sum(len(done.ids) for own in completions for done in own)
    assert all(cache() is None for _, _, cache in passes)


def test_the_memory_budget_limits_the_batch(zoo, passes):
    model, slot = build_model(zoo()), 4 * 2 * 3 * 32 * 4 * 4  # layers, k and v, heads, places, features, bytes
    asked = [Request([5] * 10, 20, [(n,) for n in range(9)])]
    sample(model, asked, replace(WARM, max_batch=50, cache_bytes=5.5 * slot))
    assert max(tokens for tokens, decoded, _ in passes if decoded) == 4
    assert "rollout.cache_gib" in refusal(sample, model, asked, replace(WARM, cache_bytes=1.5 * slot))


class Recorder(TorchDispatchMode):
    """Stands in for a CUDA graph: records operations without running those that write, and replays them in place."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert function not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default), "a sync"
        result = arguments[0] if function._schema.is_mutable else function(*arguments, **keywords or {})
        self.calls.append((function, arguments, keywords or {}, result))
        return result

    def replay(self):
        for function, arguments, keywords, result in self.calls:
            fresh = function(*arguments, **keywords)
            for old, new in zip(*map(torch.utils._pytree.tree_leaves, (result, fresh)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record_instead_of_capturing(patch):
    captures = []

    def capture(self, work):
        with Recorder() as recorder:
            captures.append(work())
        return recorder.replay, captures[-1]

    patch.setattr(decoder, "GRAPHED_DEVICES", ("cpu",))
    patch.setattr(decoder, "SPAN_STEP", 8)
    patch.setattr(Replayer, "_capture", capture)
    return captures


@pytest.mark.parametrize("family", FAMILIES | NEWER_FAMILIES)
def test_decode_steps_can_be_replayed_as_graphs(zoo, monkeypatch, family):
    model, settings = build_model(zoo(family)), replace(WARM, max_batch=6)
    expected, steps = sample(model, requests(4), settings)
    captures = record_instead_of_capturing(monkeypatch)
    assert ids_of(sample(model, requests(4), settings)[0]) == ids_of(expected)
    assert 0 < len(captures) < steps / 4


def _sample_on_a_mesh(folder, tp, pp, virtual_stages, asked):
    with open_mesh(torch.device("cpu"), tp, pp, ep=2 if "moe" in str(folder) else 1) as mesh:
        if tp == 1:
            record_instead_of_capturing(pytest.MonkeyPatch())
        return sample(build_model(folder, mesh=mesh, chunks=pp * virtual_stages), asked, WARM)[0]


@pytest.mark.parametrize(
    ("family", "world", "tp", "pp", "virtual_stages", "prompts"),
    [
        ("gemma2", 8, 2, 2, 1, 7),
        ("gpt2", 3, 3, 1, 1, 7),
        ("qwen2", 4, 4, 1, 1, 3),
        ("llama", 4, 1, 2, 2, 1),
        ("qwen3_moe", 4, 1, 2, 1, 1),
        ("qwen3_5_moe_text", 4, 2, 1, 1, 7),
    ],
)
def test_any_layout_gives_the_same_samples(zoo, family, world, tp, pp, virtual_stages, prompts):
    asked = requests(4)[:prompts]
    expected = ids_of(sample(build_model(zoo(family)), asked, WARM)[0])
    results = run_ranks(world, _sample_on_a_mesh, zoo(family), tp, pp, virtual_stages, asked)
    assert all(ids_of(completions) == expected for completions in results)
    assert_logprobs_are_the_models(zoo(family), asked, results[0], 0.8)


@pytest.mark.cuda
@pytest.mark.parametrize("family", FAMILIES | NEWER_FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.3)])
def test_sampling_through_cuda_graphs(zoo, family, dtype, tolerance):
    asked = requests(4)
    completions = sample(build_model(zoo(family), dtype, "cuda"), asked, replace(WARM, max_batch=6))[0]
    assert_logprobs_are_the_models(zoo(family), asked, completions, 0.8, tolerance)
