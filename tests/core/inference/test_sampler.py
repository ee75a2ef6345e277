import random
from dataclasses import replace

import pytest
import torch

from stillhouse.core.inference import decoder as decoder_module
from stillhouse.core.inference.decode_batch import DecodeBatch
from stillhouse.core.inference.decoder import Decoder, DecoderLimits
from stillhouse.core.inference.kv_cache import KVCache
from stillhouse.core.inference.rollout_engine import Request, Sampling
from stillhouse.core.inference.sampler import sample, share_samples
from stillhouse.core.model.attention.kv_views import Decode
from stillhouse.core.model.transformer import Transformer
from stillhouse.kernels import backends, matmul
from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import open_mesh
from tests.support.graphs import record_instead_of_capturing
from tests.support.heads import interpreted
from tests.support.models import build_model
from tests.support.oracle import load_reference
from tests.support.precision import assert_as_precise_as_pytorch, load_in_dtype
from tests.support.ranks import run_ranks
from tests.support.runs import refusal
from tests.support.tiny import FAMILIES, NEWER_FAMILIES, tree_rows

STOPS = frozenset({2, 9, 30})
GREEDY = Sampling(SamplingParams(0), STOPS)
WARM = Sampling(SamplingParams(0.8), STOPS)
LIMITS = DecoderLimits(rows=3, length=32, new_tokens=14, cache_bytes=2**30, prefill_tokens=12)
PAGE_BYTES = 4 * 2 * 3 * 4 * 4  # layers, k and v, heads, features, bytes


def decoder_of(model, **limits):
    return Decoder(model, replace(LIMITS, **limits))


def requests(samples=1, lengths=(5, 1, 12, 3, 2, 9, 7)):
    rng = random.Random(0)
    prompts = [[rng.randrange(3, 60) for _ in range(length)] for length in lengths]
    for ids in prompts[3:]:  # so that every test has prefixes to share
        ids[: len(ids) // 2] = prompts[2][: len(ids) // 2]
    return [Request(ids, rng.randint(1, 14), [(i, n) for n in range(samples)]) for i, ids in enumerate(prompts)]


def ids_of(completions):
    return [[done.ids for done in own] for own in completions]


def assert_ends_rightly(request, done):
    assert not STOPS & set(done.ids[:-1]) and done.truncated == (done.ids[-1] not in STOPS)
    assert len(done.ids) == request.max_new_tokens or not done.truncated


@torch.no_grad()
def logprobs_under(model, request, done, temperature):
    logits = model(torch.tensor([[*request.prompt, *done.ids[:-1]]])).logits[0, len(request.prompt) - 1 :]
    return (logits.float() / temperature).log_softmax(1)[range(len(done.ids)), done.ids]


def assert_logprobs_are_the_models(folder, asked, completions, temperature, tolerance=1e-4):
    model = load_reference(folder)
    for request, own in zip(asked, completions, strict=True):
        for done in own:
            expected = logprobs_under(model, request, done, temperature)
            assert done.logprobs == pytest.approx(expected.tolist(), abs=tolerance)
            assert_ends_rightly(request, done)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_text"])
def test_greedy_output_equals_transformers(zoo, family):
    reference, expected = load_reference(zoo(family)), []
    for request in requests():
        options = {"max_new_tokens": request.max_new_tokens, "do_sample": False, "eos_token_id": list(STOPS)}
        prompt = torch.tensor([request.prompt])
        whole = reference.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **options)
        expected.append([whole[0, len(request.prompt) :].tolist()])
    assert ids_of(sample(decoder_of(build_model(zoo(family))), requests(), GREEDY)[0]) == expected


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_moe_text"])
def test_samples_are_seeded_one_by_one_and_carry_their_log_probabilities(zoo, monkeypatch, family):
    model, asked = build_model(zoo(family)), requests(4)
    completions = sample(decoder_of(model), asked, WARM)[0]
    assert_logprobs_are_the_models(zoo(family), asked, completions, 0.8)
    monkeypatch.setitem(decoder_module.BURST_STEPS, "cpu", 5)
    assert ids_of(sample(decoder_of(model, rows=20), asked[::-1], WARM)[0])[::-1] == ids_of(completions)
    assert all(len({tuple(done.ids) for done in own}) > 1 for own in completions)


