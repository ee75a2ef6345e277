"""Several teachers of unlike kinds in one run."""

import json
import shutil

import pytest

from stillhouse.core.api import load_config
from stillhouse.core.commands.cache import fill_cache
from tests.support.loopback import Loopback
from tests.support.oracle import load_reference
from tests.support.runs import metric_rows
from tests.support.teaching import SGD, Lesson, assert_same_training, distil, in_steps, sample_losses
from tests.support.tiny import token_rows


def routed_rows(names):
    """The last step of four has only one teacher's samples, so some ranks get none of the others'."""
    teachers = [*(names * 8)[:8], *[names[-1]] * 4]
    return [row | {"teacher": name} for row, name in zip(token_rows(12), teachers, strict=True)]


def check_run(bench, teachers, lessons, more=(), world=1, family="llama", **options):
    rows, start = routed_rows(list(lessons)), bench.zoo(family)
    settings = SGD | {"model.path": start, "teachers": teachers, "data.train": bench.file(rows)} | dict(more)
    run = bench.train(settings | {f"loss.{key}": value for key, value in options.items()}, world)
    student = load_reference(start)
    metrics = distil(student, in_steps(rows), lambda row: lessons[row["teacher"]], **options)
    assert_same_training(run, start, student, metrics)
    assert metric_rows(run)[-1][f"teacher_share/{next(iter(lessons))}"] == 0


@pytest.mark.parametrize(
    ("world", "layout", "family"),
    [(4, {"tp": 2, "pp": 2}, "llama"), (2, {"ep": 2, "zero": 3}, "mixtral")],
)
def test_native_served_and_transformers_teachers_share_a_step(bench, world, layout, family):
    folders = {"ours": bench.zoo("gemma2", 1), "served": bench.zoo("qwen3", 1), "theirs": bench.zoo("gpt2", 1)}
    top_ks = {"ours": 8, "served": 20, "theirs": 5}
    lessons = {name: Lesson(load_reference(folders[name]), top_ks[name], name=name) for name in folders}
    with Loopback(folders["served"]) as server:
        teachers = {name: {"path": folder} for name, folder in folders.items()}
        teachers["ours"] |= {"top_k": 8, "parallel": {"tp": 1 if "tp" in layout else 2}}
        teachers["served"] |= {"url": server.url}
        teachers["theirs"] |= {"top_k": 5, "engine": "transformers"}
        check_run(bench, teachers, lessons, {"parallel": layout}, world, family)


def test_the_exact_loss_takes_each_teachers_own_head(bench):
    folders = {"wide": bench.zoo("qwen3", 1, hidden_size=40), "capped": bench.zoo("gemma2", 1)}
    teachers = {"wide": {"path": folders["wide"]}, "capped": {"path": folders["capped"], "engine": "transformers"}}
    lessons = {name: Lesson(load_reference(folder), name=name) for name, folder in folders.items()}
    check_run(bench, teachers, lessons, {"parallel.tp": 2}, world=2, divergence="jsd", temperature=2.0)


@pytest.fixture
def two(bench):
    return {"teachers.a.path": bench.zoo(seed=1), "teachers.b.path": bench.zoo("qwen3", 1)}


def test_a_rows_column_comes_before_its_source_and_evaluation_reports_each_teacher(bench, two):
    rows = token_rows(5)
    first = {"path": bench.file([rows[0] | {"teacher": "b"}, *rows[1:3]]), "teacher": "a", "name": "a"}
    second = {"path": bench.file(rows[3:]), "teacher": "b", "name": "b"}
    found = bench.evaluate(two | {"data.val": [first, second], "loss.divergence": "reverse_kl"})

    def mean_loss(*members):
        student = load_reference(bench.zoo())
        lessons = {name: Lesson(load_reference(two[f"teachers.{name}.path"])) for name in "ab"}
        losses = [sample_losses(student, rows[n], lessons["baabb"[n]], divergence="reverse_kl") for n in members]
        return pytest.approx(sum(loss.sum().item() for loss in losses) / sum(map(len, losses)), rel=1e-5)

    assert found["val_kd_loss/teacher/a"] == mean_loss(1, 2) and found["val_kd_loss/teacher/b"] == mean_loss(0, 3, 4)
    assert found["val_kd_loss/a"] == mean_loss(0, 1, 2) and found["val_kl"] > 0


