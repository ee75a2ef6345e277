"""That the benchmarks run, and measure what they say. No speed is asserted."""

import json
import os
from functools import partial

import pytest
import torch

from stillhouse.core.model.families.named_sizes import SIZES
from stillhouse.kernels.layer.ops import gated, select_kernels
from stillhouse.tools.benchmarks.harness import time_in_turns
from stillhouse.tools.benchmarks.op_counter import OpCounter
from stillhouse.tools.benchmarks.peers import JobResult
from stillhouse.tools.benchmarks.processes import Workers
from tests.support.agents import agent_model
from tests.support.commands import command
from tests.support.fake_gpu.runtime import fake_gpu
from tests.support.int4 import fitting
from tests.support.ranks import CONTEXT, run_ranks
from tests.support.tiny import token_rows


@pytest.fixture
def results(capsys):
    def run(*arguments):
        command("bench", *arguments, "--device", "cpu", "--repeats", 1)
        return json.loads(capsys.readouterr().out.splitlines()[-1])["results"]

    return run


def test_a_warm_up_is_not_timed_and_only_a_peer_may_fail(monkeypatch):
    calls = []
    works = {"a": lambda: calls.append("a") or len(calls), "b": lambda: calls.append("b"), "broken": lambda: 1 / 0}
    monkeypatch.setattr("time.perf_counter", lambda: len(calls) ** 2)
    a, b, broken = time_in_turns(works, torch.device("cpu"), repeats=2, calls=2, may_fail=["broken"]).values()
    assert "".join(calls) == "aabb" * 3
    assert (a.seconds, b.seconds, a.results) == ([6**2 - 4**2, 10**2 - 8**2], [8**2 - 6**2, 12**2 - 10**2], [2, 6, 10])
    assert (broken.seconds, broken.failure) == ([], "division by zero")
    with pytest.raises(ZeroDivisionError):
        time_in_turns(works, torch.device("cpu"), repeats=1)


def test_head(results):
    rows = results("head", "--shape", 64, 16, 500, 8, "--only", "stillhouse", "pytorch", "trl")
    floor, ours, plain, peer = rows
    assert floor["ratio_to_floor"] == 1 and ours["loss"] == pytest.approx(plain["loss"], rel=1e-4)
    assert 0 < ours["peak_bytes"] < plain["peak_bytes"] and ("skipped" in peer) != ("seconds" in peer)


def test_attention(results):
    rows = results("attention", "--model", "gemma-4-e2b", "--tokens", 12, "--documents", 2)
    assert [row["name"] for row in rows] == ["blocked", "sdpa"] * 2 and all(row["milliseconds"] > 0 for row in rows)
    assert "heads of 256 on 1 KV heads, window 512" in rows[0]["case"] and "heads of 512" in rows[2]["case"]


def test_recompute(results):
    kept = {row["name"]: row["kept_bytes"] for row in results("recompute", "--layers", 1, "--tokens", 16)}
    assert kept["layer"] < kept["mlp"] < kept["mlp_act"] < kept["none"]


def test_int4(zoo, results):
    plain, rounded = results("int4", "--model", fitting(zoo, num_hidden_layers=1), "--samples", 2, "--length", 8)
    assert rounded["ratio_to_plain"] == pytest.approx(rounded["step_seconds"] / plain["step_seconds"])


def test_cache(bench, results):
    models = "--model", bench.zoo(), "--teacher", bench.zoo(seed=1)
    figures = {row["name"]: row["value"] for row in results("cache", *models, "--data", bench.file(token_rows(40)))}
    # All 61 tokens of this flat teacher are kept, at 4 bytes each, so only quantization is left.
    assert 4 * 61 < figures["bytes per target token"] < 4 * 61 + 15
    assert 0 < figures["hidden-state gradient error, %"] < 0.1


def test_engine(bench, results):
    """The benchmark itself refuses two loops whose losses differ."""
    models = "--model", bench.zoo(), "--teacher", bench.zoo(seed=1)
    rows = results("engine", *models, "--data", bench.file(token_rows()), "--batch-size", 5)
    assert [row["name"] for row in rows] == ["fine-tuning", "live teacher", "cached teacher"]
    for row in rows:
        assert row["tokens"] == sum(len(sample["input_ids"]) for sample in token_rows()[:5])
        assert row["own loop / command"] == pytest.approx(row["own loop, seconds"] / row["command, seconds"])


