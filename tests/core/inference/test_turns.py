"""The sampler between an episode's turns: its cache must give what transformers gives for the whole sequence."""

import random
import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest
import torch

from stillhouse.core.inference import decoder as decoder_module
from stillhouse.core.inference.decoder import Decoder, DecoderLimits
from stillhouse.core.inference.kv_cache import CacheShape
from stillhouse.core.inference.rollout_engine import Request, Sampling
from stillhouse.core.inference.sampler import LocalEngine
from stillhouse.core.model.attention.kv_views import Prefill
from stillhouse.core.model.transformer import Transformer
from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.parallel.mesh import open_mesh
from tests.support.clocks import HUNG_SECONDS
from tests.support.models import build_model
from tests.support.oracle import load_reference
from tests.support.runs import KEPT_RANKS

SETTINGS = Sampling(SamplingParams(1.0), frozenset(range(2, 14)))
LIMITS = DecoderLimits(rows=4, length=60, new_tokens=5, cache_bytes=2**30, prefill_tokens=12)


class Episodes:
    """Each takes four turns. With `rewrites`, a turn may lose some of the tokens before it."""

    def __init__(self, numbers, rewrites=False):
        self.rngs = [random.Random(number) for number in numbers]
        self.rewrites = rewrites
        starts = [[20, 21, 22, 23, *rng.choices(range(14, 60), k=rng.randint(1, 6))] for rng in self.rngs]
        self.requests = [[Request(ids, 5, [(number,)])] for ids, number in zip(starts, numbers, strict=True)]
        self.completions = [[] for _ in numbers]

    def next_turn(self, index, completion):
        rng, last = self.rngs[index], self.requests[index][-1]
        self.completions[index].append(completion)
        ids = [*last.prompt, *completion.ids]
        kept = rng.randrange(len(ids)) if self.rewrites and rng.random() < 0.5 else len(ids)
        prompt = ids[:kept] + rng.choices(range(14, 60), k=rng.randint(kept < len(ids), 6))
        future = Future()
        if len(self.requests[index]) == 4:
            future.set_result(None)
        else:
            self.requests[index].append(Request(prompt, 5, [(*last.seeds[0], 1)], kept=kept))
            future.set_result(self.requests[index][-1])
        return future

    def play(self, decoder):
        first_turns = [requests[0] for requests in self.requests]
        LocalEngine(decoder).play(first_turns, self.next_turn, 60, SETTINGS)
        cache = decoder._workspace.cache
        assert cache.free_pages == decoder.shape.pages and len(set(cache.free_slots)) == decoder.shape.rows
        return self

    @torch.no_grad()
    def assert_are_the_models(self, folder, tolerance=1e-4):
        model = load_reference(folder)
        for requests, completions in zip(self.requests, self.completions, strict=True):
            assert len(completions) == 4
            for request, done in zip(requests, completions, strict=True):
                logits = model(torch.tensor([[*request.prompt, *done.ids[:-1]]])).logits[0, request.prefilled :]
                expected = logits.log_softmax(1)[range(len(done.ids)), done.ids]
                assert done.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.fixture
def prefilled(monkeypatch):
    counts, forward = [], Transformer.forward

    def counting(self, index, x, pack):
        counts.extend([len(pack.cache.pages)] if isinstance(pack.cache, Prefill) else [])
        return forward(self, index, x, pack)

    monkeypatch.setattr(Transformer, "forward", counting)
    return counts


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "deepseek_v3", "gemma4_text", "lfm2", "qwen3_5_text"])
def test_no_token_is_prefilled_twice(zoo, monkeypatch, prefilled, family):
    monkeypatch.setitem(decoder_module.BURST_STEPS, "cpu", 4)  # so that rows stop, and reach their limit, within one
    episodes = Episodes(range(6)).play(Decoder(build_model(zoo(family)), LIMITS))
    episodes.assert_are_the_models(zoo(family))
    given = sum(len(requests[-1].prompt) for requests in episodes.requests)
    sampled = sum(len(done.ids) for completions in episodes.completions for done in completions[:-1])
    assert sum(prefilled) <= given - sampled + 6 * 3  # but for one token of each turn


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
@pytest.mark.parametrize("pages", [60, 999])
def test_rewritten_histories_and_a_full_cache(zoo, family, pages):
    """With 60 pages, episodes that hold theirs must be evicted for any to go on."""
    decoder = Decoder(build_model(zoo(family)), LIMITS)
    decoder.shape = CacheShape(rows=4, pages=pages, length=60)
    Episodes(range(8), rewrites=pages > 60).play(decoder).assert_are_the_models(zoo(family))


def test_other_episodes_finish_while_one_waits_for_its_tool(zoo):
    """There is one slot, which the waiting episode must give up."""
    episodes, held = Episodes(range(3)), Future()
    next_turn, results = episodes.next_turn, []

    def slow_for_the_first(index, completion):
        future = next_turn(index, completion)
        if not results:
            results.append(future.result())
            return held
        if sorted(map(len, episodes.completions)) == [1, 4, 4]:
            threading.Timer(0.05, held.set_result, results).start()
        return future

    episodes.next_turn = slow_for_the_first
    watchdog = threading.Timer(HUNG_SECONDS, held.set_exception, [AssertionError("the others waited")])
    watchdog.start()
    try:
        episodes.play(Decoder(build_model(zoo()), replace(LIMITS, rows=1))).assert_are_the_models(zoo())
    finally:
        watchdog.cancel()


def play_on_ranks(folder, layout):
    with open_mesh(torch.device("cpu"), **layout) as mesh:
        decoder = Decoder(build_model(folder, mesh=mesh, chunks=mesh.pp.size), LIMITS)
        episodes = Episodes(LocalEngine(decoder).local_prompts(3), rewrites=True).play(decoder)
        episodes.assert_are_the_models(folder)
        return len(episodes.requests)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3_5_text", {"tp": 2, "pp": 2}), ("lfm2", {"tp": 2, "cp": 2}), ("qwen3_moe", {"ep": 4})],
    ids=str,
)
def test_layouts(zoo, family, layout):
    """Of the four ranks that share the experts, one has no episode."""
    assert sum(KEPT_RANKS.run(4, play_on_ranks, zoo(family), layout)) == 3


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "lfm2", "qwen3_5_text"])
def test_turns_on_the_gpu(zoo, family):
    with open_mesh(torch.device("cuda", 0)) as mesh:
        decoder = Decoder(build_model(zoo(family), mesh=mesh), LIMITS)
        Episodes(range(6), rewrites=True).play(decoder).assert_are_the_models(zoo(family), tolerance=5e-3)