def test_preference_pairs_keep_their_places_in_the_step(bench, two):
    rows = [{"prompt": f"{n}?", "chosen": "yes" * n, "rejected": "no", "teacher": "ab"[n % 2]} for n in range(1, 5)]
    settings = SGD | {"data.train": bench.file(rows), "loss.dpo_weight": 1, "train.epochs": 2}
    routed = metric_rows(bench.train(settings | two | {"teachers.b.path": two["teachers.a.path"]}))
    for found, wanted in zip(
        routed, metric_rows(bench.train(settings | {"teacher.path": bench.zoo(seed=1)})), strict=True
    ):
        names = ("dpo_loss", "dpo_margin", "kd_loss", "grad_norm")
        assert [found[name] for name in names] == pytest.approx([wanted[name] for name in names], rel=1e-4, abs=1e-6)


def test_each_cache_holds_its_own_teachers_samples(bench, two, caplog):
    settings = SGD | two | {"data.train": bench.file(routed_rows(["a", "b", "c"])), "teachers.c.path": "self"}
    caches = {f"teachers.{name}.{key}": value for name in "ac" for key, value in (("min_prob", 0), ("top_k", 8))}
    live = metric_rows(bench.train(settings | {key: value for key, value in caches.items() if "top_k" in key}))
    caches |= {"teachers.a.cache": bench.folder / "a", "teachers.c.cache": bench.folder / "c"}
    fill_cache(load_config(bench.config(settings | caches)))
    cached = metric_rows(bench.train(settings | caches | {"teachers.a.path": None}))
    assert [row["kd_loss"] for row in cached] == pytest.approx([row["kd_loss"] for row in live], rel=2e-3)

    moved = {"data.train": bench.file(routed_rows(["b", "a", "c"]))}
    assert "a is missing 3 of the 12 samples" in bench.refused(settings | caches | moved)
    assert "teachers.a.top_k=8, not 9" in bench.refused(settings | caches | {"teachers.a.top_k": 9})


@pytest.mark.parametrize(
    ("column", "source", "words"),
    [
        (None, None, "sample 2 of .* names no teacher, and teachers has a, b"),
        ("c", "a", "sample 2 of .* names the teacher 'c'"),
        ("a", "c", "data.train: .* names the teacher 'c'. Choose from: a, b"),
    ],
)
def test_a_sample_without_a_teacher_is_refused(bench, two, column, source, words):
    first, second = token_rows(2)
    path = bench.file([first | {"teacher": "a"}, second | {"teacher": column}])
    with pytest.raises(Exception, match=words):
        bench.train(two | {"data.train": {"path": path, "teacher": source}})


def test_a_resume_notices_another_route_or_teacher_but_not_a_move(bench, two):
    source = {"path": bench.file(token_rows()), "teacher": "a"}
    settings = two | {"run.dir": bench.folder / "run", "data.train": source, "train.steps": 1}
    bench.train(settings)
    settings["train.steps"] = 2
    assert "a change in data.train" in bench.refused(settings | {"data.train": source | {"teacher": "b"}})
    assert "weights of the teacher" in bench.refused(settings | {"teachers.b.path": bench.zoo("qwen3", 2)})
    assert "teachers.b.top_k was 64 and is now 3" in bench.refused(settings | {"teachers.b.top_k": 3})
    moved = shutil.copytree(two["teachers.b.path"], bench.folder / "moved")
    run = bench.train(settings | {"teachers.b.path": moved, "teachers.b.parallel.micro_batch_tokens": 9})
    assert len(metric_rows(run)) == 2 and "- Teacher b: `moved`" in (run / "final/README.md").read_text()


def test_auto_names_its_engine_and_points_an_unsupported_variant_to_the_other(bench, caplog):
    folder = shutil.copytree(bench.zoo(seed=1), bench.folder / "teacher")
    bench.train({"teachers.a.path": folder})
    assert f"teacher.engine=auto chose native for {folder}, a llama" in caplog.text
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "hqq"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert bench.refused({"teachers.a.path": folder}).endswith("teachers.a.engine=transformers may run it")
