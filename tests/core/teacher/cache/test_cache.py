import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from stillhouse.core.api import load_config
from stillhouse.core.commands import cache as filling
from stillhouse.core.teacher.cache import writing
from stillhouse.core.teacher.cache.shards import shard_paths
from stillhouse.core.teacher.native import NativeTeacher
from tests.support.clocks import HUNG_SECONDS, stepping_time
from tests.support.oracle import load_reference, outcomes, target_logits
from tests.support.ranks import end_ranks, run_ranks, start_ranks
from tests.support.runs import ON_GPU, metric_rows, refusal, train_file
from tests.support.tiny import make_model, token_rows, tree_rows

FIXTURE = Path(__file__).parents[1] / "format-1"
QUANTIZATION = 1e-3  # of a gradient, relative


def fill_file(path):
    filling.fill_cache(load_config(path))


def fill(bench, settings, world=1):
    path = bench.config(settings)
    fill_file(path) if world == 1 else run_ranks(world, fill_file, path)


@pytest.fixture(autouse=True)
def no_shard_by_the_clock(monkeypatch):
    monkeypatch.setattr(writing, "time", stepping_time(1e-6))


@pytest.fixture
def cached(bench):
    """Settings that share a cache, and a copy of the teacher that a test may change."""
    teacher = shutil.copytree(bench.zoo("qwen3", 1), bench.folder / "teacher")
    return {"teacher.path": teacher, "teacher.cache": bench.folder / "cache", "teacher.top_k": 8}


@pytest.mark.parametrize(
    ("writers", "written_on", "readers", "read_on"),
    [
        (1, {}, 8, {"parallel.tp": 2, "parallel.pp": 2}),
        (8, {"parallel.tp": 2, "parallel.pp": 2}, 1, {"data.packing": False}),
        (3, {"teacher.parallel.tp": 3}, 2, {}),
    ],
)
def test_cached_gradients_equal_live_ones_on_any_seed_layout_and_batch(
    bench, cached, writers, written_on, readers, read_on
):
    rows, cached = token_rows(12), cached | {"loss.temperature": 1.5}
    fill(bench, cached | written_on | {"data.train": bench.file(rows), "train.batch_size": 5, "run.seed": 3}, writers)
    other = {"model.path": bench.zoo("mistral"), "data.shuffle": True, "run.seed": 9, "loss.ce_weight": 0.3}
    bench.check_parity(cached | read_on | other, readers, rows[::-2], tolerance=QUANTIZATION)


def test_a_cache_of_samples_that_share_prefixes(bench, cached):
    rows = tree_rows()
    fill(bench, cached | {"data.train": bench.file(rows)})
    bench.check_parity(cached, rows=rows[::-1], tolerance=QUANTIZATION)


@pytest.mark.cuda
def test_the_cache_on_the_gpu(bench, cached):
    fill(bench, cached | ON_GPU)
    bench.check_parity(cached | ON_GPU, tolerance=QUANTIZATION)


def test_rare_entries_are_folded_into_the_tail(bench, cached):
    rows, cached = token_rows(), cached | {"teacher.min_prob": 0.04}
    fill(bench, cached)
    p, q = (
        target_logits(load_reference(folder), rows)[0].detach().double().softmax(1)
        for folder in (cached["teacher.path"], bench.zoo())
    )
    counts, divergences = (p >= 0.04).sum(1).clamp(1, 8).tolist(), []
    for row, count in enumerate(counts):
        own_p, own_q = (outcomes(side[row, None], p[row, None].topk(count).indices, "bucket") for side in (p, q))
        divergences.append((own_p * (own_p / own_q).log()).sum())
    assert len(set(counts)) > 2
    assert metric_rows(bench.train(cached))[0]["loss"] == pytest.approx(sum(divergences).item() / len(counts), rel=1e-3)


