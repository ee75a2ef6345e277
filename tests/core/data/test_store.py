"""The dry run's scan, the held-out split of several sources, and a token store whose building goes wrong."""

import errno
import fcntl
import json
import os
import signal
from types import SimpleNamespace

import pandas
import pytest

from stillhouse.core.data.readers import json_rows, plain_text, scanning
from stillhouse.core.data.tokens import store as store_module
from stillhouse.core.data.tokens import tokenizing
from tests.core.model.test_vision import draw_noise
from tests.support.data import read_splits
from tests.support.runs import refusal

NUMBERED = [{"text": f"n{number:05}", "odd": number % 2 == 1} for number in range(6000)]


def numbers(rows, datasets, split="train"):
    return [int(text[5:10]) for text in rows.shown(datasets, split)]


def write_numbered(rows, name):
    path = rows.folder / name
    if name == "shards":
        for start in range(0, len(NUMBERED), 200):
            rows.write(f"shards/{start:05}.jsonl", NUMBERED[start : start + 200])
    elif name.endswith(".json"):
        rows.write(name, json.dumps(NUMBERED))
    elif name.endswith(".jsonl"):
        rows.write(name, NUMBERED)
    else:
        getattr(pandas.DataFrame(NUMBERED), f"to_{path.suffix[1:]}")(path)
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "a.feather", "shards"])
def test_a_scan_draws_from_the_whole_source_and_counts_it(rows, name):
    loaded = rows.load(write_numbered(rows, name), scan_limit=100)
    (part,) = loaded["train"].parts
    assert (part.store.scan, part.expected_rows) == (scanning.Scan(100, 6000, is_estimate=False), 6000)
    found = numbers(rows, loaded)
    assert found == sorted(set(found)) and found[:3] == [0, 1, 2]
    assert {number // 1000 for number in found} == set(range(6))
    assert not (rows.folder / ".store").exists()


def test_a_scan_parses_few_rows(rows, monkeypatch):
    parsed = []
    parse = json_rows._parse_line
    monkeypatch.setattr(json_rows, "_parse_line", lambda line: (parsed.append(line), parse(line))[1])
    rows.load(write_numbered(rows, "a.jsonl"), scan_limit=100)
    assert len(parsed) < 600


@pytest.mark.parametrize("name", ["a.parquet", "shards"])
def test_a_scan_that_runs_out_of_time_estimates(rows, monkeypatch, name):
    monkeypatch.setattr(scanning, "READING_SECONDS", -1.0)
    scan = rows.load(write_numbered(rows, name), scan_limit=100)["train"].parts[0].store.scan
    assert scan.is_estimate and scan.total_rows == pytest.approx(6000, rel=0.02)


def test_a_scan_allows_for_filters_and_limits(rows):
    path = write_numbered(rows, "a.jsonl")

    def expected(**data):
        return rows.load(path, data, scan_limit=400)["train"].parts[0].expected_rows

    assert expected(filter={"odd": True}) == pytest.approx(3000, rel=0.15)
    assert expected(filter={"odd": True}, max_samples=1000) == expected(max_samples=1000) == 1000
    assert expected(max_samples=10) == 10
    assert expected(filter={"text": "n03001"}) == 1


def test_no_row_after_max_samples_is_tokenized(rows, monkeypatch):
    tokenized = []
    outcome_of = tokenizing._outcome_of
    monkeypatch.setattr(tokenizing, "_outcome_of", lambda *given: tokenized.append(given) or outcome_of(*given))
    assert len(rows.load(write_numbered(rows, "a.jsonl"), {"max_samples": 10})["train"]) == len(tokenized) == 10


def test_a_scan_of_plain_text(rows, monkeypatch):
    monkeypatch.setattr(plain_text, "BLOCK_CHARACTERS", 100)
    loaded = rows.load(rows.write("a.txt", "some words " * 1000), {"window": 11}, scan_limit=2000)
    assert len(loaded["train"]) < 200 and loaded["train"].parts[0].expected_rows == pytest.approx(1100, rel=0.05)


def test_a_complete_store_is_used_whole(rows):
    path = rows.write("a.jsonl", NUMBERED[:50])
    rows.load(path)
    assert len(rows.load(path, scan_limit=10)["train"]) == 50


def test_a_sample_in_two_sources_is_on_one_side(rows):
    sources = [{"path": rows.write(f"{start}.jsonl", NUMBERED[start:stop])} for start, stop in ((0, 100), (70, 400))]
    for fraction in (0.1, 0.3, 0.5):
        loaded = rows.load(sources, {"val_fraction": fraction})
        train = numbers(rows, loaded)
        val = numbers(rows, loaded, "val")
        assert not set(train) & set(val) and len(train) + len(val) == 430
        assert len(val) == pytest.approx(430 * fraction, abs=8)


def test_prompts_with_images_keep_their_fingerprint_when_they_are_moved(bench):
    def fingerprint(name, seed):
        folder = bench.folder / name
        folder.mkdir()
        row = {"prompt": "a", "completion": "b", "images": [draw_noise(folder / "a.png", (8, 8), seed)]}
        (folder / "a.jsonl").write_text(json.dumps(row))
        settings = {"model.path": bench.zoo("qwen2_5_vl"), "data.val": folder / "a.jsonl", "eval.show_samples": 1}
        return read_splits(bench, settings, ["val"]).datasets["val"].parts[0].store.prompt_fingerprint

    assert fingerprint("here", seed=0) == fingerprint("there", seed=0) != fingerprint("other", seed=1)


def test_a_filter_finds_numbers_that_were_typed_as_text(rows):
    given = [{"text": "a", "v": 0.5}, {"text": "b", "v": 7}, {"text": "c", "v": "0.5"}, {"text": "d", "v": "007"}]
    assert [text[4] for text in rows.texts(given, {"filter": {"v": ["0.50", "007"]}})] == ["a", "b", "d"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR2])
def test_a_killed_worker_ends_in_one_message(rows, monkeypatch, capfd, number):
    parent = os.getpid()
    outcome_of = tokenizing._outcome_of

    def dying(record, builder):
        if os.getpid() != parent and record.where.endswith(":30"):
            os.kill(os.getpid(), number)
        return outcome_of(record, builder)

    monkeypatch.setattr(tokenizing, "ROWS_PER_TASK", 4)
    monkeypatch.setattr(tokenizing, "_outcome_of", dying)
    path = rows.write("a.jsonl", NUMBERED[:100])
    message = refusal(rows.load, path, {"workers": 3})
    assert "A tokenizer worker" in message and "it was killed" in message
    assert "Traceback" not in capfd.readouterr().err
    assert len(rows.load(path)["train"]) == 100


def test_a_store_on_a_file_system_without_flock(rows, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert len(rows.load(NUMBERED[:3])["train"]) == 3


def test_other_ranks_wait_until_the_first_holds_the_lock_and_not_only_its_file(tmp_path, monkeypatch):
    begun, polls = tmp_path / "store.begun", []
    (tmp_path / "store.lock").touch()

    def take_the_lock_at_the_third_poll(seconds):
        polls.append(seconds)
        if len(polls) == 3:
            begun.touch()

    monkeypatch.setenv("LOCAL_RANK", "1")
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=take_the_lock_at_the_third_poll)
    monkeypatch.setattr(store_module, "time", clock)
    store_module._let_the_first_rank_build(begun)
    assert len(polls) == 3
