"""Rollouts from a server that runs transformers, and that can be made to say yes and not do it."""

import json
import statistics

import numpy as np
import pytest
import torch

from stillhouse.core.checkpoint.index import saved_steps
from stillhouse.core.inference.rollout_engine import Completion, Request
from stillhouse.core.inference.served.client import Address, ServerClient
from stillhouse.core.inference.served.sampling import ServedSampler
from stillhouse.core.rollout.served import engine
from stillhouse.core.rollout.served.weight_sync import WeightSyncCheck
from tests.support.actors import act
from tests.support.clocks import HUNG_SECONDS
from tests.support.loopback import Loopback
from tests.support.oracle import grpo_terms, load_reference, target_logits
from tests.support.ranks import end_ranks, start_ranks
from tests.support.runs import PROBE, assert_same_weights, assert_step_matches, load_start, metric_rows, refusal, stored
from tests.support.tiny import token_rows

SMALL = {"num_hidden_layers": 2}
LORA = {"model.lora.rank": 2}
GRPO = {"rollout.mode": "colocated", "rollout.max_new_tokens": 3, "rollout.samples_per_prompt": 3, "optim.lr": 0.01}
GRPO |= {"train.batch_size": 6, "train.steps": 3, "rollout.rewards": ["tests.core.rollout.test_served:first_id"]}


def first_id(completion_ids):
    return [ids[0] for ids in completion_ids]