def sharing_requests(samples=2):
    """Prompts that share to several depths. Some are equal, or end inside another."""
    prompts = [row["input_ids"][:17] for row in tree_rows()] + [[7], [7, 8]]
    return [Request(ids, 1 + i % 5, [(i, n) for n in range(samples)]) for i, ids in enumerate(prompts)]


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "deepseek_v3", "gemma4_text", "lfm2", "qwen3_5_text"])
@pytest.mark.parametrize("limits", [{"rows": 3, "prefill_tokens": 6}, {"rows": 99, "prefill_tokens": 40}], ids=str)
def test_prompts_share_their_prefixes(zoo, monkeypatch, family, limits):
    """With few rows, a prompt's prefix has been prefilled in an earlier pass, perhaps for a sample that has ended."""
    model, asked, prefilled = build_model(zoo(family)), sharing_requests(), []
    forward = Transformer.forward

    def counting(self, index, x, pack):
        prefilled.append(0 if isinstance(pack.cache, Decode) else len(x))
        return forward(self, index, x, pack)

    monkeypatch.setattr(Transformer, "forward", counting)
    decoder = decoder_of(model, **limits)
    assert_logprobs_are_the_models(zoo(family), asked, sample(decoder, asked, WARM)[0], 0.8, 2e-4)
    prefixes = {tuple(request.prompt[: place + 1]) for request in asked for place in range(request.prefilled)}
    if limits["rows"] == 99 or not any(map(model.spec.is_recurrent, range(model.spec.layers))):
        assert sum(prefilled) <= len(prefixes) + len(asked) < sum(request.prefilled for request in asked) / 2
    with decoder.session(1, ()) as cache:
        assert cache.free_pages == decoder.shape.pages


def test_a_cache_for_one_sample_serves_prompts_that_share(zoo):
    model, asked = build_model(zoo()), sharing_requests()
    small = decoder_of(model, length=21, cache_bytes=22 * PAGE_BYTES + 3 * 21 * 4)
    assert small.shape.pages == 21
    separate = decoder_of(model, shares_prefixes=False)
    assert ids_of(sample(small, asked, WARM)[0]) == ids_of(sample(separate, asked, WARM)[0])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
def test_prepacked_matrices_last_for_one_call_and_stay_within_the_budget(zoo, monkeypatch, family):
    model, asked, packed = build_model(zoo(family)), requests(2), []
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(matmul, "ONEDNN_MIN_ELEMENTS", 0)
    assert_logprobs_are_the_models(zoo(family), asked, sample(decoder_of(model), asked, WARM)[0], 0.8)
    for cache_bytes in (2**30, 20_000):
        with decoder_of(model, cache_bytes=cache_bytes).session(1, ()):
            packed.append(model.head.prepacked is not None)
        assert all(weight.prepacked is None for weight in model.weights)
    assert packed == [True, False]


def test_an_adapter_on_the_head_is_sampled_through(zoo):
    adapter, asked = zoo.adapter(zoo("mistral"), target_modules=["q_proj", "v_proj", "lm_head"]), requests()
    assert_logprobs_are_the_models(adapter, asked, sample(decoder_of(build_model(adapter)), asked, WARM)[0], 0.8)


@interpreted
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("family", ["gemma2", "qwen3"])
def test_the_triton_kernels_give_the_same_samples(zoo, monkeypatch, family):
    folder, asked = zoo(family, num_hidden_layers=1), [Request([7, 8, 11, 3, 40], 3, [(0,), (1,)])]
    settings = replace(WARM, params=SamplingParams(0.8, 0.9))
    expected = sample(decoder_of(build_model(folder)), asked, settings)[0]
    monkeypatch.setattr(backends, "auto_backend", lambda device: "triton")
    completions = sample(decoder_of(build_model(folder)), asked, settings)[0]
    assert ids_of(completions) == ids_of(expected)
    assert_logprobs_are_the_models(folder, asked, completions, 0.8)


@pytest.fixture
def passes(monkeypatch):
    """The tokens of each prefill, and the pages that each row of each decode step sees."""
    prefills, decodes, forward = [], [], Transformer.forward

    def spy(self, index, x, pack):
        if isinstance(pack.cache, Decode):
            rows = pack.cache.rows
            places = zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)
            decodes.append({slot: rows.page_table[slot, : position + 1].tolist() for slot, position in places})
        else:
            prefills.append(len(x))
        return forward(self, index, x, pack)

    monkeypatch.setattr(Transformer, "forward", spy)
    return prefills, decodes


def test_a_prompt_is_prefilled_once_and_the_batch_stays_full(zoo, monkeypatch, passes):
    monkeypatch.setitem(decoder_module.BURST_STEPS, "cpu", 1)
    asked, (prefills, decodes) = requests(5), passes
    completions, steps, _ = sample(decoder_of(build_model(zoo()), shares_prefixes=False), asked, WARM)
    assert sum(prefills) == sum(len(request.prompt) - 1 for request in asked)
    rows = list(map(len, decodes))
    assert rows == sorted(rows, reverse=True) and rows[0] == 3 and len(rows) == steps
    assert sum(rows) == sum(len(done.ids) for own in completions for done in own)