def test_data(zoo, results):
    (row,) = results("data", "--model", zoo(), "--rows", 600, "--sentences", 1)
    assert row["rows"] == 600 and 600 * 80 < row["tokens"] < 600 * 110


def test_sample(zoo, results):
    theirs, ours, steady = results(
        "sample", "--model", zoo(), "--prompts", 3, "--samples", 2, "--batch", 2, "--longest", 12
    )
    assert ours["ratio_to_transformers"] == pytest.approx(
        ours["useful_tokens_per_second"] / theirs["useful_tokens_per_second"]
    )
    assert steady["tokens_per_second"] == pytest.approx(2 * 1000 / steady["step_milliseconds"])


def _on_the_fake_gpu(arguments, path):
    narrow = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    SIZES["qwen3-1.7b"] |= narrow | {"num_hidden_layers": 1, "intermediate_size": 64, "vocab_size": 3000}
    torch.cuda.reset_peak_memory_stats = lambda device: None
    with fake_gpu():
        command("bench", *arguments.split(), "--device", "cuda", "--repeats", 1, "--json", path)


@pytest.mark.parametrize(
    "arguments",
    [
        "sample --prompts 3 --samples 2 --batch 2 --longest 6",
        "recompute --layers 1 --tokens 8",
        "layer --tokens 4 --no-compile",
        "head --shape 8 16 50 4 --only stillhouse stillhouse-ce stillhouse-exact",
    ],
)
def test_the_gpus_branches_run(arguments, tmp_path):
    run_ranks(1, _on_the_fake_gpu, arguments, tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert "H100" in report["machine"]["device"] and len(report["results"]) >= 3


def test_counts_hold_the_syncs_and_the_captures(zoo, results):
    rows = results("counts", "--model", zoo("qwen3"), "--tokens", 40, "--rows", 5, "--new-tokens", 32)
    full, lora, plain, top_p, _ = rows
    assert [row["host_syncs"] for row in rows] == [0, 0, 1 / 16, 1 / 16, 1 / 16]
    assert [row["first_call_captures"] for row in rows] == [0, 0, 1, 1, 1]
    assert not any(row["later_call_captures"] for row in rows)
    assert full["host_launches"] == full["kernels"] < lora["kernels"]
    assert plain["host_launches"] < 3 and top_p["kernels"] == plain["kernels"] + 2 > 40


def test_experts_cost_the_host_no_sync_either(zoo, results):
    rows = results("counts", "--model", zoo("mixtral"), "--tokens", 40, "--rows", 5, "--new-tokens", 16)
    assert [row["host_syncs"] for row in rows] == [0, 0, 1 / 16, 1 / 16, 1 / 16, 0, 0, 0]


def test_the_counter_counts_what_is_known():
    x = torch.empty(100, 8, device="meta")
    tally = OpCounter().count(lambda: ((x.T @ (x + x[:1])).tolist(), x.sum().item(), torch.ones(5) + 1))
    assert (tally.kernels, tally.syncs) == (3, 2) and tally.moved_bytes == 4 * (800 + 8 + 800) + 4 * (800 + 1)
    gate = OpCounter().count(lambda: gated(x, "silu", select_kernels("auto", x.device)))
    assert (gate.kernels, gate.moved_bytes) == (1, 4 * (800 + 400))


def _note_turns(name, steps, path, pause):
    for _ in range(steps):
        pause()
        with open(path, "a") as file:
            file.write(name)
    return 1 / steps


def test_contenders_alternate_and_one_may_fail(tmp_path, monkeypatch):
    monkeypatch.setattr("multiprocessing.get_context", lambda method: CONTEXT)
    steps = {"a": 3, "b": 0, "c": 2}
    contenders = {name: partial(_note_turns, name, count, tmp_path / "log") for name, count in steps.items()}
    with Workers() as workers:
        outcomes = workers.run_in_turns(contenders)
    assert (tmp_path / "log").read_text() == "acaca" and outcomes["c"] == 0.5 and "by zero" in str(outcomes["b"])


def _process_id(dies, pause):
    return os._exit(1) if dies else os.getpid()


def test_a_worker_serves_again_unless_it_died(monkeypatch):
    monkeypatch.setattr("multiprocessing.get_context", lambda method: CONTEXT)
    with Workers() as workers:
        first = workers.run_in_turns({"a": partial(_process_id, False), "b": partial(_process_id, True)})
        second = workers.run_in_turns({"c": partial(_process_id, False), "d": partial(_process_id, False)})
    assert "killed" in str(first["b"]) and first["a"] == second["c"] != second["d"] > 0


def test_layer(results):
    rows = results("layer", "--tokens", 8, "--no-compile")
    assert len({row["case"] for row in rows if row["name"] == "stillhouse" and row["milliseconds"] > 0}) == 7


def test_train_agrees_with_the_peer(zoo, results, monkeypatch):
    monkeypatch.setattr("stillhouse.tools.benchmarks.train.in_new_process", lambda function, *given: function(*given))
    rows = results(
        "train",
        "--model",
        zoo(),
        "--length",
        24,
        "--jobs",
        "fine-tune",
        "lora",
        "--also-packs-of",
        24,
        "--set",
        "optim.lr=0.01",
    )
    for ours, in_short_packs, *peers in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
        losses = [row["last_loss"] for row in (in_short_packs, *peers)]
        assert len(peers) >= 3 and losses == pytest.approx([ours["last_loss"]] * len(losses), rel=1e-3)
        assert ours["ratio_to_products"] > ours["ratio_with_attention"] > 1
        assert max(peer["ratio_to_best_peer"] for peer in peers) == 1


def test_train_counts_each_contenders_fastest_turn(results, monkeypatch):
    seconds = iter([4.0, 8.0, 1.0, 2.0, 5.0, 5.0])  # ours, then the peer's, in each of three turns
    monkeypatch.setattr("stillhouse.tools.benchmarks.train._peers", lambda *_: {"peer": None})
    monkeypatch.setattr(
        "stillhouse.tools.benchmarks.train.in_new_process",
        lambda *_: JobResult(seconds=[9, next(seconds)], losses=[1, 1], tokens=[10, 10]),
    )
    ours, peer = results("train", "--jobs", "fine-tune", "--batchings", "packed", "--turns", 3)
    assert (ours["tokens_per_second"], peer["tokens_per_second"], ours["ratio_to_best_peer"]) == (10, 5, 2)


def test_align(bench, results):
    models = "--model", bench.zoo(), "--teacher", bench.zoo(tokenizer={"swap": ["a", "b"]})
    (row,) = results("align", *models, "--data", bench.file([{"prompt": "a", "completion": "a b"}]), "--top-k", 4)
    assert (row["targets"], row["aligned_positions"]) == (4, 1)


@pytest.fixture
def warm_ranks(monkeypatch):
    monkeypatch.setattr("multiprocessing.get_context", lambda method=None: CONTEXT)


def test_zero(zoo, results, warm_ranks):
    replicated, sharded = results("zero", "--model", zoo(), "--dp", 2, "--length", 8)
    assert [replicated["name"], sharded["name"]] == ["zero 1", "zero 3"]
    assert sharded["last_loss"] == pytest.approx(replicated["last_loss"], rel=1e-5)
    assert sharded["ratio_to_zero_1"] == sharded["peak_bytes"] / replicated["peak_bytes"]


def test_context(capsys, warm_ranks):
    command("bench", "context", "--device", "cpu", "--cp", 2, "--layers", 1, "--tokens", 64)
    alone, split = json.loads(capsys.readouterr().out.splitlines()[-1])["results"]
    assert alone["kept_ratio"] == 1
    assert 0.5 <= split["kept_ratio"] < 0.7


def test_episodes(results, zoo, warm_ranks):
    options = "--model", agent_model(zoo), "--batch-size", 2, "--max-new-tokens", 4, "--turns", 2, 4
    ours, peer, short, long = results("episodes", *options)
    assert ours["ratio_to_best_peer"] == ours["tokens_per_second"] / peer["tokens_per_second"]
    assert short["time_per_token_over_shortest"] == 1 and long["tokens"] > short["tokens"]


def test_prefixes(results, warm_ranks, monkeypatch):
    monkeypatch.setattr("stillhouse.tools.benchmarks.prefixes.PLANNED_TOKENS", 34_000)
    options = "--size", "small", "--batch-size", 8, "--only", "grpo-update", "nothing-shared", "planning"
    update, whole_step, unshared, *planning = results("prefixes", *options, "--batchings")
    assert update["token_ratio"] > 2 and update["seconds"] < whole_step["seconds"]
    assert update["share_of_token_ratio"] == update["over_separate"] / update["token_ratio"]
    assert "time_over_separate" in unshared and len(planning) == 3