@pytest.mark.parametrize("packing", [True, False])
def test_a_model_does_not_diverge_from_its_own_cache(bench, cached, packing):
    rows = [
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
        {"input_ids": list(range(10, 19)), "labels": [-100] * 5 + [15, 16, 17, 18]},
        {"input_ids": [5, 6, 7], "labels": [-100] * 3},
    ]
    settings = cached | {"teacher.path": bench.zoo(), "data.train": bench.file(rows), "data.packing": packing}
    fill(bench, settings)
    (row,) = metric_rows(bench.train(settings))
    assert row["target_tokens"] == 5 and row["top1_agreement"] == 1 and row["kd_loss"] == pytest.approx(0, abs=1e-6)


def test_a_vocabulary_past_262144(bench, cached):
    small = {"vocab_size": 262_400, "num_hidden_layers": 1, "hidden_size": 12, "tie_word_embeddings": True}
    models = {"model.path": bench.zoo(**small), "teacher.path": bench.folder / "large", "teacher.min_prob": 0}
    teacher, rows = make_model("llama", 1, **small), token_rows(2, vocab=262_400)
    with torch.no_grad():
        teacher.lm_head.weight[262_144:] *= 12  # so that the top ids lie up there
    teacher.save_pretrained(models["teacher.path"])
    assert target_logits(teacher, rows)[0].argmax(1).min() >= 262_144
    fill(bench, cached | models | {"data.train": bench.file(rows)})
    bench.check_parity(cached | models, rows=rows, tolerance=4 * QUANTIZATION)


def test_training_needs_nothing_of_the_teacher_not_even_for_its_template(bench, cached):
    chats = bench.file([{"prompt": "hi", "completion": "yo"}, {"prompt": "a", "completion": "bcd"}])
    settings = cached | {"model.path": bench.zoo(tokenizer={"template": None}), "data.train": chats, "data.val": chats}
    expected = metric_rows(bench.train(settings | {"teacher.cache": None}), "val_loss")[0]["val_loss"]
    fill(bench, settings)
    shutil.rmtree(cached["teacher.path"])
    for more in ({}, {"teacher.path": None, "teacher.top_k": None}):
        run = bench.train(settings | more)
        assert metric_rows(run, "val_loss")[0]["val_loss"] == pytest.approx(expected, rel=1e-3)
        assert (run / "final/chat_template.jinja").exists()


@pytest.fixture
def scored(monkeypatch):
    """The samples that the teacher has been run on."""
    seen, run = [], NativeTeacher.score_samples
    monkeypatch.setattr(
        NativeTeacher, "score_samples", lambda self, data, own: (seen.extend(own), run(self, data, own))[1]
    )
    return seen


def test_only_what_is_missing_is_added(bench, cached, scored, caplog):
    rows = token_rows(10)
    fill(bench, cached | {"data.train": bench.file(rows[:6])})
    grown = cached | {"data.train": bench.file(rows + rows[8:])}
    assert "missing 6 of the 12 samples of data.train; the first is sample 7" in bench.refused(grown)
    scored.clear()
    fill(bench, grown)
    fill(bench, grown)
    assert scored == [6, 7, 8, 9] and "6 samples are cached and 4 are to be scored" in caplog.text
    assert "sample 4/4" in caplog.text and "KiB in all" in caplog.text
    bench.check_parity(cached, rows=rows, tolerance=QUANTIZATION)


def test_the_same_ids_with_other_targets_are_another_sample(bench, cached):
    fill(bench, cached)
    assert "is missing" in bench.refused(cached | {"data.train_on": "all"})


def _fill_and_signal_self(path, number):
    writing.SHARD_BYTES, rename, count = 1, os.rename, iter(range(100))
    os.rename = lambda *a: (next(count) == 3 and os.kill(os.getpid(), number), rename(*a))[1]
    fill_file(path)


