"""That the benchmarks run, and measure what they say. No speed is asserted."""

import json

import pytest

from stillhouse.tools.benchmarks.trainers import Result
from tests.support.commands import command
from tests.support.tiny import token_rows


@pytest.fixture
def results(capsys):
    def run(*arguments):
        command("bench", *arguments, "--device", "cpu", "--repeats", 1)
        return json.loads(capsys.readouterr().out.splitlines()[-1])["results"]

    return run


def test_head(results):
    rows = results("head", "--shape", 64, 16, 500, 8, "--only", "stillhouse", "pytorch", "trl")
    floor, ours, plain, peer = rows
    assert floor["ratio_to_floor"] == 1 and ours["loss"] == pytest.approx(plain["loss"], rel=1e-4)
    assert 0 < ours["peak_bytes"] < plain["peak_bytes"] and ("skipped" in peer) != ("seconds" in peer)


def test_recompute(results):
    kept = {row["name"]: row["kept_bytes"] for row in results("recompute", "--layers", 1, "--tokens", 16)}
    assert kept["layer"] < kept["mlp"] < kept["mlp_act"] < kept["none"]


def test_cache(bench, results):
    models = "--model", bench.zoo(), "--teacher", bench.zoo(seed=1)
    figures = {row["name"]: row["value"] for row in results("cache", *models, "--data", bench.file(token_rows(40)))}
    # All 61 tokens of this flat teacher are kept, at 4 bytes each, so only quantization is left.
    assert 4 * 61 < figures["bytes per target token"] < 4 * 61 + 15
    assert 0 < figures["hidden-state gradient error, %"] < 0.1


def test_data(zoo, results):
    (row,) = results("data", "--model", zoo(), "--rows", 600, "--sentences", 1)
    assert row["rows"] == 600 and 600 * 80 < row["tokens"] < 600 * 110


def test_sample(zoo, results):
    theirs, ours = results("sample", "--model", zoo(), "--prompts", 3, "--samples", 2, "--batch", 2, "--longest", 12)
    assert ours["ratio_to_transformers"] == pytest.approx(
        ours["useful_tokens_per_second"] / theirs["useful_tokens_per_second"]
    )


def test_layer(results):
    rows = results("layer", "--tokens", 8, "--no-compile")
    assert len({row["case"] for row in rows if row["name"] == "stillhouse" and row["milliseconds"] > 0}) == 5


def test_train_agrees_with_the_peer(zoo, results, monkeypatch):
    monkeypatch.setattr("stillhouse.tools.benchmarks.train.in_new_process", lambda function, *given: function(*given))
    rows = results("train", "--model", zoo(), "--length", 24, "--jobs", "fine-tune", "lora", "--set", "optim.lr=0.01")
    for ours, in_short_packs, *peers in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
        losses = [row["last_loss"] for row in (in_short_packs, *peers)]
        assert len(peers) >= 3 and losses == pytest.approx([ours["last_loss"]] * len(losses), rel=1e-3)
        assert ours["ratio_to_products"] > ours["ratio_with_attention"] > 1
        assert max(peer["ratio_to_best_peer"] for peer in peers) == 1


def test_train_counts_each_contenders_fastest_turn(results, monkeypatch):
    seconds = iter([4.0, 8.0, 1.0, 2.0, 5.0, 5.0])  # ours, then the peer's, in each of three turns
    monkeypatch.setattr("stillhouse.tools.benchmarks.train._peers", lambda *_: [("peer", "trl", "packed", False)])
    monkeypatch.setattr(
        "stillhouse.tools.benchmarks.train.in_new_process", lambda *_: Result([1, 1], [9, next(seconds)], [10, 10])
    )
    ours, peer = results("train", "--jobs", "fine-tune", "--batchings", "packed", "--turns", 3)
    assert (ours["tokens_per_second"], peer["tokens_per_second"], ours["ratio_to_best_peer"]) == (10, 5, 2)