def test_a_large_batch_prefills_for_several_free_slots_at_once(zoo, monkeypatch, passes):
    monkeypatch.setitem(decoder_module.BURST_STEPS, "cpu", 1)
    asked = [Request([5, 6], 1 + index % 30, [(index,)]) for index in range(64)]  # one prefilled token each
    sample(decoder_of(build_model(zoo()), rows=32, prefill_tokens=99), asked, Sampling())
    assert passes[0][0] == 32 and min(passes[0][:-1]) >= 4


def test_samples_share_their_prompts_pages_and_no_row_is_ever_moved(zoo, passes):
    asked = [Request([5] * 10, 20, [(n,) for n in range(6)])]
    completions, *_ = sample(decoder_of(build_model(zoo()), rows=6), asked, replace(WARM, stop_ids=range(8)))
    assert len({len(done.ids) for done in completions[0]}) > 3
    first, *later = passes[1]
    assert len({tuple(pages[:9]) for pages in first.values()}) == 1 and len({p[9] for p in first.values()}) == 6
    for before, after in zip(passes[1], later, strict=False):
        assert all(pages[: len(before[slot])] == before[slot] for slot, pages in after.items())


def test_the_memory_budget_limits_the_batch(zoo, passes):
    model, asked = build_model(zoo()), [Request([5] * 10, 20, [(n,) for n in range(9)])]
    decoder = decoder_of(model, rows=50, cache_bytes=100 * PAGE_BYTES)
    sample(decoder, asked, WARM)
    assert max(map(len, passes[1])) == 4  # 9 pages for the prompt, and 20 for each answer
    with decoder.session(1, ()) as cache:
        held = cache.page_table.nbytes + sum(tensor.nbytes for state in cache.states.values() for tensor in state)
        assert 98 * PAGE_BYTES < held <= 100 * PAGE_BYTES and cache.free_pages == decoder.shape.pages
    assert "rollout.cache_gib" in refusal(sample, decoder_of(model, cache_bytes=29 * PAGE_BYTES), asked, WARM)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_pages_that_other_rows_left_behind_change_nothing(zoo, family):
    model, asked = build_model(zoo(family)), requests(3)
    expected = ids_of(sample(decoder_of(model, rows=50), asked, WARM)[0])
    decoder = decoder_of(model, rows=4)
    decoder.shape = replace(decoder.shape, pages=40)
    with decoder.session(1, ()) as cache:
        for tensor in (tensor for state in cache.states.values() for tensor in state):
            tensor.fill_(torch.nan)
    assert [ids_of(sample(decoder, asked, WARM)[0]) for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize("keeps_cache", [True, False])
def test_the_cache_and_the_graphs_last_unless_training_needs_the_room(zoo, monkeypatch, keeps_cache):
    captures, caches, make = record_instead_of_capturing(monkeypatch), [], KVCache.__init__
    monkeypatch.setattr(KVCache, "__init__", lambda *given: (caches.append(1), make(*given))[1])
    decoder = decoder_of(build_model(zoo()), keeps_cache=keeps_cache)
    for _ in range(3):
        sample(decoder, requests(), WARM)
    assert len(captures) == len(caches) == (1 if keeps_cache else 3)


@pytest.mark.parametrize("family", FAMILIES | NEWER_FAMILIES)
def test_graphs_replay_with_new_weights_prompts_and_settings(zoo, monkeypatch, family):
    model = build_model(zoo(family))
    calls = [(requests(2), WARM), (requests(1, (3, 8)), replace(WARM, stop_ids=frozenset({4}))), (requests(), GREEDY)]
    expected = [ids_of(sample(decoder_of(model, rows=10), *call)[0]) for call in calls]
    captures, decoder = record_instead_of_capturing(monkeypatch), decoder_of(model, rows=10)
    model.head.data.neg_()
    sample(decoder, *calls[0])
    model.head.data.neg_()
    assert [ids_of(sample(decoder, *call)[0]) for call in calls] == expected
    assert len(captures) == 3  # 16 and 8 rows when warm, and 8 when greedy


def test_sampling_waits_for_weights_that_are_still_in_flight(zoo, monkeypatch):
    """A replayed graph reads no weight through Python, and a prompt of one token has no prefill that would."""
    record_instead_of_capturing(monkeypatch)
    model, asked, waited = build_model(zoo()), [Request([5], 6, [(0,)])], set()
    decoder = decoder_of(model)
    sample(decoder, asked, Sampling())
    for weight in model.weights:
        weight.before_read = lambda weight=weight: waited.add(weight)
    sample(decoder, asked, Sampling())
    assert waited == set(model.weights)


def test_ranks_share_samples_and_not_prompts():
    asked = [Request([1], 1, [(n,) for n in range(8)])] * 16
    shares = [share_samples(asked, Group(tuple(range(64)), rank)) for rank in range(64)]
    assert len({one for share in shares for one in share}) == 16 * 8
    assert all(len(share) == 2 and share[0].request == share[1].request for share in shares)


def _sample_on_a_mesh(folder, tp, pp, virtual_stages, asked):
    with open_mesh(torch.device("cpu"), tp, pp, ep=2 if "moe" in str(folder) else 1) as mesh:
        if tp == 1:
            record_instead_of_capturing(pytest.MonkeyPatch())
        return sample(decoder_of(build_model(folder, mesh=mesh, chunks=pp * virtual_stages)), asked, WARM)[0]


@pytest.mark.parametrize(
    ("family", "world", "tp", "pp", "virtual_stages", "prompts", "samples"),
    [
        ("gemma2", 8, 2, 2, 1, 7, 4),
        ("gpt2", 3, 3, 1, 1, 7, 4),
        ("qwen2", 4, 4, 1, 1, 3, 4),
        ("llama", 4, 1, 2, 2, 1, 7),
        ("mistral", 4, 1, 4, 1, 4, 2),
        ("qwen3_moe", 4, 1, 2, 1, 1, 1),
        ("qwen3_moe", 4, 1, 2, 1, 1, 3),
        ("qwen3_5_moe_text", 4, 2, 1, 1, 7, 4),
    ],
)
def test_any_layout_gives_the_same_samples(zoo, family, world, tp, pp, virtual_stages, prompts, samples):
    asked = requests(samples)[:prompts]
    expected = ids_of(sample(decoder_of(build_model(zoo(family))), asked, WARM)[0])
    results = run_ranks(world, _sample_on_a_mesh, zoo(family), tp, pp, virtual_stages, asked)
    assert all(ids_of(completions) == expected for completions in results)
    assert_logprobs_are_the_models(zoo(family), asked, results[0], 0.8)


def _meet_in_mid_step(folder):
    """Stage 0's second pass and stage 1's first wait for each other, which ends only if they run at once."""
    with open_mesh(torch.device("cpu"), pp=2) as mesh:
        batches, advance = [], DecodeBatch.advance

        def spy(self, *arguments):
            batches.append(tuple(self._slots[: self.size].tolist()))
            if len(batches) == 2 - mesh.pp.index:
                torch.distributed.barrier(mesh.host.handle)
            return advance(self, *arguments)

        DecodeBatch.advance = spy
        asked = [Request([5, 6], 4, [(n,) for n in range(4)])]
        sample(decoder_of(build_model(folder, mesh=mesh, chunks=2), rows=4), asked, Sampling())
        return batches


def test_pipeline_stages_decode_different_rows_at_once(zoo):
    first, second = run_ranks(2, _meet_in_mid_step, zoo())
    assert first == second == first[:2] * 4 and len({*first[1], *second[0]}) == 4


@pytest.mark.cuda
@pytest.mark.parametrize("family", FAMILIES | NEWER_FAMILIES)
def test_sampling_through_cuda_graphs(zoo, family):
    asked, decoder = requests(4), decoder_of(build_model(zoo(family), torch.float32, "cuda"), rows=10)
    for _ in range(2):
        assert_logprobs_are_the_models(zoo(family), asked, sample(decoder, asked, WARM)[0], 0.8, tolerance=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", FAMILIES | NEWER_FAMILIES)
def test_bf16_log_probabilities_are_as_precise_as_transformers(zoo, family, device):
    asked, decoder = requests(4), decoder_of(build_model(zoo(family), torch.bfloat16, device), rows=10)
    references = load_in_dtype(zoo(family), torch.bfloat16), load_reference(zoo(family))
    for _ in range(2 if device == "cuda" else 1):  # the second call only replays graphs
        completions = sample(decoder, asked, WARM)[0]
        pairs = [(request, done) for request, own in zip(asked, completions, strict=True) for done in own]
        found = torch.tensor([logprob for _, done in pairs for logprob in done.logprobs])
        plain, exact = (torch.cat([logprobs_under(model, *pair, 0.8) for pair in pairs]) for model in references)
        assert_as_precise_as_pytorch(found, plain, exact)
        for request, done in pairs:
            assert_ends_rightly(request, done)