@pytest.mark.parametrize(("number", "left"), [(signal.SIGKILL, 4), (signal.SIGTERM, 3)])
def test_a_killed_job_goes_on_where_it_was(bench, cached, scored, tmp_path_factory, number, left):
    path = bench.config(cached | {"train.batch_size": 2})
    processes = start_ranks(1, tmp_path_factory.mktemp("ranks"), _fill_and_signal_self, path, number)
    assert end_ranks(processes, HUNG_SECONDS)
    assert f"missing {left} of the 7" in bench.refused(cached)
    fill_file(path)
    assert len(scored) == left and not list(cached["teacher.cache"].glob(".*.partial"))
    bench.check_parity(cached, tolerance=QUANTIZATION)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss.temperature": 2.0}, "loss.temperature=1.0, not 2.0"),
        ({"teacher.top_k": 4}, "teacher.top_k=8, not 4"),
        ({"teacher.min_prob": 0.01}, "teacher.min_prob=0.0003, not 0.01"),
        ({"model.path": {"vocab_size": 60}}, "61 vocabulary rows"),
        ({"model.path": {"tokenizer": {"swap": ["c", "k"]}}}, "vocabulary"),
        ({"teacher.path": {"seed": 5}}, "was scored by the teacher"),
    ],
)
def test_a_mismatch_is_refused_by_name(bench, cached, change, message):
    fill(bench, cached)
    before = {path: path.read_bytes() for path in cached["teacher.cache"].iterdir()}
    changed = cached | {key: bench.zoo(**value) if key.endswith("path") else value for key, value in change.items()}
    assert message in bench.refused(changed) and message in refusal(fill, bench, changed)
    assert before == {path: path.read_bytes() for path in cached["teacher.cache"].iterdir()}


def test_weights_are_known_by_their_values_not_their_place(bench, cached):
    fill(bench, cached)
    teacher, moved = load_reference(cached["teacher.path"]), cached | {"teacher.path": bench.folder / "moved"}
    teacher.save_pretrained(moved["teacher.path"], max_shard_size="20KB")
    fill(bench, moved)
    bench.train(moved)
    with torch.no_grad():
        teacher.model.layers[2].mlp.up_proj.weight[17, 3] += 1e-3
    teacher.save_pretrained(cached["teacher.path"])
    assert "fingerprint" in refusal(fill, bench, cached)


@pytest.mark.parametrize("damage", [lambda b: b[:-4], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:], lambda b: b""])
def test_a_damaged_shard_is_named_then_scored_again(bench, cached, damage):
    fill(bench, cached)
    shard = shard_paths(cached["teacher.cache"])[0]
    shard.write_bytes(damage(shard.read_bytes()))
    assert f"{shard} is damaged" in bench.refused(cached)
    fill(bench, cached)
    bench.check_parity(cached, tolerance=QUANTIZATION)


def test_a_shard_from_another_cache_is_refused(bench, cached):
    other = cached | {"teacher.cache": bench.folder / "other", "loss.temperature": 2.0}
    fill(bench, cached)
    fill(bench, other)
    shutil.copy(shard_paths(other["teacher.cache"])[0], cached["teacher.cache"])
    assert "belongs to another cache" in bench.refused(cached)


@pytest.mark.parametrize(("edit", "message"), [({"temperature": 2.0}, "is damaged"), ({"version": 9}, "version 9")])
def test_an_edited_or_later_manifest_is_refused(bench, cached, edit, message):
    assert "holds no cache" in bench.refused(cached)
    fill(bench, cached)
    manifest = cached["teacher.cache"] / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | edit))
    assert message in bench.refused(cached)


def test_a_format_1_cache_still_trains_and_grows(tmp_path, monkeypatch):
    """Never regenerate the fixture."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    p, q = (target_logits(load_reference(name), rows)[0].detach().double().softmax(1) for name in ("teacher", "model"))
    p, q = (outcomes(side, p.topk(6).indices, "bucket") for side in (p, q))
    assert train_file("train.yaml")["loss"] == pytest.approx((p * (p / q).log()).sum(1).mean().item(), rel=1e-3)
    Path("more.jsonl").write_text('{"input_ids": [5, 6, 7]}\n')
    filling.fill_cache(load_config("train.yaml", ["teacher.path=teacher", "data.val=more.jsonl"]))
    assert len(shard_paths(Path("cache"))) == 2


def test_one_cache_covers_every_stage(bench, cached):
    later = {"name": "b", "steps": 1, "overrides": {"data.train": str(bench.file(token_rows(seed=4)))}}
    settings = cached | {"stages": [{"name": "a", "steps": 1}, later]}
    fill(bench, settings)
    assert len(metric_rows(bench.train(settings))) == 2