@pytest.fixture
def server(zoo, monkeypatch):
    monkeypatch.setattr("stillhouse.core.inference.served.client.FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr("stillhouse.core.rollout.served.weight_sync.PROBE_TOKENS", 8)
    with Loopback(zoo(**SMALL), name="student") as server:
        yield server


def on(server, **changes):
    return GRPO | {"model.path": server.root, "rollout.url": server.url} | changes


def assert_on_policy(run, steps=3):
    rows = metric_rows(run)
    assert len(rows) == steps and all(row["logprob_gap"] < 1e-5 and row["grad_norm"] > 0.01 for row in rows)


def test_the_update_is_grpo_with_the_servers_probabilities_as_the_samplers(bench, server):
    """Its numbers are off by 0.1, as another engine's may be, and the importance ratio makes up for that."""
    log, sample = bench.folder / "completions.jsonl", server._sample

    def imprecise(model, prompt, body, index):
        choice = sample(model, prompt, body, index)
        choice["logprobs"]["token_logprobs"] = [value - 0.1 for value in choice["logprobs"]["token_logprobs"]]
        return choice

    server._sample, server.processed_logprobs, server.generation_defaults = imprecise, True, {"top_k": 1}
    settings = {"rollout.temperature": 0.5, "rollout.rewards": ["tests.support.rewards:logged"], "train.steps": 1}
    settings["data.train"] = bench.file([row | {"log": str(log)} for row in token_rows(2)])
    run = bench.train(on(server) | PROBE | settings)
    rewarded = [row for row in map(json.loads, log.read_text().splitlines()) if row["reward"] is not None]
    advantages = []
    for row in rewarded:
        group = [other["reward"] for other in rewarded if other["prompt"] == row["prompt"]]
        advantages += [(row["reward"] - statistics.mean(group)) / (statistics.stdev(group) + 1e-4)] * len(row["ids"])
        row |= {"input_ids": row["prompt"] + row["ids"], "labels": [-100] * len(row["prompt"]) + row["ids"]}
    model = load_start(on(server))
    logits, labels = target_logits(model, rewarded)
    log_q = (logits.double() / 0.5).log_softmax(1)[range(len(labels)), labels]
    surrogate, _ = grpo_terms(log_q, log_q.detach() - 0.1, torch.tensor(advantages), log_q.detach())
    assert_step_matches(run, model, surrogate.mean(), tolerance=5e-5)
    assert metric_rows(run)[0]["logprob_gap"] == pytest.approx(0.1, abs=1e-5)


def test_every_layout_sends_whole_weights_and_trains_alike(bench, server):
    settings = on(server) | {"optim.name": "sgd", "optim.lr": 0.3}
    server.faults, server.paused = [None, 0.1, 503, "cut", "abort", "short", "dropped"], True
    alone = bench.train(settings)
    assert_on_policy(alone)
    # The tied head is there by its own name, and no layer is missing.
    assert [set(sent) for sent in server.reloads] == [{*stored(server.root), "lm_head.weight"}] * 3
    assert not server.faults and not server.paused and not list(alone.glob("served/*/*"))
    sharded = bench.train(settings | {"parallel.tp": 2, "parallel.pp": 2}, world=4)
    assert_on_policy(sharded)
    assert_same_weights(alone / "final", sharded / "final", atol=1e-5)


def test_each_adapter_gets_a_new_name_in_on_policy_distillation(bench, server):
    settings = LORA | {
        "teacher.path": bench.zoo(seed=1, **SMALL),
        "rollout.rewards": [],
        "loss.divergence": "reverse_kl",
    }
    server.dev_mode, server.faulty_route, server.faults = False, "/v1/load_lora_adapter", ["cut"]
    assert_on_policy(bench.train(on(server) | settings))
    assert len({body["lora_name"] for body in server.bodies("/v1/load_lora_adapter")}) == 3 and not server.adapters


@pytest.mark.parametrize(
    ("lie", "settings"),
    [
        ({"skipped_weights": "lm_head"}, {}),
        ({"skipped_weights": r"layers\.1\."}, {}),
        ({"keeps_prefix_cache": True}, {}),
        ({"keeps_first_adapter": True}, LORA),
    ],
)
def test_a_server_that_says_yes_and_does_not_is_found_out(bench, server, lie, settings):
    vars(server).update(lie)
    message = bench.refused(on(server) | settings | {"run.dir": bench.folder / "run", "optim.lr": 1e-3})
    assert "accepted the new weights, but does not sample from them" in message
    assert saved_steps(bench.folder / "run/checkpoints") == [1] and not server.paused


def test_a_stale_head_is_found_though_it_shows_in_one_token(server):
    sampler = ServedSampler(ServerClient(Address.of_section("rollout", server.url, None), 1), "student", range(0))
    checks = WeightSyncCheck(
        sampler, Request([1], 24, [(0,)]), rounding_gap=1e-4, largest_first_gap=0.25, has_experts=False
    )
    own = np.full(24, -3.0)
    checks.check_update(Completion([5] * 24, list(own + 1e-5)), own, weights_changed=True)
    stale = Completion([5] * 24, [-3.004, *own[1:]])
    assert "does not sample from them" in refusal(checks.check_update, stale, own, True)


def test_an_adapter_under_an_old_name_would_be_found_out(bench, server, monkeypatch):
    def load_in_place(self, folder):
        server.adapters.clear()
        server.route_v1_load_lora_adapter({"lora_name": "same", "lora_path": str(folder)})
        return "same"

    monkeypatch.setattr("stillhouse.core.rollout.served.weight_sync.AdapterLoader.load", load_in_place)
    assert "does not sample from them" in bench.refused(on(server) | LORA)


def test_an_update_that_is_smaller_than_rounding_must_still_show(bench, server, monkeypatch):
    monkeypatch.setattr("stillhouse.core.rollout.served.weight_sync.ROUNDING_GAPS", {torch.float32: 0.2})
    server.skipped_weights = "."
    assert "answers exactly as it did before" in bench.refused(on(server) | {"optim.lr": 1e-4})
    bench.train(on(server) | {"rollout.rewards": ["tests.support.rewards:constant"], "train.steps": 2})


def test_a_restarted_server_stops_the_run_and_it_resumes(bench, server, monkeypatch):
    sample = engine.RolloutServer.sample

    def restarting(self, *arguments):
        if len(server.reloads) == 2:
            server.restart()
        return sample(self, *arguments)

    monkeypatch.setattr(engine.RolloutServer, "sample", restarting)
    settings = on(server) | {"run.dir": bench.folder / "run", "data.train": bench.file(token_rows())}
    assert "no longer has the weights" in bench.refused(settings)
    assert_on_policy(bench.train(settings | {"rollout.url": f"{server.url}/v1"}))


@pytest.mark.parametrize(
    ("state", "settings", "words"),
    [
        ({"dev_mode": False}, {}, "VLLM_SERVER_DEV_MODE=1"),
        ({"context": 12}, {}, "has a context of 12 tokens"),
        ({"owner": "llamacpp"}, {}, "Rollouts need a vLLM server"),
        ({}, {"rollout.temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        ({"processed_logprobs": True}, {"rollout.top_k": 5}, "after top-k and top-p"),
        ({}, {"rollout.temperature": 0.7, "rollout.top_p": 0.9}, "rollout.temperature must be 1 beside"),
        ({}, {"rollout.mode": "async", "rollout.actors": 2}, "only one actor can use it"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(bench, server, state, settings, words):
    vars(server).update(state)
    assert words in bench.refused(on(server) | settings)


def test_another_base_under_an_adapter_is_refused(bench, server):
    message = bench.refused(on(server) | LORA | {"model.path": bench.zoo(seed=1, **SMALL)})
    assert "Start it anew on model.path" in message


def test_an_actor_samples_there(bench, server, tmp_path):
    settings = on(server) | {"rollout.mode": "async", "rollout.max_staleness": 0, "run.dir": bench.folder / "run"}
    settings["data.train"] = bench.file(token_rows())
    actor = start_ranks(1, tmp_path, act, bench.config(settings))
    try:
        run = bench.train(settings)
    finally:
        has_ended = end_ranks(actor, HUNG_SECONDS)
    assert has_ended and actor[0].exitcode == 0
    assert_on_policy(run)
    newest = load_reference(run / "rollouts/versions/v2").state_dict()
    assert all(torch.equal(newest[name], values) for name, values in server.reloads[-1].items())
